"""Hooks on the block pool. A grant that is withdrawn, or a free, never reaches the schedule."""

from collections.abc import Iterable
from typing import Any

from infersan.events import PoolJournal
from infersan.instrument.hooks import Guard, original


class PoolWatch:
    def __init__(self, pool: Any, connector: Any, guard: Guard) -> None:
        self.journal: PoolJournal | None = None  # the scheduler hook takes it at each step
        self._blocks = pool.blocks
        get_new_blocks, free_blocks = (original(pool, n) for n in ("get_new_blocks", "free_blocks"))

        def grant(*args: Any, **kwargs: Any) -> Any:
            blocks = get_new_blocks(*args, **kwargs)
            guard(self._granted, blocks)
            return blocks

        def free(ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            blocks = list(ordered_blocks)  # it may be an iterator
            result = free_blocks(blocks, *args, **kwargs)
            guard(self._freed, blocks)
            return result

        pool.get_new_blocks, pool.free_blocks = grant, free
        if connector is not None:
            after_alloc = original(connector, "update_state_after_alloc")

            def load(*args: Any, **kwargs: Any) -> Any:
                guard(lambda: self._loading(*args, **kwargs))
                return after_alloc(*args, **kwargs)

            connector.update_state_after_alloc = load

    def open_journal(self) -> PoolJournal:
        if self.journal is None:
            self.journal = PoolJournal()
        return self.journal

    def _granted(self, blocks: list[Any]) -> None:
        self.open_journal().granted.extend([block.block_id for block in blocks])

    def _freed(self, blocks: list[Any]) -> None:
        self.open_journal().freed.extend(self._ours([b for b in blocks if b.ref_cnt <= 0]))

    def _loading(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            for group in blocks.blocks:
                self.open_journal().loaded.extend(self._ours(group))

    def _ours(self, blocks: Iterable[Any]) -> list[int]:
        """A model with a host tier has other pools, whose ids overlap this one's."""
        ours, size = self._blocks, len(self._blocks)
        return [i for block in blocks if (i := block.block_id) < size and ours[i] is block]
