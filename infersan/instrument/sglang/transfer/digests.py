"""A prefill rank's checksums, as they travel in the padding of SGLang's metadata.

A row is used again, and its buffers are written one by one, so a digest ends with a tag that binds
all of it to its transfer. A server without infersan leaves the padding at zero, or ignores it.
"""

import itertools
import struct
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MARK_BYTES, _TAG_BYTES = 156, 8  # all that the padding has room for
_BODY = struct.Struct(f"<4sII{_MARK_BYTES}s")


class Digest(NamedTuple):
    layout: bytes
    length: int  # of the prompt
    whole: int  # damage that no mark shows is seen here
    marks: bytes  # as much of each part's sum as there is room for, to tell the parts by


def of(layout: bytes, length: int, by_part: NDArray[np.uint32]) -> Digest:
    """Where there are more parts than marks, the last ones share those of the first."""
    count, width = _shape(len(by_part))
    folded = np.pad(by_part, (0, -len(by_part) % count)).reshape(-1, count).sum(0, np.uint32)
    marks = folded.astype(">u4").view(np.uint8).reshape(count, -1)[:, :width].tobytes()
    whole = int(by_part.sum(dtype=np.uint32))
    return Digest(layout, length, whole, marks.ljust(_MARK_BYTES, b"\0"))


def differences(ours: Digest, theirs: Digest, parts: list[str]) -> list[str]:
    if ours == theirs:
        return []
    count, width = _shape(len(parts))
    marks = [slice(at, at + width) for at in range(0, count * width, width)]
    places = zip(parts, itertools.cycle(marks))
    return [name for name, at in places if ours.marks[at] != theirs.marks[at]] or ["some layer"]


def _shape(parts: int) -> tuple[int, int]:
    """The number of marks, and the bytes of each."""
    count = min(parts, _MARK_BYTES)
    return count, min(4, _MARK_BYTES // count)


class Padding:
    """Three buffers have rows of 64 bytes, of which SGLang uses only the first element."""

    def __init__(self, buffers: Any) -> None:
        tensors = buffers.output_ids, buffers.output_token_logprobs_idx, buffers.bootstrap_room
        self._pieces = [each.numpy()[:, 1:].view(np.uint8) for each in tensors]
        *self._cuts, size = np.cumsum([piece.shape[1] for piece in self._pieces])
        assert size == _BODY.size + _TAG_BYTES

    def write(self, row: int, room: int, digest: Digest) -> None:
        body = _BODY.pack(*digest)
        data = np.frombuffer(body + _tag(room, body), np.uint8)
        for piece, its in zip(self._pieces, np.split(data, self._cuts), strict=True):
            piece[row] = its

    def read(self, row: int, room: int) -> Digest | None:
        data = b"".join(piece[row].tobytes() for piece in self._pieces)
        body, tag = data[:-_TAG_BYTES], data[-_TAG_BYTES:]
        return Digest(*_BODY.unpack(body)) if tag == _tag(room, body) else None

    def erase(self, rows: int | slice) -> None:
        """A room may be used again too."""
        for piece in self._pieces:
            piece[rows] = 0


def _tag(room: int, body: bytes) -> bytes:
    return blake2b(str(room).encode() + body, digest_size=_TAG_BYTES).digest()
