"""Hooks on the block pool. A grant that is withdrawn, or a free, never reaches the schedule."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from infersan.events import CacheNews, PoolJournal
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import table
from infersan.patches import Call, around, unbound


class PoolWatch:
    def __init__(self, cache: Any, guard: Guard) -> None:
        pool = cache.block_pool
        # A model with a host tier has other pools, whose blocks pass through this one's `free`.
        managers = cache.coordinator.single_type_managers
        self._shares_ids = any(manager.block_pool is not pool for manager in managers)
        self.journal: PoolJournal | None = None  # the scheduler hook takes it at each step
        self.news: CacheNews | None = None  # and this, for the workers
        self.on_free: Callable[[list[int]], None] | None = None
        self.before_grant: Callable[[int], None] | None = None  # it is told of how many
        self._blocks = pool.blocks
        self._guard = guard
        table.POOL.patch(pool, get_new_blocks=self._on_grant, free_blocks=around(self._on_free))

    def _on_grant(self, call: Call) -> Call:
        """A decode calls this every few steps, so it does in line what `Guard.after` does."""
        guard, (cls, alive) = self._guard, unbound(call, "get_new_blocks")

        def grant(num_blocks: int, *args: Any, **kwargs: Any) -> Any:
            if self.before_grant:
                self.before_grant(num_blocks)
            blocks = cls.get_new_blocks(alive(), num_blocks, *args, **kwargs)
            if guard.on:
                try:
                    granted = (self.journal or self.open_journal()).granted
                    for block in blocks:
                        granted.append(block.block_id)
                except Exception as error:
                    guard.trip(error)
            return blocks

        return grant

    def _on_free(self, call: Call, /, ordered_blocks: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = list(ordered_blocks)  # it may be an iterator
        result = call(blocks, *args, **kwargs)
        self._guard(self._freed, blocks)
        return result

    def open_journal(self) -> PoolJournal:
        if self.journal is None:
            self.journal = PoolJournal()
        return self.journal

    def announce(self) -> CacheNews:
        self.news = self.news or CacheNews(is_urgent=True)
        return self.news

    def void(self) -> None:
        self.announce().is_void = True

    def take_news(self) -> CacheNews:
        news, self.news = self.news or CacheNews(), None
        news.granted = [*self.journal.granted] if self.journal else []
        return news

    def _freed(self, blocks: list[Any]) -> None:
        if self._shares_ids:
            blocks = self.ours(blocks)
        freed = [block.block_id for block in blocks if block.ref_cnt <= 0]
        self.open_journal().freed += freed
        if self.on_free:
            self.on_free(freed)

    def loading(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """`blocks` is the request's whole table. Its local hit was hashed in an earlier step."""
        if num_external_tokens:
            journal = self.open_journal()
            granted = set(journal.granted)
            journal.loaded += [
                block.block_id
                for group in blocks.blocks
                for block in self.ours(group)
                if block.block_hash is None or block.block_id in granted
            ]

    def cached(self, blocks: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Those that are in the prefix cache, each after its group."""
        for block in blocks:
            if (key := self._blocks[block].block_hash) is not None:
                from vllm.v1.core.kv_cache_utils import get_group_id

                yield get_group_id(key), block

    def ours(self, blocks: Iterable[Any]) -> list[Any]:
        ours, size = self._blocks, len(self._blocks)
        return [block for block in blocks if (i := block.block_id) < size and ours[i] is block]
