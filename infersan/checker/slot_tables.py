"""The slots that a step's event has of one pool, as the ledger's blocks."""

from itertools import accumulate
from typing import Any

from infersan.events import BlockId, CacheGroup, CacheLayout, RequestId
from infersan.events.slots import SlotStep


class PoolSlots:
    """To the ledger a page is a block, and with a page size of 1 so is a token's slot."""

    def __init__(
        self,
        step: SlotStep,
        group: CacheGroup,
        table: list[Any],
        granted: list[Any],
        freed: list[Any],
    ) -> None:
        self.group = group
        self._size = size = group.block_size
        self.lasts: list[int] = table[0].tolist()
        self.stretches: dict[RequestId, tuple[int, Any]] = {
            request: (begin, slots)
            for (request, begin), slots in zip(step.stretches, table[1:], strict=True)
        }
        self.granted: list[BlockId] = []
        for slots in granted:  # the others go on in a page that was granted before
            self.granted += self._blocks(slots if size == 1 else slots[slots % size == 0], size)
        self.freed = [block for pages in freed for block in self._blocks(pages, 1)]

    def block(self, index: int) -> BlockId:
        """Of one of `lasts`. Page 0 is the null block in either pool."""
        page = self.lasts[index] // self._size
        return page and page + self.group.first

    def blocks(self, request: RequestId, position: int) -> list[BlockId]:
        """Those of its stretch that begin at `position` or later."""
        begin, slots = self.stretches[request]
        first = max(position - begin, -begin % self._size)
        return self._blocks(slots[first :: self._size], self._size)

    def _blocks(self, slots: Any, size: int) -> list[BlockId]:
        pages = slots // size
        if self.group.first:
            pages = pages + (pages > 0) * self.group.first
        blocks: list[BlockId] = pages.tolist()
        return blocks


def pools_of(step: SlotStep, layout: CacheLayout) -> list[PoolSlots]:
    if not step.slots:
        return []
    a, b, c = accumulate((1 + len(step.stretches), step.grants, step.releases))
    table, (full, *windows) = step.slots[:a], layout.groups
    pools = [PoolSlots(step, full, table, step.slots[a:b], step.slots[b:c])]
    for window in windows:
        joined, *rest = step.slots[c:]
        ends = accumulate(map(len, table))
        mapped = [joined[end - len(part) : end] for part, end in zip(table, ends, strict=True)]
        grants = step.window_grants
        pools.append(PoolSlots(step, window, mapped, rest[:grants], rest[grants:]))
    return pools
