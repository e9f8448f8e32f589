"""Writes one process's trace."""

import contextlib
import fcntl
import mmap
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from infersan.records import Gap, Record, Violation
from infersan.trace import files, journal, retention
from infersan.trace.findings import Findings
from infersan.trace.format import KEPT, UNTRACED, VERSION, Header, lay_out, pack_header, schema
from infersan.trace.journal import Journal
from infersan.trace.log import Log
from infersan.trace.ring import Ring

_SLOTS = 512
_SPARE_SLOT = _SLOTS - 1  # has no name, and takes the counts of names that found no room
LOSSES = ("records", "violations", "revisions", "details", "notes", "histories", "counters")
_DELETED = Gap(
    "trace", "it was deleted while the process ran; this copy may lack later steps and violations"
)


class BaseWriter:
    """What Writer and NullWriter offer."""

    write: Callable[[Record], None]
    """Adds a record to the ring. For one thread at a time; makes no system call."""

    counts: memoryview
    """The counters, as u64: `counts[slot] += n`."""

    def __init__(self, counters: memoryview, names: Log) -> None:
        self.counts = counters.cast("Q")
        self._names = names
        self._journal: Journal | None = None
        self._slots: dict[str, int] = {}
        # Reentrant because a signal handler may report while its thread is already in here.
        self._lock = threading.RLock()
        for loss in LOSSES:
            self.counter(f"lost/{loss}")

    @property
    def journal(self) -> Journal:
        """Of collectives. Where the trace has no room for one, it is in memory."""
        if self._journal is None:
            self._journal = Journal(memoryview(bytearray(2 * journal.SMALLEST)))
        return self._journal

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
            counts = self.counts.tolist()
            return {name: counts[slot] for name, slot in self._slots.items()}

    def keep(self, record: Record) -> None:
        """Stores a finding or a note apart from the ring. Thread-safe."""

    @property
    def is_deleted(self) -> bool:
        return False

    def restore(self) -> None:
        """If the file was deleted and holds violations, puts a copy of it back."""

    def close(self) -> None:
        """Ends the trace. Later calls and counts are harmless, and are not recorded."""

    def _lose(self, what: str) -> None:
        self.counts[self._slots[f"lost/{what}"]] += 1


class NullWriter(BaseWriter):
    """For a process that cannot have a trace: it counts in memory and writes nothing."""

    def __init__(self) -> None:
        super().__init__(memoryview(bytearray(8 * _SLOTS)), Log(memoryview(bytearray(32 << 10))))
        self.write = lambda record: None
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
    """Raises OSError if the file cannot be made in full. A forked child needs its own Writer."""

    def __init__(
        self, directory: Path, run: str, info: dict[str, str | int], max_bytes: int
    ) -> None:
        self._pid = os.getpid()
        self.path = files.new_path(directory, run)
        self._violations = 0
        self._header = Header(VERSION, run, dict(info), time.time_ns(), 0, schema(), {})

        files.make_folder(directory)
        with retention.reserve(directory, self.path.parent, max_bytes) as size:
            # The slack is for the table of regions, which is not in the header yet.
            self._header.regions = _regions(size - len(pack_header(self._header)) - 512)
            self._file, memory = _create(self.path, self._header)

        region = {name: memory[at : at + size] for name, (at, size) in self._header.regions.items()}
        logs = {name: Log(region[name]) for name in ("names", "notes", "violations", "preserved")}
        super().__init__(region["counters"], logs["names"])
        ring = Ring(region["ring"], logs["preserved"], self._lose)
        self._findings = Findings(logs["violations"], logs["notes"], ring.mark, self._lose)
        self._parts: dict[str, Log | Ring | Journal] = {**logs}
        if journal.REGION in region:
            self._parts[journal.REGION] = self._journal = Journal(region[journal.REGION])
        self._parts["ring"] = ring
        self.write = ring.write  # bound here to spare the hot path a call

    def keep(self, record: Record) -> None:
        with self._lock:
            self._findings.keep(record)
            self.counts[self.counter(KEPT)] += 1
            if isinstance(record, Violation):
                self._violations = count = self._violations + 1
                if count <= 8 or count & (count - 1) == 0:  # a flood makes few copies
                    self.restore()

    @property
    def is_deleted(self) -> bool:
        try:
            return not self._file.closed and os.fstat(self._file.fileno()).st_nlink == 0
        except OSError:  # as on NFS
            return True

    def restore(self) -> None:
        with self._lock:
            if self._violations and os.getpid() == self._pid and self.is_deleted:
                self._findings.keep(_DELETED)
                with contextlib.suppress(OSError):
                    files.make_folder(self.path.parent)
                    self._compact()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child inherits exit handlers, not the trace
            return
        with self._lock:
            if self._file.closed:
                return
            self._header.ended = time.time_ns()
            if self.is_deleted:
                self.restore()
            else:
                with contextlib.suppress(
                    OSError
                ):  # then the full-size file stays, and reads as well
                    self._compact()
            with contextlib.suppress(OSError), self._file:
                # The mapping holds a copy of the descriptor, so closing would not unlock.
                fcntl.flock(self._file, fcntl.LOCK_UN)

    def _compact(self) -> None:
        """Replaces the file with its used parts. Truncating would SIGBUS a thread still writing."""
        parts = {"counters": self.counts[: len(self._slots)].tobytes()}
        parts |= {name: part.contents().tobytes() for name, part in self._parts.items()}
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
        "preserved": size // 8,
    }
    if size // 8 >= journal.SMALLEST:
        sizes[journal.REGION] = size // 8
    sizes = {name: length // 8 * 8 for name, length in sizes.items()}  # words are written whole
    return lay_out(sizes | {"ring": size - sum(sizes.values())})


def _create(path: Path, header: Header) -> tuple[BinaryIO, memoryview]:
    """Returns the locked file, and its regions mapped into memory."""
    head = pack_header(header)
    size = len(head) + sum(length for _, length in header.regions.values())
    with contextlib.ExitStack() as undo:
        file = files.create_locked(path, undo)
        file.write(head)
        file.flush()
        # On a full disk, touching a mapped page that has no block behind it is SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.write(bytes(size - len(head)))
            file.flush()
        memory = memoryview(mmap.mmap(file.fileno(), size))
        # The first touch of a page costs many times what a step's record does, so pay for it now.
        pages = memory[len(head) :: mmap.PAGESIZE]
        pages[:] = bytes(len(pages))
        undo.pop_all()
    return file, memory[len(head) :]
