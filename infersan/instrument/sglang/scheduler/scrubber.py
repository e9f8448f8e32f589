"""Zeroes the free pages that may hold a NaN, for a kernel that reads whole pages and masks them by
weight would pass it to their next user. It waits for the device, which only a fault may cost."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from infersan.events import BlockId
from infersan.instrument.sglang.scheduler import pools
from infersan.instrument.sglang.values.slot_sums import buffers_of

# A victim takes a step or two to leave, and may write more pages meanwhile. So whatever comes free
# in so many turns of the scheduler is zeroed too.
_TURNS = 8


class Scrubber:
    def __init__(self, scheduler: Any) -> None:
        self.turns = 0  # that are left
        self.on_write: Callable[[Any], object] = lambda slots: None
        self._scheduler, self._allocator = scheduler, scheduler.token_to_kv_pool_allocator
        self._spared: Any = None  # by page: it was free at the last turn, and is no suspect

    @property
    def is_able(self) -> bool:
        return buffers_of(self._scheduler) is not None

    def add(self, blocks: Collection[BlockId]) -> None:
        if not self.turns:
            self._spared = self._free()
        pages = pools.full_pages(self._allocator, blocks)
        self._spared[[*pages]], self.turns = False, _TURNS

    def turn(self) -> None:
        """Between two steps."""
        free, scheduler, size = self._free(), self._scheduler, self._allocator.page_size
        pages, self._spared, self.turns = (free & ~self._spared).nonzero(), free, self.turns - 1
        if len(pages) and not scheduler.weight_updater.offload_tags:
            slots = (pages * size + torch.arange(size, device="cpu")).flatten()
            scheduler.device_module.synchronize()  # a step in flight may still write to them
            self.on_write(slots := slots.to(self._allocator.device))
            zero(scheduler, slots)

    def _free(self) -> Any:
        free = torch.zeros(pools.pages_in(self._allocator), dtype=torch.bool, device="cpu")
        free[pools.full(self._allocator).free_pages.cpu()] = True
        return free


def zero(scheduler: Any, slots: Any) -> None:
    """On the current stream, in the full-attention pool."""
    buffers = buffers_of(scheduler)
    for tensor in buffers.tensors if buffers else ():
        tensor.view(torch.uint8).index_fill_(0, slots, 0)  # FP8 has no such kernel
