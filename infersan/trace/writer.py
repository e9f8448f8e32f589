"""Writes one process's trace."""

import contextlib
import os
import threading
import time
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from infersan.records import Audit, Gap, Record, Request, Victim, Violation
from infersan.trace import files, journal, retention
from infersan.trace.archive import Archive
from infersan.trace.findings import Findings
from infersan.trace.format import (
    CLOSED,
    DELETED,
    FIRST_REQUEST,
    FIRST_VICTIM,
    KEPT,
    REQUESTS,
    STEPS,
    UNTRACED,
    VERSION,
    VICTIMS,
    Header,
    lay_out,
    pack_header,
    schema,
)
from infersan.trace.image import Counts, Image, Region
from infersan.trace.log import Log
from infersan.trace.ring import Ring

_SLOTS = 512
_SPARE_SLOT = _SLOTS - 1  # has no name, and takes the counts of names that found no room
LOSSES = (
    "records",
    "violations",
    "revisions",
    "details",
    "notes",
    "histories",
    "counters",
    "writes",
)
_TRUNCATED = Gap(
    "trace",
    "it was truncated while the process ran; its findings and recent steps were put back, "
    "but older steps, requests and collectives may be lost",
)


class BaseWriter:
    """What Writer and NullWriter offer."""

    def __init__(
        self, counts: memoryview | Counts, names: Log, lock: contextlib.AbstractContextManager[bool]
    ) -> None:
        self.counts = counts  # as u64: `counts[slot] += n`
        self._names = names
        self._slots: dict[str, int] = {}
        self._lock = lock
        for loss in LOSSES:
            self.counter(f"lost/{loss}")

    def counter(self, name: str) -> int:
        """The slot in `counts` for `name`."""
        with self._lock:
            if name not in self._slots:
                slot = len(self._slots)
                entry = msgspec.msgpack.encode((slot, name))
                if slot == _SPARE_SLOT or not self._names.append(entry):
                    self._lose("counters")
                    return _SPARE_SLOT
                self._slots[name] = slot
            return self._slots[name]

    def counters(self) -> dict[str, int]:
        with self._lock:
            return {name: self.counts[slot] for name, slot in self._slots.items()}

    def write(self, record: Record) -> None:
        """Adds a record to the history. For one thread at a time."""

    def keep(self, record: Record) -> None:
        """Stores a finding or a note apart from the ring. Thread-safe."""

    def copy_journal(self, contents: bytes) -> None:
        """Stores a journal that is written by the engine's process."""

    @property
    def is_deleted(self) -> bool:
        return False

    def restore(self) -> None:
        """Mends a file that was truncated or refused writes, or puts back a deleted one's copy."""

    def close(self) -> None:
        """Ends the trace. Later calls and counts are harmless, and are not recorded."""

    def _lose(self, what: str) -> None:
        self.counts[self._slots[f"lost/{what}"]] += 1


