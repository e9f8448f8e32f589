"""Hooks on the token allocator and the radix cache: what became of slots between two steps."""

from collections import deque
from typing import Any
from weakref import WeakSet

from infersan.instrument.hooks import Guard
from infersan.instrument.sglang import table

# A decode server whose transfers all fail allocates and frees without ever launching a step.
_MOST = 16384


class SlotWatch:
    """Slot ids live on the device. Copies of them wait there until the next step's launch."""

    def __init__(self, scheduler: Any, guard: Guard) -> None:
        self.granted: deque[Any] = deque(maxlen=_MOST)  # slots
        self.freed: deque[Any] = deque(maxlen=_MOST)  # pages
        self.repointed: WeakSet[Any] = WeakSet()  # requests whose rows the cache may have rewritten
        self._allocator = allocator = scheduler.token_to_kv_pool_allocator
        grant = guard.after(self._grant)
        if hasattr(allocator, "_release_page_ids"):
            grants = dict.fromkeys(("alloc", "alloc_extend", "alloc_decode"), grant)
            free = guard.after(self._free_pages)
            self.patches = table.PAGES.patch(allocator, **grants, _release_page_ids=free)
        else:
            self.patches = table.TOKENS.patch(allocator, alloc=grant, free=guard.after(self._free))
        # Inserting tokens that the tree already has frees the request's copy for the tree's.
        self.patches += table.PREFIX_CACHE.patch(
            scheduler.tree_cache, guard.after(self._checkpoint)
        )

    def take(self) -> tuple[list[Any], list[Any], list[Any]]:
        taken = [*self.granted], [*self.freed], [*self.repointed]
        for each in self.granted, self.freed, self.repointed:
            each.clear()
        return taken

    def _grant(self, slots: Any, *_: Any, **__: Any) -> None:
        if slots is not None:
            self.granted.append(slots.clone())

    def _free(self, _: Any, free_index: Any) -> None:
        if self._allocator.free_group is None:  # a group is freed by one more call at its end
            self.freed.append(free_index.flatten().clone())

    def _free_pages(self, _: Any, *pages: Any) -> None:
        self.freed += [each.clone() for each in pages]

    def _checkpoint(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        self.repointed.add(req)
