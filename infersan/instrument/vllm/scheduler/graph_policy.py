"""What a scheduler decides about graphs for all its ranks: when to check one, and when to do
without. A rank that decided alone would leave the others' collectives unmatched."""

import random

from infersan.events import RequestId, StepHeader
from infersan.events.reports import RankReport


class GraphPolicy:
    def __init__(self, share: float, workers: int = 1) -> None:
        self.is_active = share > 0
        self.workers, self.heard = workers, set[int]()
        self._share = share
        self._random = random.Random()  # the engine's own generator must not move
        self._able: dict[int, int] = {}  # by rank: how many ranks there are, or 0 if it cannot
        self._is_unanimous = self._is_off = False
        self._retrying: set[RequestId] = set()

    def hear(self, report: RankReport) -> None:
        self.heard.add(report.rank)
        if report.shadows is not None:
            self._able[report.rank] = report.shadows
            self._is_unanimous = set(self._able.values()) == {len(self._able)}

    def avoid(self, requests: list[RequestId] | None) -> None:
        """In the step that next admits these; with None, in every step."""
        self.is_active = True
        if requests is None:
            self._is_off = True
        else:
            self._retrying = set(requests)

    def mark(self, header: StepHeader) -> None:
        readmitted = self._retrying.intersection(header.names or ())
        self._retrying -= readmitted
        # A worker without infersan would go on padding its batch for a graph.
        header.eager = (self._is_off or bool(readmitted)) and len(self.heard) >= self.workers
        header.shadow = not header.eager and self._random.random() < self._share
        header.unanimous = self._is_unanimous
        self.is_active = self._share > 0 or self._is_off or bool(self._retrying)