class NullWriter(BaseWriter):
    """For a process that cannot have a trace: it counts in memory and writes nothing."""

    def __init__(self) -> None:
        counts, names = memoryview(bytearray(8 * _SLOTS)), memoryview(bytearray(32 << 10))
        super().__init__(counts.cast("Q"), Log(names), threading.RLock())
        self._sign: BinaryIO | None = None

    def leave_sign(self, directory: Path, run: str) -> None:
        """An empty file, for which even a full disk has room, tells readers of the process."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            self._sign = files.create_locked(files.new_path(directory, run, UNTRACED), undo)
            undo.pop_all()

    def close(self) -> None:
        if self._sign:
            self._sign.close()


class Writer(BaseWriter):
    """Raises OSError if the file cannot be made in full."""

    def __init__(
        self, directory: Path, run: str, info: dict[str, str | int], max_bytes: int
    ) -> None:
        self.path = files.new_path(directory, run)
        self._directory, self._violations, self._is_copied = directory, 0, False
        self._header = Header(VERSION, run, dict(info), time.time_ns(), 0, schema(), {})

        files.make_folder(directory)
        with retention.reserve(directory, self.path.parent, max_bytes) as size:
            # The slack is for the table of regions, which is not in the header yet.
            size -= len(pack_header(self._header)) + 512
            self._header.regions = self._regions = _regions(size)
            self._image = image = Image(self.path, pack_header(self._header), size)

        self._file = image.file
        region = {name: Region(image, *place) for name, place in self._regions.items()}
        logs = {name: Log(region[name]) for name in ("names", "notes", "violations", "preserved")}
        super().__init__(Counts(image, _SLOTS), logs["names"], image.lock)
        create = partial(retention.create_segment, directory, max_bytes)

        def ring(name: str, kind: str, first: int) -> Ring:
            archive = Archive(self.path, kind, create, self._lose)
            return Ring(region[name], archive, logs["preserved"], self._lose, first)

        self._ring = ring("ring", STEPS, 0)
        requests = ring(REQUESTS, REQUESTS, FIRST_REQUEST)
        victims = ring(VICTIMS, VICTIMS, FIRST_VICTIM)
        self._rings: dict[type, Ring] = {Request: requests, Audit: requests, Victim: victims}
        self._findings = Findings(logs["violations"], logs["notes"], self._ring.mark, self._lose)
        self._parts: dict[str, Log | Ring] = {**logs}
        self._parts |= {REQUESTS: requests, VICTIMS: victims, "ring": self._ring}
        self.copy_journal(b"")
        self.counter(KEPT)  # ahead of any check, which may keep a gap in the middle of naming one
        image.check = lambda: self._mend() if self._is_copied else self.restore()

    def write(self, record: Record) -> None:
        if not self._file.closed:
            self._rings.get(type(record), self._ring).write(record)

    def keep(self, record: Record) -> None:
        with self._lock:
            self._findings.keep(record)
            self.counts[self.counter(KEPT)] += 1
            if isinstance(record, Violation):
                self._violations = count = self._violations + 1
                if count <= 8 or count & (count - 1) == 0:  # a flood makes few copies
                    self.restore()

    def copy_journal(self, contents: bytes) -> None:
        if place := self._regions.get(journal.REGION):
            self._parts[journal.REGION] = log = Log(Region(self._image, *place))
            log.extend(contents[: log.size])

    @property
    def is_deleted(self) -> bool:
        try:
            return not self._file.closed and os.fstat(self._file.fileno()).st_nlink == 0
        except OSError:  # as on NFS
            return True

    def restore(self) -> None:
        with self._lock:
            self._mend()
            # Someone who removes the whole folder does not want it back, unless for a violation.
            if self.is_deleted and (self._violations or self._directory.is_dir()):
                self._is_copied = True
                self._findings.keep(DELETED)
                with contextlib.suppress(OSError):
                    files.make_folder(self.path.parent)
                    self._compact()

    def _mend(self) -> None:
        image = self._image
        with contextlib.suppress(OSError):  # then it is tried again
            if not self._file.closed and ((is_cut := image.is_truncated) or image.refused):
                refused = image.refused
                image.rewrite([*self._regions.values()])
                self.counts[self.counter("lost/writes")] += refused
                if is_cut:
                    self.keep(_TRUNCATED)

    def close(self) -> None:
        with self._lock:
            if self._file.closed:
                return
            self._mend()
            self.counts[self.counter(CLOSED)] = 1
            self._header.ended = time.time_ns()
            if self.is_deleted:
                self.restore()
            else:
                with contextlib.suppress(OSError):  # then the full-size file stays
                    self._compact()
            with contextlib.suppress(OSError):
                self._file.close()

    def _compact(self) -> None:
        """Replaces the file with its used parts."""
        used = {name: part.contents() for name, part in self._parts.items()}
        used["counters"] = self._image.memory[: 8 * len(self._slots)]
        parts = {name: used[name].tobytes() for name in self._regions}
        if journal.REGION in parts and not self._header.ended:
            parts[journal.REGION] = journal.retired(parts[journal.REGION])
        self._header.regions = lay_out({name: len(part) for name, part in parts.items()})
        files.replace(self.path, [pack_header(self._header), *parts.values()])


def _regions(size: int) -> dict[str, tuple[int, int]]:
    """What matters most comes first, and so outlasts a truncation."""
    sizes = {
        "counters": 8 * _SLOTS,
        "names": max(size // 512, 4 << 10),
        "violations": max(size // 16, 16 << 10),
        "notes": max(size // 128, 8 << 10),
        VICTIMS: size // 64,
        "preserved": size // 8,
        REQUESTS: size // 32,
    }
    if size // 8 >= journal.SMALLEST:
        sizes[journal.REGION] = size // 8
    sizes = {name: length // 8 * 8 for name, length in sizes.items()}  # words are written whole
    return lay_out(sizes | {"ring": size - sum(sizes.values())})
