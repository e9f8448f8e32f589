"""Reads the violations that a run's other processes add, for one small read a file if none."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from infersan.records import Violation
from infersan.trace.format import (
    FRAME,
    MARKER,
    SUFFIX,
    TraceError,
    decode,
    read_header,
    scan_frames,
)

_VIOLATION = msgspec.msgpack.Decoder(Violation)


class Tail:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, _File] = {}

    def news(self) -> list[Violation]:
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if name.endswith(SUFFIX) and name not in self._files:
                    with contextlib.suppress(OSError, TraceError):  # it is still being made
                        self._files[name] = _File(self._folder / name)
        return [violation for file in self._files.values() for violation in file.news()]


class _File:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = read_header(file)
            is_own = header.info.get("checker") == os.getpid()
            offset, size = (0, 0) if is_own else header.regions.get("violations", (0, 0))
            self._at = file.tell() + offset
            self._end = self._at + size
            self._descriptor = os.dup(file.fileno())

    def news(self) -> Iterator[Violation]:
        while self._at + FRAME.size <= self._end:
            head = os.pread(self._descriptor, FRAME.size, self._at)
            if len(head) < FRAME.size or not head.startswith(MARKER):
                return
            length = min(FRAME.size + FRAME.unpack(head)[1], self._end - self._at)
            frame = next(scan_frames(os.pread(self._descriptor, length, self._at)), None)
            if frame is None:  # half written
                return
            self._at += length
            if violation := decode(_VIOLATION, frame[1]):
                yield violation
