"""Finds a replay room in the KV cache, without taking any from the engine.

The blocks stay in the pool's free queue, so its counts, its resets and its preemptions are as
without us. They are only kept at the back of it, and are given up when the pool needs them.
"""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from infersan.events import BlockId, CacheLayout, Tables

# In a cache that has filled up, no free block is without content. This share stays that way.
RESERVE, _LEAST_RESERVE_TOKENS = 0.01, 128
# A block that was freed a moment ago may still be read: by a request whose blocks the engine freed
# too early, which the checker has yet to hear of, or by a connector that is saving it.
_QUARANTINE_STEPS, _QUARANTINE_SECONDS = 3, 2.0


class SpareBlocks:
    def __init__(self, pool: Any, layout: CacheLayout, drafts: int) -> None:
        self._pool, self._queue, self._layout = pool, pool.free_block_queue, layout
        self._drafts, self.block_size = drafts, pool.hash_block_size
        self._held: dict[BlockId, Any] = {}  # a replay uses the first ones
        self._usable_from = 0, 0.0  # a step and a time
        reserve, size = int(RESERVE * layout.num_blocks), min(g.block_size for g in layout.groups)
        self._reserve = reserve if reserve * size >= _LEAST_RESERVE_TOKENS else 0
        self._usual_reserve = self._reserve
        self._hold(self._find(self._reserve))

    def before_grant(self, count: int) -> None:
        queue, held = self._queue, self._held
        if not held:
            return
        if count > queue.num_free_blocks - len(held):
            self._keep(max(0, queue.num_free_blocks - count))
        block = queue.fake_free_list_head.next_free_block
        for _ in range(min(count, queue.num_free_blocks)):
            if block.block_id in held:
                queue.append_n(self._unlink(self._still_free()))
            elif block.block_hash is not None and len(held) > self._reserve:
                self._keep(self._reserve)
            else:
                block = block.next_free_block
                continue
            self.before_grant(count)  # on the queue as it now is
            return

    def _keep(self, count: int) -> None:
        """Puts all but so many first in line."""
        surplus = self._still_free()[count:]
        for block in surplus:
            del self._held[block.block_id]
        self._queue.prepend_n(self._unlink(surplus))

    def cached(self, hashes: Sequence[Any], tokens: int) -> Tables | None:
        """The blocks of the prefix cache that hold at most so many of a request's first tokens, if
        any do. They are only looked up: nothing keeps them there, or moves them in the queue."""
        groups, size, found = self._layout.groups, self.block_size, []
        if any((group.kind, group.block_size) != ("full", size) for group in groups):
            return None
        numbers = [*range(len(groups))]
        for key in hashes[: tokens // size]:
            if not (blocks := self._pool.get_cached_block(key, numbers)):
                break
            found.append([block.block_id for block in blocks])
        return tuple(map(list, zip(*found, strict=True))) or None

    def insist(self, tokens: int) -> None:
        """Until `relent`, a request of this length gets its room from the prefix cache if need be:
        from the blocks that would be evicted next, and from at most half of the free ones."""
        needed = sum(self._widths(tokens))
        if 2 * needed > self._queue.num_free_blocks:
            return
        self._reserve = max(self._reserve, needed)
        missing, cached = self._reserve - len(self._still_free()), set()
        watched = getattr(self._pool, "_reuse_watchers", ())
        block = self._queue.fake_free_list_head.next_free_block
        while missing > 0 and block.next_free_block is not None:
            if block.block_hash is not None:
                cached.add(block.block_id)
            missing -= block.block_id not in self._held and block.block_id not in watched
            block = block.next_free_block
        self._pool.evict_blocks(cached)

    def relent(self) -> None:
        self._reserve = self._usual_reserve

    def take(self, tokens: int, step: int) -> bool:
        """Whether there is room for a request of this length, if only after a quarantine."""
        needed, before = sum(self._widths(tokens)), len(self._still_free())
        if before < needed:
            found = self._find(max(needed, self._reserve) - before)
            # Too few are still worth taking, as far as the reserve goes.
            is_enough = before + len(found) >= needed
            if found := found if is_enough else found[: max(0, self._reserve - before)]:
                self._hold(found)
                seconds = _QUARANTINE_SECONDS * self._layout.has_loads
                self._usable_from = step + _QUARANTINE_STEPS, monotonic() + seconds
        return len(self._held) >= needed

    def tables(self, tokens: int, step: int | None) -> Tables | None:
        """None during the quarantine. `step` is None if no request is running."""
        if (step is not None and step < self._usable_from[0]) or self.wait():
            return None
        blocks = iter(self._held)
        return tuple([next(blocks) for _ in range(width)] for width in self._widths(tokens))

    def wait(self) -> float:
        """The seconds that are left of the quarantine."""
        return max(0.0, self._usable_from[1] - monotonic())

    def holds(self, tables: Tables) -> bool:
        """Whether none of these has been given up since `tables` returned them."""
        self._still_free()
        return all(block in self._held for table in tables for block in table)

    def _widths(self, tokens: int) -> list[int]:
        return [
            -(-tokens // group.block_size) + self._drafts * (group.kind == "recurrent")
            for group in self._layout.groups
        ]

    def _find(self, count: int) -> list[Any]:
        """Free blocks without content are at the front of the queue."""
        found: list[Any] = []
        watched = getattr(self._pool, "_reuse_watchers", ())  # 0.35
        block = self._queue.fake_free_list_head.next_free_block
        while len(found) < count and block.next_free_block is not None:
            if block.block_hash is not None:
                break
            if block.block_id not in self._held and block.block_id not in watched:
                found.append(block)
            block = block.next_free_block
        return found

    def _hold(self, found: list[Any]) -> None:
        self._queue.append_n(self._unlink(found))
        self._held.update((block.block_id, block) for block in found)

    def _still_free(self) -> list[Any]:
        """A pin takes a block out of the queue without a grant."""
        for number, block in [*self._held.items()]:
            if block.ref_cnt or block.block_hash is not None or block.prev_free_block is None:
                del self._held[number]
        return [*self._held.values()]

    def _unlink(self, blocks: list[Any]) -> list[Any]:
        for block in blocks:
            self._queue.remove(block)
        return blocks
