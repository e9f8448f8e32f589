"""A ring of recent records, and the copies of it that are taken around violations."""

from collections import deque
from collections.abc import Callable

import msgspec

from infersan.records import Record
from infersan.trace.archive import Archive
from infersan.trace.format import FRAME, MARKER, PLACED, pack_frame
from infersan.trace.image import Region
from infersan.trace.log import Log

_WINDOWS = 8  # separate stretches of history that the preserved region has room for
_CHUNK = 64 << 10  # bytes that are archived at a time; more would hold up the step that does it
_encode = msgspec.msgpack.Encoder().encode


class Ring:
    """One thread writes; any thread may mark. Records are archived before they are overwritten.

    A position counts bytes, from `first`. Each frame holds its own, so a reader orders frames
    without a head pointer that a kill could leave half written.
    """

    def __init__(
        self,
        memory: Region,
        archive: Archive,
        preserved: Log,
        lose: Callable[[str], None],
        first: int = 0,
    ) -> None:
        self._memory, self._size = memory, len(memory)
        self._archive, self._preserved, self._lose = archive, preserved, lose
        self._first = self._lap = first  # `_lap` is the position of the ring's first byte
        self._offset = 0
        self._archived = self._size  # the offset up to which the last lap may be overwritten
        self._marks: deque[int] = deque()
        self._preserved_until = 0
        window = preserved.size // _WINDOWS
        self._after = window // 16
        self._before = window - 3 * self._after

    def write(self, record: Record) -> None:
        start = self._offset
        try:
            frame = pack_frame(_encode((self._lap + start, record)))
        except UnicodeEncodeError:  # a client's request id can hold a lone surrogate
            self._lose("records")
            return
        if len(frame) > self._size // 2:
            self._lose("records")
            return
        end = start + len(frame)
        if self._marks:
            self._preserve(upcoming=len(frame))
        while self._archived < min(end, self._size):
            self._archive_chunk()
        if end > self._size:
            self._memory[start:] = bytes(self._size - start)
            self._lap += self._size
            self._offset = self._archived = 0
            self.write(record)
        else:
            self._memory[start:end] = frame
            self._offset = end

    def mark(self) -> None:
        """Asks for the records around now to be preserved.

        The copy waits until some more have been written. Until then the ring itself holds them.
        """
        self._marks.append(self._lap + self._offset)

    def contents(self) -> memoryview:
        return self._memory[: self._size if self._lap > self._first else self._offset]

    def _archive_chunk(self) -> None:
        memory, start, records = self._memory[:], self._archived, []
        end = start
        while memory[end : end + len(MARKER)] == MARKER:
            if end - start > min(_CHUNK, self._size // 8):
                break
            payload = end + FRAME.size
            end = payload + FRAME.unpack_from(memory, end)[1]
            records.append(PLACED.decode(memory[payload:end])[1])
        else:
            end = self._size  # only the zeros at the end of the lap are left
        self._archived, lap = end, self._lap - self._size
        self._archive.add(lap + start, lap + end, records)

    def _preserve(self, upcoming: int) -> None:
        now = self._lap + self._offset
        while self._marks and now + upcoming >= self._marks[0] + self._after:
            start = max(self._marks.popleft() - self._before, self._preserved_until)
            first = self._memory[max(start - self._lap, 0) : self._offset]
            wrapped = self._memory[start - self._lap :] if start < self._lap else b""
            if self._preserved.extend(b"".join((wrapped, first))):
                self._preserved_until = now
            else:
                self._lose("histories")
