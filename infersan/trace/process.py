"""Reads one process's file, whether it is live, closed, killed or damaged."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Union

import msgspec

from infersan.records import Audit, Decodes, Record, Request, Step, Victim
from infersan.trace import archive, journal
from infersan.trace.format import (
    FIRST_REQUEST,
    FIRST_VICTIM,
    FRAME,
    KINDS,
    MOST_FOLDED,
    PLACED,
    REQUESTS,
    STEPS,
    UNDECODABLE,
    UNTRACED,
    VICTIMS,
    Header,
    NewerFormatError,
    TraceError,
    decode,
    decode_frames,
    is_live,
    read_header,
    scan_frames,
)

_ANY_RECORD: Any = Union[tuple(KINDS.values())]  # noqa: UP007
_RECORD = msgspec.msgpack.Decoder(_ANY_RECORD)
_NAME = msgspec.msgpack.Decoder(tuple[int, str])
_FIELDS = msgspec.msgpack.Decoder(list[msgspec.Raw])
_KIND = msgspec.msgpack.Decoder(str)
_FOLDED_NANOSECONDS = 60 * 10**9
MOST_BYTES = 64 << 20  # read of one region, or of a file with no header; a whole file has 20 MiB
CORE = "engine core"  # the role of a process that has a replica's scheduler
SWITCHED = "control/mode"  # set: 1 or 2, once it has been switched to `report` or to `contain`
LOST_TRACES = "lost/traces"
CAUGHT_UP = "checker/caught-up"  # it has checked all that its engine had sent by this time
_RING_IS_DAMAGED = "some records in the ring are damaged"
_ARCHIVE_IS_DAMAGED = "some archived {} are missing or damaged"
_Payloads = list[msgspec.Raw]


@dataclass
class Process:
    path: Path
    run: str
    info: dict[str, str | int] = field(default_factory=dict)
    started: int = 0  # nanoseconds since the epoch; 0 if the header is lost
    ended: int = 0  # 0 unless the process closed its trace
    live: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    kept: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    complete: bool = True  # False if damage may hide findings

    def records(
        self, *, recent: bool = False, around: tuple[int, int] | None = None
    ) -> Iterator[Record]:
        """The history, oldest first, and then collectives, as the files have them now.

        `recent` leaves out the archive, which can be large: what is left is the ring, and the
        copies of it around violations. A report needs none of it, so damage is found only here.
        `around` leaves out the parts of the archive that have no step between these two times.
        """
        header, (preserved, ring, calls) = self._read("preserved", "ring", journal.REGION)
        placed = dict(_placed(preserved)) | dict(_placed(ring))
        placed = {at: record for at, record in placed.items() if at < FIRST_REQUEST}
        is_wanted = partial(_overlaps, *around) if around else bool
        yield from self._decoded(self._merged(placed, None if recent else STEPS, is_wanted), header)
        yield from journal.records(lambda offset, length: calls[offset : offset + length])

    def requests(self, mentioning: str = "") -> Iterator[Request | Audit]:
        """What outlives the steps: each request's summary as it left the batch, and its audits.

        With `mentioning`, only the records that hold this text are decoded."""
        records = self._lasting(REQUESTS, FIRST_REQUEST, mentioning)
        return (record for record in records if isinstance(record, Request | Audit))

    def victims(self) -> Iterator[Victim]:
        """With each one's revisions. A trace without their own ring has them among the requests."""
        header, _ = self._read()
        ring = (VICTIMS, FIRST_VICTIM)
        if header and VICTIMS not in header.regions:
            ring = (REQUESTS, FIRST_REQUEST)
        return (record for record in self._lasting(*ring, "victim") if isinstance(record, Victim))

    def _lasting(self, kind: str, first: int, mentioning: str) -> Iterator[Record]:
        header, (ring,) = self._read(kind)
        placed = {at: record for at, record in _placed(ring) if first <= at < 2 * first}
        text = mentioning.encode(errors="replace")
        payloads = (each for each in self._merged(placed, kind) if text in bytes(each))
        return self._decoded(payloads, header)

    @property
    def mode(self) -> str:
        switched = {1: "report", 2: "contain"}.get(self.counters.get(SWITCHED, 0))
        return switched or str(self.info.get("mode", ""))

    @property
    def has_older_steps(self) -> bool:
        """Whether `records(recent=True)` leaves anything out."""
        return bool(archive.segments(self.path, STEPS))

    def _read(self, *names: str) -> tuple[Header | None, list[bytes]]:
        regions = [b""] * len(names)
        try:
            with self.path.open("rb") as file:
                try:
                    header = read_header(file)
                except NewerFormatError:
                    return None, regions
                except TraceError:
                    file.seek(0)
                    # Then the frames of every region are tried, and many are not a ring's.
                    return None, [file.read(MOST_BYTES), *regions[1:]]
                regions = _regions(file, header, *names)
        except OSError as error:
            self._note(error.strerror or "cannot be read")
            return None, regions
        named = zip(names, regions, strict=True)
        rings = (data for name, data in named if name in ("ring", REQUESTS, VICTIMS))
        if not self.live and any(map(_has_holes, rings)):
            self._note(_RING_IS_DAMAGED)
        return header, regions

    def _merged(
        self,
        placed: dict[int, msgspec.Raw],
        kind: str | None,
        is_wanted: Callable[[_Payloads], bool] = bool,
    ) -> Iterator[msgspec.Raw]:
        """The ring was read first, so what has left it since then is in the archive by now."""
        positions, end = sorted(placed, reverse=True), None
        try:
            for chunk in archive.chunks(self.path, kind) if kind else ():
                records = chunk.records()
                if records is None or end not in (None, chunk.start):
                    self._note(_ARCHIVE_IS_DAMAGED.format(kind))
                end = chunk.end
                while positions and positions[-1] < end:
                    if (position := positions.pop()) < chunk.start:
                        yield placed[position]
                yield from records if records and is_wanted(records) else ()
        except OSError as error:
            self._note(f"its archive cannot be read: {error.strerror}")
        yield from (placed[position] for position in reversed(positions))

    def _decoded(self, payloads: Iterator[msgspec.Raw], header: Header | None) -> Iterator[Record]:
        for payload in payloads:
            try:
                record = _RECORD.decode(payload)
            except UNDECODABLE:
                record = None
            if record is not None and _is_consistent(record):
                yield record
            elif header and not _is_of_a_later_kind(memoryview(payload)):
                self._note(_RING_IS_DAMAGED)

    def lacks(self, problem: str) -> None:
        """For a problem that may hide findings."""
        self._note(problem)
        self.complete = False

    def _note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)


