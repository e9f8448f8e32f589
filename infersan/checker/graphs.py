"""What a scheduler decides about graphs for all its ranks: when to check one, and when to do
without. A rank that decided alone would leave the others' collectives unmatched."""

import random

from infersan.checker.rules import rule_of
from infersan.events import Finding, RankReport, RequestId, StepHeader


class GraphPolicy:
    def __init__(self, share: float, *, contains: bool, workers: int = 1) -> None:
        self._share = share
        self._contains = contains
        self._workers, self._heard = workers, set[int]()
        self._random = random.Random()  # the engine's own generator must not move
        self._able: dict[int, int] = {}  # by rank: how many ranks there are, or 0 if it cannot
        self._is_unanimous = self._is_off = False
        self._retrying: set[RequestId] = set()

    @property
    def is_active(self) -> bool:
        return self._share > 0 or self._is_off or bool(self._retrying)

    def hear(self, verdict: RankReport) -> None:
        self._heard.add(verdict.rank)
        if verdict.shadows is not None:
            self._able[verdict.rank] = verdict.shadows
            self._is_unanimous = set(self._able.values()) == {len(self._able)}
        for finding in verdict.findings if self._contains else ():
            self._fall_back(finding)

    def mark(self, header: StepHeader) -> None:
        readmitted = self._retrying.intersection(header.names or ())
        self._retrying -= readmitted
        # A worker without infersan would go on padding its batch for a graph.
        header.eager = (self._is_off or bool(readmitted)) and len(self._heard) >= self._workers
        header.shadow = not header.eager and self._random.random() < self._share
        header.unanimous = self._is_unanimous

    def _fall_back(self, finding: Finding) -> None:
        """Or the recomputation would meet the same graph."""
        if rule_of(finding).graphs_off == "until restart":
            self._is_off = True
            finding.details.append("fallback: this replica runs without graphs until it restarts")
        elif rule_of(finding).graphs_off == "for the retry":
            self._retrying = set(finding.requests)
