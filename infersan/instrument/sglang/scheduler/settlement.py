"""Sends each launched step to the checker, in order and as soon as its values are on the host."""

from collections import deque
from typing import Any

from infersan.events import ENDINGS, NewRequest, StepHeader, WorkerSchedule
from infersan.events.slots import SlotStep
from infersan.ids import shorten
from infersan.instrument.links import SchedulerLink, WorkerLink
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.worker.host_copies import HostCopy


class Settlement:
    def __init__(self, link: SchedulerLink, rank: WorkerLink) -> None:
        self.in_flight: deque[Launch] = deque()
        self._link = link
        self._rank = rank

    def launched(self, launch: Launch) -> None:
        self.in_flight.append(launch)
        step = launch.event
        counts = dict(zip(step.requests, step.counts, strict=True))
        starts = dict(zip(step.requests, step.starts, strict=True))
        new_requests = [NewRequest(name, starts.pop(name), (), None) for name in step.admitted]
        names = {name: shorten(name) for name in step.admitted}
        header = StepHeader(self._link.identity, step.step, names)
        leaving = [*step.finished, *step.preempted]
        rows = [*starts], [*starts.values()], ()
        self._rank.send(WorkerSchedule(header, *rows, new_requests, counts, {}, leaving))

    def settle(self, iteration: int) -> None:
        """The steps up to SGLang's `iteration`. Call only once SGLang has waited for that one."""
        in_flight, link = self.in_flight, self._link
        while in_flight and in_flight[0].iteration <= iteration and in_flight[0].is_ready():
            (link.gate if link.waits else link.send)(_completed(in_flight[0]))
            in_flight.popleft()


def _completed(launch: Launch) -> SlotStep:
    step, running = launch.event, launch.running
    step.slots = launch.slots.open() if launch.slots else None
    step.inputs = launch.inputs.open() if launch.inputs else None
    step.finite = _values(launch.finite)
    if (tokens := _values(launch.outputs)) is not None:
        rows = zip(step.requests, tokens, strict=False)
        step.sampled = [[] if request == launch.unsampled else [token] for request, token in rows]
    # The slots of a request that had left before this step may be another's by now.
    saved = zip(launch.saving, _values(launch.saved) or (), strict=False)
    step.unsaved = [row for row, is_saved in saved if not (is_saved or running[row].has_left())]
    before = zip((each.request for each in running), launch.sent_before or (), strict=False)
    step.sent = [(r.rid, [*r.output_ids[n:]], _ending(r)) for r, n in before]
    step.seen = launch.values.open() if launch.values else []
    return step


def _ending(request: Any) -> int | None:
    if not request.finished_reason:
        return None
    kind = request.finished_reason.to_json().get("type")
    return ENDINGS.index(kind if kind in ENDINGS else "error")


def _values(copy: HostCopy | None) -> list[Any] | None:
    return copy.open()[0].tolist() if copy else None
