"""Hooks on the token allocator and the radix cache: what became of slots between two steps."""

from collections import deque
from typing import Any
from weakref import WeakSet

import torch

from infersan.events.slots import SlotStep
from infersan.instrument.hooks import Guard
from infersan.instrument.sglang import table
from infersan.instrument.sglang.scheduler import pools
from infersan.patches import Patch

# A decode server whose transfers all fail allocates and frees without ever launching a step.
_MOST = 16384


class PoolWatch:
    """Slot ids live on the device. Copies of them wait there until the next step's launch."""

    def __init__(self, allocator: Any, guard: Guard) -> None:
        self.granted: deque[Any] = deque(maxlen=_MOST)  # slots
        self.freed: deque[Any] = deque(maxlen=_MOST)  # pages
        self.window: PoolWatch | None = None
        self._allocator = allocator
        grant = guard.after(self._grant)
        if hasattr(allocator, "_release_page_ids"):
            grants = dict.fromkeys(("alloc", "alloc_extend", "alloc_decode"), grant)
            free = guard.after(self._free_pages)
            self.patches = table.PAGES.patch(allocator, **grants, _release_page_ids=free)
        else:
            self.patches = table.TOKENS.patch(allocator, alloc=grant, free=guard.after(self._free))

    def take(self) -> tuple[list[Any], list[Any]]:
        taken = [*self.granted], [*self.freed]
        self.granted.clear()
        self.freed.clear()
        return taken

    def _grant(self, slots: Any, *_: Any, swa: Any = None, **__: Any) -> None:
        if slots is not None:
            self.granted.append(_copy(slots))
            if swa and self.window:  # one kernel has taken from both pools
                self.window.granted.append(swa[1][slots])

    def _free(self, _: Any, free_index: Any) -> None:
        if self._allocator.free_group is None:  # a group is freed by one more call at its end
            self.freed.append(_copy(free_index.flatten()))

    def _free_pages(self, _: Any, *pages: Any) -> None:
        self.freed += map(_copy, pages)


def _copy(slots: Any) -> Any:
    """In the slot table's dtype, since tensors of one dtype are joined in a single launch."""
    return slots.to(torch.int32, non_blocking=True, copy=True)


class SlotWatch:
    def __init__(self, scheduler: Any, guard: Guard, *, has_window: bool) -> None:
        self._repointed: WeakSet[Any] = WeakSet()
        self._allocator = allocator = scheduler.token_to_kv_pool_allocator
        self.pool = PoolWatch(pools.full(allocator), guard)
        self.patches: list[Patch] = [*self.pool.patches]
        if has_window:
            self.pool.window = PoolWatch(allocator.swa_attn_allocator, guard)
            self.patches += self.pool.window.patches
        # Inserting tokens that the tree already has frees the request's copy for the tree's.
        self.patches += table.PREFIX_CACHE.patch(
            scheduler.tree_cache, guard.after(self._checkpoint)
        )

    def take_repointed(self) -> list[Any]:
        """The requests whose rows the cache may have rewritten."""
        taken = [*self._repointed]
        self._repointed.clear()
        return taken

    def parts(self, slots: list[Any], event: SlotStep) -> list[Any]:
        """These slots of the table, and all else that belongs in `event.slots`."""
        granted, freed = self.pool.take()
        event.grants, event.releases = len(granted), len(freed)
        parts = [*slots, *granted, *freed]
        if window := self.pool.window:
            granted, freed = window.take()
            event.window_grants = len(granted)
            mapping, joined = self._allocator.full_to_swa_index_mapping, torch.cat(slots)
            # A slot that is out of range is to be reported, and must not end the device's context.
            parts += [mapping[joined.clamp(0, len(mapping) - 2)], *granted, *freed]
        return parts

    def _checkpoint(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        self._repointed.add(req)
