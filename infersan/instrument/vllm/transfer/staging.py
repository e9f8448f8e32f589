"""Holds a block that a connector joins from a producer's smaller ones to the bytes that arrived.

Each of the producer's blocks lands in its own stretch of memory, and must end up as the tokens that
it stands for. Whatever the two layouts, those then hold each byte value as often as that stretch
did. This waits for the device.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from infersan.events import BlockId
from infersan.events.transfers import LoadOrder
from infersan.instrument.vllm.transfer.descriptors import Descriptors
from infersan.invariants.transfer.digests import seal_index


class Arrived:
    """Of one attention layer a group, and of a load's first and last blocks."""

    def __init__(self, cache: Any, load: LoadOrder, pieces: list[Descriptors], ratio: int) -> None:
        self._parts: list[tuple[str, BlockId, Any, Any]] = []
        for layers, blocks in zip(cache.groups, load.blocks, strict=True):
            if not (layers and blocks):
                continue
            layer = layers[seal_index(len(layers))]
            if not layer.states and len(layer.cache) == cache.num_blocks:
                for block in {blocks[0], blocks[-1]}:
                    parts = _parts(layer.cache[block], pieces, ratio)
                    self._parts += [(layer.name, block, *part) for part in parts]

    def lost(self) -> dict[str, list[BlockId]]:
        lost: dict[str, set[BlockId]] = {}
        for name, block, tokens, arrived in self._parts:
            if not np.array_equal(_count(tokens), arrived):
                lost.setdefault(name, set()).add(block)
        return {name: sorted(blocks) for name, blocks in lost.items()}


def _parts(block: Any, pieces: list[Descriptors], ratio: int) -> Iterator[tuple[Any, Any]]:
    """For each stretch that was wholly written: the view that it is for, and its counts."""
    stored = block if block.is_contiguous() else block.transpose(0, 1)
    if not stored.is_contiguous() or block.shape[1] % ratio:
        return
    for stretch, tokens in zip(stored.view(ratio, -1), block.chunk(ratio, 1), strict=True):
        start, end = stretch.data_ptr(), stretch.data_ptr() + stretch.nbytes
        spans = (np.clip([p.addresses, p.addresses + p.lengths], start, end) for p in pieces)
        if sum((ends - starts).sum() for starts, ends in spans) == stretch.nbytes:
            yield tokens, _count(stretch)


def _count(tensor: Any) -> Any:
    with gpu_sync_allowed():
        return np.bincount(tensor.cpu().flatten().view(torch.uint8).numpy(), minlength=256)
