"""Knows which prefixes a KV connector may have stored from spoiled blocks.

Eviction does not reach a connector's copies, so they are known by their hashes and never loaded.
A hash covers all earlier blocks, so the first bad block of a request stands for the rest.
"""

from collections.abc import Iterable
from typing import Any

from infersan.events import BlockId

_MOST_REPORTED = 1 << 18


class SpoiledCopies:
    def __init__(self, pool: Any) -> None:
        self._blocks = pool.blocks
        self._refused: set[bytes] = set()
        self._reported: set[bytes] = set()  # the pool may reuse their blocks before any eviction
        self._filling: set[BlockId] = set()  # reported, and without a hash until they are full

    def has_prefix_of(self, request: Any) -> bool:
        return bool(self._refused) and not self._refused.isdisjoint(request.block_hashes)

    def reported(self, blocks: Iterable[BlockId]) -> None:
        """Call at each step, with the blocks that a violation has since left in the cache."""
        self._filling.update(block for block in blocks if 0 <= block < len(self._blocks))
        self.look()

    def look(self) -> None:
        """Call also after each free, since a block's next user gives it a hash that is sound."""
        if self._filling:
            if len(self._reported) < _MOST_REPORTED:
                self._reported |= self._hashes(self._filling)
            held = (self._blocks[block] for block in self._filling)
            self._filling = {b.block_id for b in held if b.ref_cnt and b.block_hash is None}

    def evicting(self, blocks: Iterable[BlockId]) -> None:
        self._refused |= self._hashes(blocks) | self._reported
        self._reported.clear()

    def refuse(self, hashes: Iterable[bytes]) -> None:
        self._refused.update(hashes)

    def _hashes(self, blocks: Iterable[BlockId]) -> set[bytes]:
        from vllm.v1.core.kv_cache_utils import get_block_hash

        keys = (self._blocks[block].block_hash for block in blocks)
        return {get_block_hash(key) for key in keys if key is not None}
