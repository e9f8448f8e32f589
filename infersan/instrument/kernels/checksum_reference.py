"""The block checksum in plain torch, for every device but CUDA. `checksums` defines it.

Arithmetic is in int32, which wraps as uint32 does and which every backend has.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

# Blocks are copied out a few at a time, so that the passes over them stay in the CPU's cache.
_WORDS_AT_ONCE = 1 << 16


class Reference:
    def __init__(self, views: list[torch.Tensor], shard: int) -> None:
        self._views = views
        self._shard = shard

    def start(
        self, buffers: NDArray[np.int64], blocks: NDArray[np.int64], key: NDArray[np.int32]
    ) -> Callable[[], NDArray[np.uint32]]:
        sums = self._sums(buffers, torch.from_numpy(blocks).to(self._views[0].device), key)
        return lambda: sums.cpu().numpy().view(np.uint32)

    def on_device(self, blocks: torch.Tensor, key: NDArray[np.int32]) -> torch.Tensor:
        return self._sums(np.arange(len(self._views)), blocks, key)

    def _sums(
        self, buffers: NDArray[np.int64], ids: torch.Tensor, key: NDArray[np.int32]
    ) -> torch.Tensor:
        device = ids.device
        sums = torch.zeros((len(buffers), len(ids)), dtype=torch.int32, device=device)
        salts: dict[int, torch.Tensor] = {}
        for row, index in zip(sums, buffers, strict=True):
            view = self._views[index]
            count = view.shape[1] * -(-math.prod(view.shape[2:]) // 4)
            if not count:
                continue
            if count not in salts:
                salts[count] = _salts(self._shard * count, count, key, device)
            salt, odd = salts[count], salts[count] | 1
            step = max(1, _WORDS_AT_ONCE // count)
            for some, out in zip(ids.split(step), row.split(step), strict=True):
                terms = _mix(_words(view, some).bitwise_xor_(salt)).mul_(odd)
                torch.sum(terms, 1, dtype=torch.int32, out=out)
        return sums


def _words(view: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """A copy of the blocks, as int32 [blocks, words]."""
    heads = view.index_select(0, ids).flatten(2)
    if short := -heads.shape[2] % 4:
        heads = torch.nn.functional.pad(heads, (0, short))
    return heads.flatten(1).view(torch.int32)


def _salts(first: int, count: int, key: NDArray[np.int32], device: torch.device) -> torch.Tensor:
    low, high = key.tolist()
    numbers = torch.arange(count, dtype=torch.int32, device=device)
    return _mix(_mix(numbers.add_(_signed(first + low))).add_(high))


def _mix(x: torch.Tensor) -> torch.Tensor:
    """In place."""
    _fold(x, 16).mul_(_signed(0x85EBCA6B))
    _fold(x, 13).mul_(_signed(0xC2B2AE35))
    return _fold(x, 16)


def _fold(x: torch.Tensor, bits: int) -> torch.Tensor:
    # The mask undoes the sign extension of a signed shift.
    return x.bitwise_xor_((x >> bits).bitwise_and_((1 << 32 - bits) - 1))


def _signed(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)
