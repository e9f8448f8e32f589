"""The ring of recent records, and the copies of it that are taken around violations."""

from collections import deque
from collections.abc import Callable
from zlib import crc32

import msgspec

from infersan.records import Record
from infersan.trace.format import FRAME, MARKER
from infersan.trace.log import Log

_WINDOWS = 8  # separate stretches of history that the preserved region has room for
_pack = FRAME.pack


class Ring:
    """One thread writes; any thread may mark.

    A position counts bytes since the ring began. Each frame holds its own, so a reader orders
    frames without a head pointer that a kill could leave half written.
    """

    def __init__(self, memory: memoryview, preserved: Log, lose: Callable[[str], None]) -> None:
        self._memory = memory
        self._size = len(memory)
        self._preserved = preserved
        self._lose = lose
        self._encode = msgspec.msgpack.Encoder().encode
        self._lap = 0  # the position of the ring's first byte
        self._offset = 0
        # Wrapping and preserving both wait for this offset, so a write makes one comparison.
        self._checkpoint = 0
        self._marks: deque[int] = deque()
        self._preserved_until = 0
        window = preserved.size // _WINDOWS
        self._after = window // 16
        self._before = window - 3 * self._after

    def write(self, record: Record) -> None:
        start = self._offset
        try:
            payload = self._encode((self._lap + start, record))
        except UnicodeEncodeError:  # a client's request id can hold a lone surrogate
            self._lose("records")
            return
        frame = _pack(MARKER, len(payload), crc32(payload)) + payload
        end = start + len(frame)
        if end > self._checkpoint:
            if len(frame) > self._size // 2:
                self._lose("records")
                return
            self._preserve(upcoming=len(frame))
            if end > self._size:
                self._memory[start:] = bytes(self._size - start)
                self._lap += self._size
                self._offset = self._checkpoint = 0
                self.write(record)
                return
            self._checkpoint = min(end + self._after, self._size)
        self._memory[start:end] = frame
        self._offset = end

    def mark(self) -> None:
        """Asks for the records around now to be preserved.

        The copy waits until some more have been written. Until then the ring itself holds them.
        """
        self._marks.append(self._lap + self._offset)

    def contents(self) -> memoryview:
        return self._memory if self._lap else self._memory[: self._offset]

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
