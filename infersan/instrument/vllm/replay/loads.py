"""Finds the requests to audit because a connector gave a known prefix other bytes than before."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from infersan.events.content import ChangedLoad
from infersan.instrument.vllm.scheduler.requests import arrival_of

TRAIT = "changed-load"
_KEY_BYTES = 8
_MOST_WAITING = 16
# A shared store may rightly differ all the time, and must not crowd out the other paths.
_BURST, _EARNED_BY_AN_AUDIT = 8.0, 0.25
_LEAST_TOKENS = 8  # that a request's verdict needs


class ChangedLoads:
    def __init__(self, hashed: int) -> None:
        """A request has a hash for every `hashed` tokens."""
        self._hashed, self._allowance = hashed, _BURST
        self._waiting: dict[int, int] = {}  # by key, its index among a request's hashes
        self._has_news = False

    def describe(self, news: Any, requests: Iterable[Any]) -> None:
        """Tells the workers the prefixes of the requests that a step admits."""
        news.hashed = self._hashed
        news.prefixes = {r.request_id: _keys(r.block_hashes) for r in requests if r.block_hashes}

    def hear(self, loads: Iterable[ChangedLoad]) -> None:
        for load in loads:
            self._waiting[load.key], self._has_news = load.index, True
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]

    def earn(self) -> None:
        """Call for each audit of the usual sample."""
        self._allowance = min(self._allowance + _EARNED_BY_AN_AUDIT, _BURST)

    def is_due(self, *, admits: bool) -> bool:
        return bool(self._waiting) and self._allowance >= 1 and (admits or self._has_news)

    def readers(self, new: list[Any], running: list[Any]) -> Iterator[tuple[Any, int]]:
        """Each with the number of its hashes that are of sound blocks. A load whose request is
        about to end waits for the next that reads the same prefix."""
        requests, self._has_news = running if self._has_news else new, False
        for request in requests:
            entry, hashes = arrival_of(request).entry, request.block_hashes
            cached = min(entry.cached // self._hashed, len(hashes)) if entry else 0
            found = [k for k, i in self._waiting.items() if i < cached and _key(hashes[i]) == k]
            if found and self._allowance >= 1:
                self._allowance -= 1
                sound = min(self._waiting[key] for key in found)
                if request.max_tokens - request.num_output_tokens > _LEAST_TOKENS:
                    self._waiting = {k: i for k, i in self._waiting.items() if k not in found}
                yield request, sound


def _keys(hashes: list[bytes]) -> bytes:
    rows = np.frombuffer(b"".join(hashes), np.uint8).reshape(len(hashes), -1)
    return rows[:, :_KEY_BYTES].tobytes()


def _key(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[:_KEY_BYTES], "little")
