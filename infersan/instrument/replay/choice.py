"""Chooses the request to audit next: one that looks odd, or else one on a rarely seen path."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from infersan.events import RequestId

LONG_CONTEXT = 4096
LOOP_TOKENS, _LOOP_SHARE = 96, 1 / 3  # a loop has few different pairs of tokens
_CANDIDATES = 32
_LEAST_STEPS, _COLLAPSED, _HEALTHY = 32, 1.05, 1.3  # tokens a step, with drafts


class Candidate(NamedTuple):
    request: Any
    name: RequestId
    traits: list[str]
    latest: Sequence[int]  # the last `LOOP_TOKENS` of its answer
    gained: int  # tokens, since it was admitted
    steps: int  # since then; with none, its first token is still to come


class Chooser(ABC):
    def __init__(self, *, has_drafts: bool, is_lossy: bool) -> None:
        """`is_lossy`: cached KV may rightly differ from a fresh prefill's."""
        self.since = 0  # a request that was admitted by this step may have KV of other weights
        self._has_drafts, self._is_lossy = has_drafts, is_lossy
        self._random = random.Random()  # the engine's own generator must not move
        self._audited: Counter[str] = Counter()

    @abstractmethod
    def candidate(self, request: Any, step: int) -> Candidate | None:
        """None for a request that cannot be audited."""

    def choose(
        self, new: list[Any], running: list[Any], step: int, without: Collection[RequestId]
    ) -> Candidate | None:
        some = self._random.sample(running, min(len(running), _CANDIDATES))
        found = (self.candidate(request, step) for request in (*new[:_CANDIDATES], *some))
        if not (candidates := [each for each in found if each and each.name not in without]):
            return None
        odd = _collapsed(candidates) if self._has_drafts else set()

        def rank(each: Candidate) -> tuple[bool, list[int]]:
            is_odd = each.name in odd or _loops(each.latest)
            # Workloads in which every answer is odd must not crowd the paths out.
            is_first = is_odd and self._audited["odd"] <= self._audited["new"]
            return not is_first, sorted(self._audited[kind] for kind in _kinds(each))

        chosen = min(candidates, key=rank)
        self._audited.update(_kinds(chosen) if rank(chosen)[0] else ["odd", *_kinds(chosen)])
        return chosen


def _collapsed(candidates: list[Candidate]) -> set[RequestId]:
    """Those whose drafts are no longer accepted, while most requests' are."""
    rates = {c.name: c.gained / c.steps for c in candidates if c.steps and c.gained >= _LEAST_STEPS}
    is_usual = rates and median(rates.values()) > _HEALTHY
    return {name for name, rate in rates.items() if is_usual and rate < _COLLAPSED}


def _kinds(candidate: Candidate) -> list[str]:
    return [*candidate.traits, "running" if candidate.steps else "new"]


def _loops(tokens: Sequence[int]) -> bool:
    pairs = {*pairwise(tokens)}
    return len(tokens) >= LOOP_TOKENS // 4 and len(pairs) <= _LOOP_SHARE * len(tokens)
