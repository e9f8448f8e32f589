"""Chooses the request to audit next: one that looks odd, or else one on a rarely seen path."""

import random
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from infersan.instrument.vllm.scheduler.requests import arrival_of

_CANDIDATES = 32
_LONG_CONTEXT = 4096
_LOOP_TOKENS, _LOOP_SHARE = 96, 1 / 3  # a loop has few different pairs of tokens
_LEAST_STEPS, _COLLAPSED, _HEALTHY = 32, 1.05, 1.3  # tokens a step, with drafts


class Candidate(NamedTuple):
    request: Any
    traits: list[str]
    is_new: bool  # its first token is still to come


class Chooser:
    def __init__(self, *, has_drafts: bool, is_lossy: bool = False) -> None:
        """`is_lossy`: cached KV may rightly differ from a fresh prefill's."""
        self.since = 0  # a request that was admitted by this step may have KV of other weights
        self._has_drafts, self._is_lossy = has_drafts, is_lossy
        self._random = random.Random()  # the engine's own generator must not move
        self._audited: Counter[str] = Counter()

    def choose(
        self, new: list[Any], running: list[Any], step: int, without: Collection[str]
    ) -> Candidate | None:
        some = self._random.sample(running, min(len(running), _CANDIDATES))
        candidates = [*self.eligible([*new[:_CANDIDATES], *some], step, without)]
        if not candidates:
            return None
        odd = self._collapsed(candidates, step)

        def rank(each: Candidate) -> tuple[bool, list[int]]:
            is_odd = each.request.request_id in odd or _loops(each.request)
            # Workloads in which every answer is odd must not crowd the paths out.
            is_first = is_odd and self._audited["odd"] <= self._audited["new"]
            return not is_first, sorted(self._audited[kind] for kind in _kinds(each))

        chosen = min(candidates, key=rank)
        self._audited.update(_kinds(chosen) if rank(chosen)[0] else ["odd", *_kinds(chosen)])
        return chosen

    def eligible(
        self, requests: list[Any], step: int, without: Collection[str]
    ) -> Iterator[Candidate]:
        for request in requests:
            arrival = arrival_of(request)
            entry = arrival.entry
            if request.request_id in without or not entry or entry.step <= self.since:
                continue
            if arrival.origin.continues or not request.sampling_params:  # its tokens may change
                continue
            if self._is_lossy and entry.cached:
                continue
            traits = {
                "prefix-hit": entry.cached > entry.loaded,
                "transfer": entry.loaded,
                "preemption": request.num_preemptions,
                "speculation": self._has_drafts,
                "adapter": request.lora_request,
                "media": request.mm_features,
                "long-context": request.num_tokens >= _LONG_CONTEXT,
            }
            yield Candidate(request, [name for name in traits if traits[name]], entry.step == step)

    def _collapsed(self, candidates: list[Candidate], step: int) -> set[str]:
        """Those whose drafts are no longer accepted, while most requests' are."""
        rates = {}
        for request, _, _ in candidates if self._has_drafts else ():
            entry = arrival_of(request).entry
            if entry and request.num_tokens - entry.tokens >= _LEAST_STEPS:
                rates[request.request_id] = (request.num_tokens - entry.tokens) / (
                    step - entry.step
                )
        is_usual = rates and median(rates.values()) > _HEALTHY
        return {name for name, rate in rates.items() if is_usual and rate < _COLLAPSED}


def _kinds(candidate: Candidate) -> list[str]:
    return [*candidate.traits, "new" if candidate.is_new else "running"]


def _loops(request: Any) -> bool:
    tokens = request.output_token_ids[-_LOOP_TOKENS:]
    pairs = {*pairwise(tokens)}
    return len(tokens) >= _LOOP_TOKENS // 4 and len(pairs) <= _LOOP_SHARE * len(tokens)
