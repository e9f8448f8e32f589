"""Hooks on the token allocator and the radix cache: what became of slots between two steps."""

from collections import deque
from typing import Any
from weakref import WeakSet

from infersan.instrument.hooks import Guard, original

# A decode server whose transfers all fail allocates and frees without ever launching a step.
_MOST = 16384


class SlotWatch:
    """Slot ids live on the device. Copies of them wait there until the next step's launch."""

    def __init__(self, scheduler: Any, guard: Guard) -> None:
        self.granted: deque[Any] = deque(maxlen=_MOST)  # slots
        self.freed: deque[Any] = deque(maxlen=_MOST)  # pages
        self.repointed: WeakSet[Any] = WeakSet()  # requests whose rows the cache may have rewritten
        self.on = True
        self._guard = guard
        self._allocator = allocator = scheduler.token_to_kv_pool_allocator
        self._after(allocator, "alloc", self._grant)
        if hasattr(allocator, "_release_page_ids"):
            self._after(allocator, "alloc_extend", self._grant)
            self._after(allocator, "alloc_decode", self._grant)
            self._after(allocator, "_release_page_ids", self._free_pages)
        else:
            self._after(allocator, "free", self._free)
        # Inserting tokens that the tree already has frees the request's copy for the tree's.
        self._after(scheduler.tree_cache, "checkpoint", self._checkpoint)

    def take(self) -> tuple[list[Any], list[Any], list[Any]]:
        taken = [*self.granted], [*self.freed], [*self.repointed]
        for each in self.granted, self.freed, self.repointed:
            each.clear()
        return taken

    def _after(self, owner: Any, name: str, observer: Any) -> None:
        call = original(owner, name)

        def hook(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if self.on:
                self._guard(observer, result, *args, *kwargs.values())
            return result

        setattr(owner, name, hook)

    def _grant(self, slots: Any, *_: Any) -> None:
        if slots is not None:
            self.granted.append(slots.clone())

    def _free(self, _: Any, slots: Any) -> None:
        if self._allocator.free_group is None:  # a group is freed by one more call at its end
            self.freed.append(slots.flatten().clone())

    def _free_pages(self, _: Any, *pages: Any) -> None:
        self.freed += [each.clone() for each in pages]

    def _checkpoint(self, _: Any, request: Any, *__: Any) -> None:
        self.repointed.add(request)
