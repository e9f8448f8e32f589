"""Sums of a tensor's bytes in plain torch, which copies nothing and compiles nothing.

Each part of a tensor is laid out as a nearly square table of 64-bit words, whose rows and columns
are all summed. So any change to up to three words shows, and so do two words that trade places.
Blank rows and the largest number tell what kind of change it was.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from infersan.events.weights import Sum

_WORD = 8
_PART_WORDS = 1 << 23  # 64 MiB, so that no part holds up a step for long
_FOLDS = 16
# Every batch has buffers of one size, which the allocators so have at hand.
_BATCH_WORDS = 1 << 17
BATCH_PARTS = 20  # a part has at most 4,096 rows and 2,048 columns
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WILD = 1e12  # a third of all bit patterns of a bfloat16 are further from zero


class Part(NamedTuple):
    start: int  # bytes from the tensor's first
    rows: int
    columns: int
    width: int  # bytes in a cell: 1 for the odd bytes at either end

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.width


def extent(tensor: torch.Tensor) -> int:
    """How many bytes the tensor fills from its first on. 0 if they are not there or have gaps."""
    data = tensor.data
    if type(data) is not torch.Tensor or data.layout != torch.strided or not data.numel():
        return 0
    cells = 1 + sum((n - 1) * stride for n, stride in zip(data.shape, data.stride(), strict=True))
    storage, width = data.untyped_storage(), data.element_size()
    is_there = storage.data_ptr() and (data.storage_offset() + cells) * width <= storage.nbytes()
    is_aligned = not storage.data_ptr() % _WORD  # or reading it in words is a fault on a GPU
    return int(cells * width) if is_there and is_aligned and cells <= data.numel() else 0


def parts(tensor: torch.Tensor) -> Iterator[Part]:
    size = extent(tensor)
    at = min(size, -tensor.storage_offset() * tensor.element_size() % _WORD)
    if at:
        yield Part(0, 1, at, 1)
    while words := min((size - at) // _WORD, _PART_WORDS):
        columns = 1 << math.isqrt(words).bit_length() - 1
        yield (part := Part(at, words // columns, columns, _WORD))
        at += part.size
    if at < size:
        yield Part(at, 1, size - at, 1)


class Batch:
    """Sums up to `BATCH_PARTS` parts as they are at this point of the current stream, and waits
    for nothing. Their tensors are on one device."""

    def __init__(self, chosen: Sequence[tuple[str, torch.Tensor, Part]]) -> None:
        device = chosen[0][1].device
        sums = torch.zeros(_BATCH_WORDS, dtype=torch.int64, device=device)
        peaks, self._edges = sums[-2 * BATCH_PARTS :].view(torch.float64).view(-1, 2), [0]
        for n, (_, tensor, part) in enumerate(chosen):
            first = tensor.storage_offset() * tensor.element_size() + part.start
            kind = torch.int64 if part.width == _WORD else torch.uint8
            table = torch.empty(0, dtype=kind, device=device).set_(
                tensor.untyped_storage(),
                first // part.width,
                (part.rows, part.columns),
                (part.columns, 1),
            )
            for dim, length in (1, part.rows), (0, part.columns):
                at = self._edges[-1]
                torch.sum(table, dim, dtype=torch.int64, out=sums[at : at + length])
                self._edges.append(at + length + -length % _FOLDS)
            if part.width == _WORD and tensor.dtype in _FLOATS:
                peaks[n].copy_(torch.stack(table.view(tensor.dtype).aminmax()))
        self._parts = [(name, part, _version(tensor)) for name, tensor, part in chosen]
        self._sums = sums.to("cpu", non_blocking=True)
        self._copied = None if device.type == "cpu" else torch.Event(device)
        if self._copied is not None:
            self._copied.record()

    def is_done(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()

    def read(self) -> list[Sum]:
        """Once it is done, on any thread."""
        edges = self._edges
        sums = self._sums.numpy()[: edges[-1]]
        folds = np.add.reduceat(sums.reshape(-1, _FOLDS), np.array(edges[:-1]) // _FOLDS)
        peaks = self._sums.numpy()[-2 * BATCH_PARTS :].view(np.float64).reshape(-1, 2)
        return [
            Sum(
                name,
                part.start,
                part.start + part.size,
                zlib.crc32(sums[edges[2 * n] : edges[2 * n + 2]].data),
                folds[2 * n : 2 * n + 2].tobytes() if part.width == _WORD else b"",
                int((sums[edges[2 * n] :][: part.rows] == 0).sum()) * part.columns * part.width,
                not abs(peaks[n]).max() < _WILD,
                version,
            )
            for n, (name, part, version) in enumerate(self._parts)
        ]


def _version(tensor: torch.Tensor) -> int:
    """torch counts no write through `.data`, and none to a tensor made in inference mode."""
    try:
        return hash((tensor.data_ptr(), tensor._version))
    except RuntimeError:
        return int(tensor.data_ptr())
