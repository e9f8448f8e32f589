"""Removes from the radix cache the nodes that hold suspect pages, and all that lies below them.

Each rank knows only its own suspects, and the trees must stay alike, so every choice is the union
of the ranks' choices. This reads the device, which only a fault may cost.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from infersan.events import BlockId
from infersan.instrument.sglang.scheduler import namespaces, pools
from infersan.instrument.sglang.scheduler.ranks import Ranks

_EVERYTHING = 2**60
_FAILED = "failed"


class _Holder(NamedTuple):
    """A running request, whose lock keeps a suspect node in the tree."""

    request: Any
    retractions: int
    key: str | None
    prefix: Any  # its tokens, up to the first suspect one
    namespace: str  # for other requests that begin so

    def has_left(self) -> bool:
        return self.request.retraction_count != self.retractions or not self.request.kv.holds_kv


class Eviction:
    def __init__(self, scheduler: Any, ranks: Ranks) -> None:
        self.order = ""  # that has yet to be carried out; its name is the same on all ranks
        self.holders: list[_Holder] = []
        self.mends = False
        self._scheduler, self._ranks = scheduler, ranks
        self._pages: set[int] = set()
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._size: int = self._allocator.page_size

    @property
    def is_due(self) -> bool:
        return bool(self.order) or any(holder.has_left() for holder in self.holders)

    def note(self, blocks: Collection[BlockId]) -> int:
        """Returns how many of them are in the tree."""
        pages = pools.full_pages(self._allocator, blocks)
        self._pages |= pages
        return len(pages & self._cached())

    def carry_out(self) -> bool:
        """On every rank, between two steps. False if a suspect is still within reach."""
        name, self.order = self.order or self.holders[0].namespace, ""
        found = self._union(self._holding)
        if found is None or not self._remove_leaves():
            self.holders, self._pages = [], set()
            return False
        self.holders = []
        for request in self._running():
            if firsts := [first for rid, first in found if rid == request.rid]:
                self._bar(request, min(firsts), name)
        for request in self._scheduler.waiting_queue if self.holders else ():
            self.divert(request)
        left = self._union(self._finish)
        return left is not None and bool(self.holders or not left)

    def divert(self, request: Any) -> None:
        """Keeps a waiting request from a node that is still locked."""
        for holder in self.holders:
            if request.extra_key == holder.key and holder.prefix == _tokens(
                request, len(holder.prefix)
            ):
                namespaces.move(request, holder.namespace)

    def _bar(self, request: Any, first: int, name: str) -> None:
        request.skip_radix_cache_insert = True
        if first < request.kv.cache_protected_len:
            prefix = _tokens(request, first + 1)
            holder = _Holder(request, request.retraction_count, request.extra_key, prefix, name)
            self.holders.append(holder)

    def _union(self, look: Callable[[], list[Any]]) -> set[Any] | None:
        """None if a rank could not look. It must not leave the others waiting."""
        try:
            own = look()
        except Exception:
            own = [_FAILED]
        union = {each for theirs in self._ranks.share(own) for each in theirs}
        return None if _FAILED in union else union

    def _remove_leaves(self) -> bool:
        """A round takes the leaves that descend from a suspect, which may bare their parents."""
        cache, sound = self._scheduler.tree_cache, set[Any]()
        while True:
            leaves = [leaf for leaf in self._leaves() if leaf not in sound]
            chosen = self._union(lambda: self._tainted(leaves))  # noqa: B023
            if not chosen:
                return chosen is not None
            for index, leaf in enumerate(leaves):
                if index in chosen:
                    cache._evict_device_leaf(leaf, dict.fromkeys(cache.tree_components, 0))
                else:
                    sound.add(leaf)

    def _leaves(self) -> list[Any]:
        """Those without a lock, in the order of eviction, which is the same on all ranks."""
        from sglang.srt.mem_cache.kv.plan import TREE_TOKEN

        cache, leaves = self._scheduler.tree_cache, []
        kind, evicted = cache.slot_id(TREE_TOKEN), dict.fromkeys(cache.tree_components, 0)
        cache.tree_core.evict_device_start(kind, _EVERYTHING)
        try:
            while (leaf := cache._evict_device_next_node(kind, evicted)[0]) is not None:
                leaves.append(leaf)
        finally:
            cache.tree_core.evict_device_end(kind)
        return leaves

    def _tainted(self, leaves: list[Any]) -> list[int]:
        if not (leaves and self._pages):
            return []
        is_suspect, path = self._marks(), self._scheduler.tree_cache.path_device_indices
        verdicts = torch.stack([is_suspect[path(leaf) // self._size].any() for leaf in leaves])
        return [index for index, is_tainted in enumerate(verdicts.tolist()) if is_tainted]

    def _holding(self) -> list[tuple[str, int]]:
        """Each running request that has a suspect page, and the first position there."""
        is_suspect, found = self._marks(), []
        for request in self._running():
            if entries := is_suspect[self._row(request)].nonzero()[:1].tolist():
                found.append((request.rid, entries[0][0] * self._size))
        return found

    def _finish(self) -> list[bool]:
        """Not empty if a suspect is still in the tree."""
        cached = self._cached()
        self._pages &= cached
        if self.mends:
            self.mends = False
            rows = (page for request in self._running() for page in self._row(request).tolist())
            pools.mend(self._allocator, cached.union(rows))
        return [True] if self._pages else []

    def _marks(self) -> Any:
        allocator = self._allocator
        marks = torch.zeros(pools.pages_in(allocator), dtype=torch.bool, device="cpu")
        marks[[page for page in self._pages if 0 < page < len(marks)]] = True
        return marks.to(allocator.device)

    def _cached(self) -> set[int]:
        slots = self._scheduler.tree_cache.all_values_flatten()
        return {*(slots[:: self._size] // self._size).tolist()}

    def _row(self, request: Any) -> Any:
        table, kv = self._scheduler.req_to_token_pool.req_to_token, request.kv
        return table[kv.req_pool_idx, : kv.kv_allocated_len : self._size].long() // self._size

    def _running(self) -> list[Any]:
        lists = self._scheduler.request_lists().values()
        requests = (getattr(entry, "req", entry) for entries in lists for entry in entries)
        return [request for request in requests if request.kv.holds_kv]


def _tokens(request: Any, length: int) -> list[int]:
    return [*request.origin_input_ids[:length], *request.output_ids[:length]][:length]
