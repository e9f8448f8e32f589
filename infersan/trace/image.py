"""A trace file's contents in memory, with each change written through to the file.

The file is not mapped, because touching a mapped page is SIGBUS once the file has been truncated,
or if a copy-on-write disk is full.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from infersan.trace import files

_CHECK_SECONDS = 0.25


class Image:
    """Offsets are from the end of the header. Only making one raises OSError."""

    def __init__(self, path: Path, head: bytes, size: int) -> None:
        # No write reaches the last byte, so a file that was truncated stays short until mended.
        self._head, self._size = head, len(head) + size + 1
        self.memory = memoryview(mmap.mmap(-1, size))  # a page costs nothing until it is written
        # Reentrant because a signal handler may report while its thread is already in here.
        self.lock = threading.RLock()
        self.check: Callable[[], None] = lambda: None  # called now and then, ahead of a write
        self._check_at = 0.0
        self.refused = 0  # writes that failed since the file was last whole
        with contextlib.ExitStack() as undo:
            self.file = files.create_locked(path, undo)
            self._write(head, 0)
            self._allocate()
            undo.pop_all()

    def store(self, start: int, end: int) -> None:
        with self.lock:
            if self.file.closed:
                return
            if (now := monotonic()) > self._check_at:
                self._check_at = now + _CHECK_SECONDS
                self.check()
            try:
                self._write(self.memory[start:end], len(self._head) + start)
            except OSError:
                self.refused += 1

    @property
    def is_truncated(self) -> bool:
        return os.fstat(self.file.fileno()).st_size < self._size

    def rewrite(self, spans: list[tuple[int, int]]) -> None:
        """Raises OSError. The header comes last, so that a reader sees no counter go back."""
        for start, length in spans:
            self._write(self.memory[start : start + length], len(self._head) + start)
        self._write(self._head, 0)
        self._allocate()
        self.refused = 0

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        while (written := os.pwrite(self.file.fileno(), data, offset)) < len(data):
            data, offset = data[written:], offset + written

    def _allocate(self) -> None:
        """Then there is room for findings even if the disk fills up."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.file.fileno(), 0, self._size)
        else:
            self.file.truncate(self._size)


class Region:
    """A part of an image, sliced like a memoryview."""

    def __init__(self, image: Image, start: int, length: int) -> None:
        self._store, self._start = image.store, start
        self._memory = image.memory[start : start + length]

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, part: slice) -> memoryview:
        return self._memory[part]

    def __setitem__(self, part: slice, data: bytes) -> None:
        self._memory[part] = data
        self._store(self._start + part.start, self._start + part.start + len(data))


class Counts:
    """The u64 at the start of an image, indexed like a memoryview."""

    def __init__(self, image: Image, slots: int) -> None:
        self._store, self._values = image.store, image.memory[: 8 * slots].cast("Q")

    def __getitem__(self, slot: int) -> int:
        return self._values[slot]

    def __setitem__(self, slot: int, value: int) -> None:
        self._values[slot] = value
        self._store(8 * slot, 8 * slot + 8)
