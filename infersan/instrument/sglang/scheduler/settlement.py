"""Sends each launched step to the checker, in order and as soon as its values are on the host."""

from collections import deque
from typing import Any

from infersan.events import NewRequest, StepHeader, WorkerSchedule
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
        counts = dict(zip(launch.requests, launch.counts, strict=True))
        starts = dict(zip(launch.requests, launch.starts, strict=True))
        new_requests = [NewRequest(name, starts.pop(name), (), None) for name in launch.admitted]
        names = {name: shorten(name) for name in launch.admitted}
        header = StepHeader(self._link.identity, launch.step, names)
        leaving = [*launch.finished, *launch.preempted]
        rows = [*starts], [*starts.values()], ()
        self._rank.send(WorkerSchedule(header, *rows, new_requests, counts, {}, leaving))

    def settle(self, iteration: int) -> None:
        """The steps up to SGLang's `iteration`. Call only once SGLang has waited for that one."""
        in_flight, link = self.in_flight, self._link
        while in_flight and in_flight[0].iteration <= iteration and in_flight[0].is_ready():
            (link.gate if link.waits else link.send)(_event(in_flight[0]))
            in_flight.popleft()


def _event(launch: Launch) -> SlotStep:
    sampled = None
    if (tokens := _values(launch.outputs)) is not None:
        rows = zip(launch.requests, tokens, strict=False)
        sampled = [[] if request == launch.unsampled else [token] for request, token in rows]
    # The slots of a request that had left before this step may be another's by now.
    saved = zip(launch.saving, _values(launch.saved) or (), strict=False)
    unsaved = [row for row, is_saved in saved if not (is_saved or launch.running[row].has_left())]
    requests = (each.request for each in launch.running)
    before = zip(requests, launch.sent_before or (), strict=False)
    return SlotStep(
        step=launch.step,
        requests=launch.requests,
        serials=[each.serial for each in launch.running],
        starts=launch.starts,
        counts=launch.counts,
        is_decode=launch.is_decode,
        admitted=launch.admitted,
        finished=launch.finished,
        preempted=launch.preempted,
        stretches=launch.stretches,
        grants=launch.grants,
        slots=launch.slots.open() if launch.slots else None,
        inputs=launch.inputs.open() if launch.inputs else None,
        finite=_values(launch.finite),
        sampled=sampled,
        unsaved=unsaved,
        sent=[(r.rid, [*r.output_ids[n:]], 1 if r.finished_reason else None) for r, n in before],
    )


def _values(copy: HostCopy | None) -> list[Any] | None:
    return copy.open()[0].tolist() if copy else None
