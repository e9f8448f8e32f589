"""Follows the requests that may change the weights, and the KV of older weights that they leave."""

import re
from typing import Any

# They leave alone what the model computes, and its memory.
_HARMLESS = re.compile(r"(Batch)?Tokenized|AbortReq|Get|List|(Open|Close)Session")
_UPDATES = re.compile("UpdateWeight|WeightUpdate|CheckWeights|ResumeMemory|Rpc")
_STORES = "hicache_storage", "lmcache", "unified_cache_external_linker"  # which outlast a flush


def renews(request: Any) -> bool:
    """Whether it usually comes with new weights, which are to be audited at once."""
    name = type(request).__name__
    return bool(_UPDATES.search(name)) or name.startswith(("FlushCache", "PauseGeneration"))


def is_control(request: Any) -> bool:
    return not _HARMLESS.match(type(request).__name__)


class Updates:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.has_happened = self.is_cache_stale = False
        self.is_cache_empty = True  # no step has run since the last flush

    def before(self, request: Any) -> None:
        if _UPDATES.search(type(request).__name__):
            shares = not getattr(self._scheduler.tree_cache, "disable", False)
            self.has_happened = True
            self.is_cache_stale |= shares and (not self.is_cache_empty or self._has_store())

    def flushed(self, *_: Any, **__: Any) -> None:
        self.is_cache_empty = True
        self.is_cache_stale &= self._has_store()

    def _has_store(self) -> bool:
        return any(getattr(self._scheduler, f"enable_{name}", False) for name in _STORES)
