"""Keyed checksums of cache blocks, taken where the blocks are.

A block is a row of heads along dim 1. A head's bytes are taken in memory order, without the gaps,
padded with zeros to little-endian 32-bit words. Words are numbered head after head, and a shard's
numbers follow those of the shards before it. Modulo 2**32, with MurmurHash3's finalizer as `mix`:

    salt     = mix(mix(number + low half of the key) + high half of the key)
    checksum = sum of mix(word ^ salt) * (salt | 1)

So a checksum depends on the key, the shard, and each head's index and bytes. The order in memory of
the dims after dim 1 matters, since it orders those bytes. Where dims 0 and 1 lie in memory does
not, nor do the dtype, the address or the device.

A change within one word always shows. Wider damage is missed by chance, anew with each key. This
detects accidents: it is no defence against a peer that forges checksums.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from infersan.instrument.kernels.checksum_reference import Reference

Pending = Callable[[], NDArray[np.uint32]]


class _Backend(Protocol):
    def start(
        self, buffers: NDArray[np.int64], blocks: NDArray[np.int64], key: NDArray[np.int32]
    ) -> Pending: ...

    def on_device(self, blocks: torch.Tensor, key: NDArray[np.int32]) -> torch.Tensor: ...


class BlockChecksums:
    """Buffers are views [blocks, ...] of any dtype and strides, on one device.

    With dim 1 split evenly among shards, the shards' checksums add up to the whole's. Making one
    compiles the kernel and waits for the device, so that `start` does neither.
    """

    def __init__(self, buffers: Sequence[torch.Tensor], shard: int = 0) -> None:
        if len(devices := {str(buffer.device) for buffer in buffers}) > 1:
            raise ValueError(f"buffers must be on one device, not on {', '.join(sorted(devices))}")
        if shard < 0:
            raise ValueError(f"shard must be 0 or more, not {shard}")
        self._lengths = np.array([len(buffer) for buffer in buffers], np.int64)
        self._backend = _backend([_bytes_by_head(buffer) for buffer in buffers], shard)
        # The kernel reads at the memory's speed, and the caller does not wait for it.
        self.is_fast = not isinstance(self._backend, Reference)

    def start(self, buffers: Sequence[int], blocks: Sequence[int], key: int) -> Pending:
        """Checksums the blocks as they are at this point of the current stream.

        The result gives uint32 [len(buffers), len(blocks)], at any later time and on any thread.
        On CUDA, this call waits for nothing and the result only for this call's work.
        """
        halves, chosen = _halves(key), _indices("buffer", buffers, len(self._lengths))
        if not len(chosen) or not len(blocks):
            empty = np.zeros((len(chosen), len(blocks)), np.uint32)
            return lambda: empty
        ids = _indices("block", blocks, self._lengths[chosen].min())
        return self._backend.start(chosen, ids, halves)

    def on_device(self, blocks: torch.Tensor, key: int) -> torch.Tensor:
        """The same for every buffer, where the ids and the result, int32 [buffers, blocks], stay
        on the device. Nobody can look at such an id, so one out of range is the nearest block's."""
        return self._backend.on_device(blocks.clamp(0, int(self._lengths.min()) - 1), _halves(key))


def _halves(key: int) -> NDArray[np.int32]:
    if not 0 <= key < 1 << 64:
        raise ValueError("the key must be an unsigned 64-bit integer")
    return np.array([key & 0xFFFFFFFF, key >> 32], np.uint32).view(np.int32)


def _backend(views: list[torch.Tensor], shard: int) -> _Backend:
    if views and views[0].is_cuda:
        from infersan.instrument.kernels.checksum_kernel import Kernel

        return Kernel(views, shard)
    return Reference(views, shard)


def _bytes_by_head(buffer: torch.Tensor) -> torch.Tensor:
    """A uint8 view [blocks, heads, ...] whose later dims run in memory order."""
    buffer = buffer.detach()
    if buffer.dim() == 1:
        buffer = buffer.unsqueeze(1)
    inner = sorted(range(2, buffer.dim()), key=buffer.stride, reverse=True)
    return buffer.permute(0, 1, *inner).unsqueeze(-1).view(torch.uint8)


def _indices(kind: str, values: Sequence[int], count: int) -> NDArray[np.int64]:
    indices = np.array(values, np.int64)
    if len(outside := indices[(indices < 0) | (indices >= count)]):
        raise IndexError(f"{kind} {outside[0]} is out of range: there are {count}")
    return indices