def read_process(path: Path, file: BinaryIO | None = None) -> Process:
    """Never raises: what goes wrong is in `problems`. `file` is that path, if it is open."""
    process = Process(path, run=path.absolute().parent.name)
    try:
        with contextlib.nullcontext(file) if file else path.open("rb") as opened:
            opened.seek(0)
            _load(process, opened)
    except (OSError, NewerFormatError) as error:
        process.lacks(getattr(error, "strerror", None) or str(error))
    return process


def read_counters(file: BinaryIO) -> dict[str, int]:
    """Of a live process, and much cheaper than all of it. Empty for any other file."""
    with contextlib.suppress(OSError, TraceError):
        if is_live(file):
            file.seek(0)
            return _counters(*_regions(file, read_header(file), "counters", "names"))
    return {}


def _counters(counts: bytes, names: bytes) -> dict[str, int]:
    values = struct.unpack_from(f"<{len(counts) // 8}Q", counts)
    named = decode_frames(_NAME, names)
    return {name: values[slot] for slot, name in named if 0 <= slot < len(values)}


def _load(process: Process, file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # a file system without locks can still be read
        process.live = is_live(file)
    status = os.fstat(file.fileno())
    size = status.st_size
    if process.path.name.endswith(UNTRACED) and size == 0:
        process.started, process.counters = status.st_mtime_ns, {LOST_TRACES: 1}
        process.lacks("this process could keep no trace; see the server's log")
        return
    if process.live and size == 0:  # still being created
        return
    try:
        header = read_header(file)
    except NewerFormatError:
        raise
    except TraceError as error:
        # Frames delimit themselves, so findings outlive the header.
        file.seek(0)
        process.kept = list(decode_frames(_RECORD, file.read(MOST_BYTES)))
        process.lacks(str(error))
        return

    process.run, process.info = header.run, header.info
    process.started, process.ended = header.started, header.ended
    body = file.tell()
    ends = {name: body + at + length for name, (at, length) in header.regions.items()}
    if not process.live and size < (whole := max(ends.values(), default=0)):
        process.problems.append(f"truncated: {size:,} of {whole:,} bytes are left")
        process.complete = size >= max(ends.get("violations", 0), ends.get("notes", 0))

    counts, names, violations, notes = _regions(
        file, header, "counters", "names", "violations", "notes"
    )
    process.counters = _counters(counts, names)
    if max(length for _, length in header.regions.values() or [(0, 0)]) > MOST_BYTES:
        process.lacks(f"only the first {MOST_BYTES >> 20} MiB of each region are read")
    process.kept = [*decode_frames(_RECORD, violations), *decode_frames(_RECORD, notes)]
    logs = (
        ("counters", names, _NAME),
        ("violations", violations, _RECORD),
        ("notes", notes, _RECORD),
    )
    for what, data, decoder in logs:
        if not process.live and _damaged(data, decoder):
            process.lacks(f"some {what} are damaged")


def _regions(file: BinaryIO, header: Header, *names: str) -> list[bytes]:
    """Reads, and does not map: a file that shrinks under a mapping would kill the reader."""
    body, size = file.tell(), os.fstat(file.fileno()).st_size
    regions = []
    for name in names:
        offset, length = header.regions.get(name, (0, 0))
        file.seek(min(body + offset, size))
        regions.append(file.read(min(length, size, MOST_BYTES)))
    return regions


def _placed(data: bytes) -> Iterator[tuple[int, msgspec.Raw]]:
    for _, payload in scan_frames(data):
        try:
            yield PLACED.decode(payload)
        except UNDECODABLE:
            continue


def _overlaps(since: int, until: int, chunk: _Payloads) -> bool:
    def times(payloads: _Payloads) -> Iterator[int]:
        for record in (decode(_RECORD, memoryview(payload)) for payload in payloads):
            yield from record.times[:1] if isinstance(record, Decodes) else ()
            yield from filter(None, [getattr(record, "time", 0)])

    # The folded steps of a record come after its time.
    last = next(times(chunk[::-1]), since) + _FOLDED_NANOSECONDS
    return next(times(chunk), until) <= until and last >= since


def _is_consistent(record: Record) -> bool:
    """Readers pair these lists up, and make a step of each time."""
    if isinstance(record, Decodes):
        return len(record.times) <= MOST_FOLDED and len(record.sequences) == len(record.starts)
    if isinstance(record, Step):
        return len(record.sequences) == len(record.starts) == len(record.counts)
    return True


def _is_of_a_later_kind(payload: memoryview) -> bool:
    fields = decode(_FIELDS, payload)
    kind = decode(_KIND, memoryview(fields[0])) if fields else None
    return kind is not None and kind not in KINDS


def _damaged(log: bytes, decoder: "msgspec.msgpack.Decoder[Any]") -> bool:
    """Whether a log is anything but readable frames end to end, and then zeros."""
    end = 0
    for _, payload in scan_frames(log):
        if decode(decoder, payload) is None and not _is_of_a_later_kind(payload):
            return True
        end += FRAME.size + len(payload)
    return log.count(0, end) < len(log) - end


def _has_holes(ring: bytes) -> bool:
    """Whether frames are missing between the oldest and the newest."""
    spans = []
    for offset, payload in scan_frames(ring):
        try:
            spans.append((PLACED.decode(payload)[0], FRAME.size + len(payload), offset))
        except UNDECODABLE:
            return True
    return any(
        offset > 0 and position != previous + length  # at offset 0 the ring wrapped
        for (previous, length, _), (position, _, offset) in pairwise(sorted(spans))
    )
