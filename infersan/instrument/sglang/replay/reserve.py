"""Keeps a replay's room free in a full cache, by evicting what is next in line a little early.

The ranks' trees must stay alike, so what is evicted depends on the first rank's orders and on the
schedule, and on no guard or clock.
"""

from time import monotonic
from typing import Any

from sglang.srt.mem_cache.kv.alloc.demand import KVDemand

from infersan.instrument.sglang import table
from infersan.patches import Call, Patch, around, undo

_MEAN_SHARE, _MOST_SHARE = 0.01, 0.1  # of the pool: over time, and at any moment
# SGLang evicts a recurrent state only when it has none, so some are kept free for a step's grants.
_MOST_STATES = 8
_LAPSE = 4096  # evictions after a replay's last chunk. Only the first rank knows that it gave up.


class Reserve:
    def __init__(self, allocator: Any, cache: Any, rows: Any) -> None:
        table.EVICTION.require(allocator)
        self._allocator, self._cache = allocator, cache
        has_cached = rows.holds_state_slots and cache.supports_mamba()
        self._states = rows.mamba_allocator if has_cached and not cache.request_mamba_only else None
        self._tokens = self._left = 0
        self._since = self._rests_until = 0.0
        self._patches: list[Patch] = []

    @property
    def is_resting(self) -> bool:
        return monotonic() < self._rests_until

    def allows(self, tokens: int, *, is_urgent: bool) -> bool:
        """For the first rank to ask. The engine is left at least as much as a replay takes."""
        share = tokens / self._allocator.size
        if share > _MOST_SHARE or (share > _MEAN_SHARE and self.is_resting and not is_urgent):
            return False
        if self._states and not (self._states.slots_fit(1) or self._cache.mamba_evictable_size()):
            return False
        spare = self._allocator.available_size() + self._cache.evictable_size()
        return self._cache.supports_prefix_sharing() and bool(spare >= 2 * tokens)

    def keep(self, tokens: int) -> None:
        """Ahead of each of a replay's chunks, on the scheduler's stream."""
        tokens += -tokens % self._allocator.page_size
        if tokens != self._tokens:
            self.release()
            self._tokens, self._since = tokens, monotonic()
            self._patches = table.EVICTION.patch(self._allocator, around(self._on_eviction))
        self._left = _LAPSE
        self._allocator.evict_to_free_tokens(self._cache, 0)

    def release(self) -> None:
        if self._tokens:
            share, seconds = self._tokens / self._allocator.size, monotonic() - self._since
            owed = seconds * max(0, share / _MEAN_SHARE - 1)
            self._rests_until = max(self._rests_until, monotonic()) + owed
            undo(self._patches)
            self._tokens, self._patches = 0, []

    def _on_eviction(self, call: Call, /, tree_cache: Any, num_tokens: int) -> Any:
        self._left -= 1
        if self._left < 0:
            self.release()
        elif self._states:
            states = 1 + min(_MOST_STATES, int(_MOST_SHARE * self._states.size))
            if not self._states.slots_fit(states):
                self._cache.evict_for_alloc(KVDemand(state_slots=states))
        return call(tree_cache, num_tokens + self._tokens)
