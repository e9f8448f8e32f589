"""Times a sample of a replica's steps, and knows its requests' traces."""

import math
import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from time import time_ns
from typing import Any

from infersan.checker.replica import Replica
from infersan.checker.steps import phase_of
from infersan.checker.telemetry import Telemetry
from infersan.events import Origin, RankReport, RequestId, Schedule, StepHeader
from infersan.invariants.shadow.facts import Notes

RECENT_REQUESTS = 1024


def follow(telemetry: Telemetry, replica: Replica, queued: Callable[[], Iterable[Origin]]) -> None:
    """Wraps the replica's methods, so that one without telemetry pays nothing.

    `queued` gives the requests that the engine holds, whether or not a step has admitted them.
    """
    dispatch, sampled, alive = replica.dispatch, replica.sampled, weakref.ref(replica)
    gap = _gaps(telemetry.config.share)
    due = gap()
    timed: deque[tuple[int, int, dict[str, Any]]] = deque()
    # A late finding may name a request that has ended. Ids are hashed, since they may be long.
    recent: deque[tuple[int, str]] = deque(maxlen=RECENT_REQUESTS)

    def on_dispatch(schedule: Schedule) -> StepHeader:
        nonlocal due
        header = dispatch(schedule)
        if schedule.batch_update:
            for admission in schedule.batch_update.admissions:
                recent.append((hash(admission.origin.name), admission.origin.traceparent))
        if header.step >= due:
            due = header.step + gap()
            if (step := replica.last) and step.counts:
                facts = {
                    "run": header.sender.run,
                    "engine": replica.engine,
                    "step": step.step,
                    "phase": phase_of(step, step.notes or Notes()),
                    "rows": len(step.counts),
                    "tokens": sum(step.counts),
                }
                timed.append((step.step, time_ns(), facts))
        return header

    def on_sampled(
        header: StepHeader,
        requests: list[RequestId],
        tokens: list[list[int]],
        verdicts: list[RankReport] | None,
    ) -> None:
        while timed and timed[0][0] <= header.step:
            _, start, facts = timed.popleft()
            telemetry.steps.append((start, time_ns(), facts))
        sampled(header, requests, tokens, verdicts)

    def parents(names: Collection[str]) -> dict[str, str]:
        """The watchdog's thread calls this too, so it reads copies."""
        if (owner := alive()) is None:
            return {}
        ended = dict(recent.copy())
        found = {name: ended.get(hash(name), "") for name in names}
        running = [sequence.origin for sequence in list(owner.ledger.live.values())]
        found.update((o.name, o.traceparent) for o in (*queued(), *running) if o.name in found)
        return {name: parent for name, parent in found.items() if parent}

    replica.dispatch, replica.sampled = on_dispatch, on_sampled  # type: ignore[method-assign]
    telemetry.parents.append(parents)


def _gaps(share: float) -> Callable[[], float]:
    """Steps until the next sampled one: the same as a coin for each step, and far cheaper."""
    if share in (0, 1):
        return lambda: 1 if share else math.inf
    draw = random.Random().random  # the engine seeds the shared generator, and may rely on it
    return lambda: 1 + math.log1p(-draw()) // math.log1p(-share)
