"""Sends each launched step to the checker, in order and as soon as its values are on the host."""

import time
from collections import deque
from typing import Any

from infersan.events import ENDINGS, Delivered, NewRequest, RequestId, StepHeader, WorkerSchedule
from infersan.events.slots import SlotResult, SlotStep
from infersan.ids import shorten
from infersan.instrument.links import SchedulerLink, WorkerLink
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.worker.host_copies import HostCopy

_POLL_SECONDS = 20e-6


class Settlement:
    def __init__(self, link: SchedulerLink, rank: WorkerLink) -> None:
        self.in_flight: deque[Launch] = deque()
        self._link = link
        self._rank = rank
        self._judged: Launch | None = None  # the checker has yet to hear what was sent of it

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

    def send_ahead(self) -> None:
        """Gives the checker the next step's slots, which are most of its work. It does that while
        another step is being launched, so that `judge` has little left to wait for."""
        launch = self.in_flight[0] if self.in_flight else None
        if launch and not launch.is_ahead and launch.has_slots():
            launch.is_ahead = True
            self._link.send(_with_slots(launch))

    def judge(self, launch: Launch, result: Any) -> None:
        """Has a step checked before SGLang commits its tokens. SGLang is about to wait for it."""
        if result.copy_done is not None:
            result.copy_done.synchronize()
        while not launch.is_ready():
            time.sleep(_POLL_SECONDS)
        self.settle(launch.iteration - 1)
        self._judged = launch
        self._link.gate(_completed(launch, is_early=True))
        self.in_flight.popleft()

    def _deliver(self, launch: Launch) -> None:
        """Waits only if the checker will have something to say."""
        assert launch.result is not None
        sampled, sent = launch.result.sampled, _sent(launch)
        is_altered = any(
            tokens and tokens != (own if ending is None else own[: len(tokens)])
            for (_, tokens, ending), own in zip(sent, sampled or (), strict=False)
        )
        delivered = Delivered(launch.event.step, sent, are_known=sampled is not None)
        (self._link.gate if is_altered else self._link.send)(delivered)

    def settle(self, iteration: int) -> None:
        """The steps up to SGLang's `iteration`. Call only once SGLang has waited for that one."""
        if judged := self._judged:
            self._judged = None
            self._deliver(judged)
        in_flight, link = self.in_flight, self._link
        while in_flight and in_flight[0].iteration <= iteration and in_flight[0].is_ready():
            (link.gate if link.waits else link.send)(_completed(in_flight[0]))
            in_flight.popleft()


def _with_slots(launch: Launch) -> SlotStep:
    step = launch.event
    step.slots = launch.slots.open() if launch.slots else None
    step.inputs = launch.inputs.open() if launch.inputs else None
    step.states = launch.states.open() if launch.states else None
    return step


def _completed(launch: Launch, *, is_early: bool = False) -> SlotStep | SlotResult:
    step, running = launch.event, launch.running
    launch.result = result = SlotResult(is_early, _values(launch.finite))
    result.seen = launch.values.open() if launch.values else []
    if (tokens := _values(launch.outputs)) is not None:
        rows = zip(step.requests, tokens, strict=False)
        result.sampled = [[] if name == launch.unsampled else [token] for name, token in rows]
    if launch.accepted:
        tokens, lengths = (each.tolist() for each in launch.accepted.open())
        firsts = range(0, len(tokens), step.width)
        result.sampled = [tokens[at : at + n] for at, n in zip(firsts, lengths, strict=True)]
    # The slots of a request that had left before this step may be another's by now.
    saved = zip(launch.saving, _values(launch.saved) or (), strict=False)
    result.unsaved = [row for row, is_saved in saved if not (is_saved or running[row].has_left())]
    result.sent = [] if is_early else _sent(launch)
    if launch.is_ahead:
        return result
    step.result = result
    return _with_slots(launch)


def _sent(launch: Launch) -> list[tuple[RequestId, list[int], int | None]]:
    before = zip((each.request for each in launch.running), launch.sent_before or (), strict=False)
    return [(r.rid, [*r.output_ids[n : r.finished_len]], _ending(r)) for r, n in before]


def _ending(request: Any) -> int | None:
    if not request.finished_reason:
        return None
    kind = request.finished_reason.to_json().get("type")
    return ENDINGS.index(kind if kind in ENDINGS else "error")


def _values(copy: HostCopy | None) -> list[Any] | None:
    return copy.open()[0].tolist() if copy else None
