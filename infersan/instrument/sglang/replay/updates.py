"""Follows updates of the weights, and the KV of older weights that they leave."""

from typing import Any

_STORES = "hicache_storage", "lmcache", "unified_cache_external_linker"  # which outlast a flush


class Updates:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.has_happened = self.is_cache_stale = False
        self.is_cache_empty = True  # no step has run since the last flush

    def begin(self) -> None:
        shares = not getattr(self._scheduler.tree_cache, "disable", False)
        self.has_happened = True
        self.is_cache_stale |= shares and (not self.is_cache_empty or self._has_store())

    def flushed(self, *_: Any, **__: Any) -> None:
        self.is_cache_empty = True
        self.is_cache_stale &= self._has_store()

    def _has_store(self) -> bool:
        return any(getattr(self._scheduler, f"enable_{name}", False) for name in _STORES)
