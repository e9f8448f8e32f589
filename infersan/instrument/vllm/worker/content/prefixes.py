"""Remembers the sums of prompts' blocks by their prefix, to notice a load that brings other bytes.

That proves nothing, since the store may hold what another engine or another batch computed. So it
is only told to the engine core, which has the request audited.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersan.events import BlockId, CacheGroup, CacheNews, RequestId
from infersan.events.content import ChangedLoad
from infersan.instrument.vllm.worker.content.tables import Row

_SLOTS = 1 << 19  # 8 MiB. A prefix takes the slot of any other
_MOST_UNSENT = 16
_PLACE = np.dtype([("key", "<u8"), ("index", "<u4"), ("row", "<u4")])
# A store may keep the first copy that it is given, or the last.
_MEMORY = np.dtype([("key", "<u8"), ("first", "<u4"), ("last", "<u4")])
Places = NDArray[Any]


class Prefixes:
    def __init__(self, groups: Mapping[int, CacheGroup], blocks: int, hashed: int) -> None:
        """A request has a hash for every `hashed` tokens."""
        self._groups = {
            g: group.block_size
            for g, group in groups.items()
            if group.kind != "recurrent" and group.block_size % hashed == 0
        }
        self._hashed, self._rows = hashed, 0
        self._places = np.zeros(blocks, _PLACE)  # a key of 0 for a block that is of no prompt
        self._memory = np.zeros(_SLOTS, _MEMORY)
        self._prefilling: dict[Row, tuple[int, NDArray[np.uint64], dict[int, int]]] = {}
        self._unsent: deque[ChangedLoad] = deque(maxlen=_MOST_UNSENT)

    def follow(self, news: CacheNews, rows: Mapping[RequestId, Row]) -> None:
        """Call once `rows` have followed the step."""
        granted = np.array(news.granted, np.int64)
        self._places["key"][granted[granted < len(self._places)]] = 0  # or it is of a host tier
        for request, keys in news.prefixes.items():
            if row := rows.get(request):
                self._rows = (self._rows + 1) % (1 << 32)
                columns = dict.fromkeys(self._groups, 0)
                self._prefilling[row] = self._rows, np.frombuffer(keys, "<u8"), columns
        for row, its in [*self._prefilling.items()]:
            if rows.get(row.request) is not row or self._place(row, *its):
                del self._prefilling[row]

    def _place(
        self, row: Row, number: int, keys: NDArray[np.uint64], columns: dict[int, int]
    ) -> bool:
        """Returns whether the whole prompt has its blocks."""
        is_whole = True
        for g, size in self._groups.items():
            table, stride = row.tables[g], size // self._hashed
            first, columns[g] = columns[g], min(len(table), len(keys) // stride)
            is_whole &= columns[g] == len(keys) // stride
            blocks = np.array(table[first : columns[g]], np.int64)
            indices = np.arange(first + 1, columns[g] + 1) * stride - 1
            self._places["key"][blocks] = keys[indices]
            self._places["index"][blocks], self._places["row"][blocks] = indices, number
            if row.cached % size and first <= row.cached // size < columns[g]:
                self._places["key"][table[row.cached // size]] = 0  # part loaded, part computed
        return is_whole

    def of(self, blocks: list[BlockId], unfinished: set[BlockId]) -> Places:
        """As of now: the blocks may be handed out again before their sums are read."""
        places = self._places[blocks]
        if not unfinished.isdisjoint(blocks):
            places["key"][[block in unfinished for block in blocks]] = 0
        return places

    def compare(
        self, g: int, places: Places, sums: NDArray[np.uint32], written: list[bool]
    ) -> None:
        """`sums` is [block, layer]. A block that a step has not `written` was loaded."""
        is_prompt = places["key"] != 0
        places, is_own = places[is_prompt], np.array(written, np.bool_)[is_prompt]
        weights = np.arange(1, 2 * sums.shape[1], 2, dtype=np.uint32)
        digests = (sums[is_prompt] * weights).sum(1, dtype=np.uint32)
        keys = places["key"] ^ np.uint64(g)
        known = self._memory[slots := keys % np.uint64(_SLOTS)]
        is_new = known["key"] != keys
        is_other = (known["first"] != digests) & (known["last"] != digests)
        known["key"] = keys
        known["first"][is_new] = digests[is_new]
        known["last"][is_new | is_own] = digests[is_new | is_own]
        self._memory[slots] = known
        changed = places[is_other & ~is_new & ~is_own]
        changed = changed[changed["index"].argsort()]
        firsts = changed[np.unique(changed["row"], return_index=True)[1]]
        self._unsent += (ChangedLoad(index, key) for key, index, _ in firsts.tolist())

    def take(self) -> list[ChangedLoad]:
        return [self._unsent.popleft() for _ in range(len(self._unsent))]
