"""Times a sample of a replica's steps, and knows its requests' traces."""

import random
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from infersan.checker.steps import phase_of
from infersan.events import Identity, Origin, Pending, RequestId, Schedule
from infersan.invariants.shadow.facts import Dispatched, Notes

if TYPE_CHECKING:
    from infersan.checker.telemetry import Telemetry

RECENT_REQUESTS = 1024


class StepSpans:
    def __init__(self, telemetry: "Telemetry", origins: Mapping[RequestId, Origin]) -> None:
        self.queued: Sequence[Pending] = ()  # whether or not a step has admitted them
        self._telemetry, self._origins = telemetry, origins
        self._timed: deque[tuple[int, int, dict[str, Any]]] = deque(maxlen=64)
        # A late finding may name a request that has ended.
        self._recent: deque[tuple[str, str]] = deque(maxlen=RECENT_REQUESTS)
        telemetry.parents.append(self.parents)

    def dispatched(self, schedule: Schedule, step: Dispatched, sender: Identity, now: int) -> None:
        for admission in schedule.batch_update.admissions if schedule.batch_update else ():
            self._recent.append((admission.origin.name, admission.origin.traceparent))
        if step.counts and random.random() < self._telemetry.config.share:
            facts = {
                "run": sender.run,
                "engine": sender.engine,
                "step": step.step,
                "phase": phase_of(step, step.notes or Notes()),
                "rows": len(step.counts),
                "tokens": sum(step.counts),
            }
            self._timed.append((step.step, now, facts))

    def ended(self, step: int, now: int) -> None:
        while self._timed and self._timed[0][0] <= step:
            _, start, facts = self._timed.popleft()
            self._telemetry.steps.append((start, now, facts))

    def parents(self, names: Collection[str]) -> dict[str, str]:
        current: list[Pending | Origin] = [*self.queued, *self._origins.values()]
        known = dict(self._recent.copy()) | {each.name: each.traceparent for each in current}
        return {name: known[name] for name in names if known.get(name)}
