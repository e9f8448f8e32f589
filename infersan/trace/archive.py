"""What a ring is about to overwrite, compressed into numbered segment files beside the trace.

A segment holds frames of chunks. Segments are the part of a folder that follows its budget: the
oldest are deleted as new ones are made, whichever process wrote them.
"""

import contextlib
import glob
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic

import msgspec

from infersan.trace.format import UNDECODABLE, decode_frames, pack_frame

_RETRY_SECONDS = 10.0  # making room reads the whole folder
_MOST_BYTES = 64 << 20  # read of one segment, or unpacked from one chunk


class Chunk(msgspec.Struct, array_like=True):
    """The records from one position of a ring up to another."""

    start: int
    end: int
    packed: bytes  # a MessagePack array, through zlib

    def records(self) -> list[msgspec.Raw] | None:
        """None if it is damaged."""
        try:
            data = zlib.decompressobj().decompress(self.packed, _MOST_BYTES)
            return _RECORDS.decode(msgspec.msgpack.decode(data, type=msgspec.Raw))
        except (zlib.error, *UNDECODABLE):
            return None


_RECORDS = msgspec.msgpack.Decoder(list[msgspec.Raw])
_CHUNK = msgspec.msgpack.Decoder(Chunk)


class Archive:
    """`create` makes room for a segment, makes it and returns how large it may get, or 0."""

    def __init__(
        self, trace: Path, kind: str, create: Callable[[Path], int], lose: Callable[[str], None]
    ) -> None:
        self._stem, self._create, self._lose = f"{trace}.{kind}", create, lose
        self._number = self._used = self._limit = 0
        self._retry_at = 0.0
        self._is_refused = False

    def add(self, start: int, end: int, records: list[msgspec.Raw]) -> None:
        if monotonic() >= self._retry_at:
            packed = zlib.compress(msgspec.msgpack.encode(records), 3)
            self._is_refused = False
            try:
                self._append(pack_frame(msgspec.msgpack.encode(Chunk(start, end, packed))))
            except OSError:
                self._is_refused, self._limit = True, 0
            if not self._limit:
                self._retry_at = monotonic() + _RETRY_SECONDS
        if self._is_refused:
            self._lose("writes")

    @property
    def _path(self) -> Path:
        return Path(f"{self._stem}-{self._number:08}")

    def _append(self, frame: bytes) -> None:
        # The segment of a quiet process may have expired while it was still being filled.
        if self._used + len(frame) > self._limit or not self._path.exists():
            self._number, self._used = self._number + 1, 0
            self._limit = self._create(self._path)
        if self._limit:
            with self._path.open("r+b") as file:
                if file.seek(0, os.SEEK_END) < self._used:  # it was truncated
                    self._lose("writes")
                file.write(frame)
                self._used = file.tell()


def segments(trace: Path, kind: str) -> list[Path]:
    """Oldest first."""
    found = trace.parent.glob(f"{glob.escape(trace.name)}.{kind}-{'[0-9]' * 8}")
    return sorted(path for path in found if os.path.isfile(path))


def chunks(trace: Path, kind: str) -> Iterator[Chunk]:
    """Oldest first, with one segment in memory at a time. Raises OSError."""
    for path in segments(trace, kind):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # it has expired
            yield from decode_frames(_CHUNK, file.read(_MOST_BYTES))
