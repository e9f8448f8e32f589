"""The scheduler as the watchdog's thread sees it. Nothing here changes it, or takes a lock."""

import sys
import traceback
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import Struct

from infersan.events import Pending, Poll, RequestId
from infersan.ids import shorten
from infersan.instrument.vllm.scheduler.requests import arrival_of

_STEP_FUNCTIONS = {
    *(("vllm.v1.engine.core", name) for name in ("step", "step_with_batch_queue")),
    ("infersan.instrument.vllm.replay.turns", "_turn"),  # which an idle engine takes too
}
_LOADING = "WAITING_FOR_REMOTE_KVS"
# Other statuses wait for a client or a grammar, not for the scheduler.
_OWED: dict[str, Literal["running", "waiting"]] = {
    "RUNNING": "running",
    "WAITING": "waiting",
    "PREEMPTED": "waiting",
    _LOADING: "waiting",  # once every load has ended
}


class InFlight(Struct, gc=False):
    number: int
    rows: Mapping[RequestId, int]
    due: int = 0  # the channel's position behind its events, once the next step has begun
    orphans: tuple[RequestId, ...] = ()  # rows that have finished since


class SchedulerQueues:
    """Implements `watchdog.Queues`. `scheduler` is a weak proxy."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.thread = 0  # that last admitted a request
        self.workers: list[int] = []
        self.dispatched = self.worked = self.tokens = 0
        self.has_replayed = False  # since the last poll
        self.in_flight: deque[InFlight] = deque()

    def poll(self, elapsed: float, limit: float) -> Poll:
        dispatched, in_flight = self.dispatched, self.in_flight.copy()
        ended = in_flight[0].number - 1 if in_flight else dispatched
        steps, names = (dispatched, ended, self.worked), self.names([*in_flight][:1])
        has_room = 2 * self.tokens < self._scheduler.max_num_scheduled_tokens
        has_turned, self.has_replayed = self.has_replayed, False
        is_inside = self._inside_step()
        return Poll(elapsed, limit, *steps, names, is_inside, has_room, has_turned=has_turned)

    def names(self, steps: Iterable[InFlight]) -> dict[RequestId, str]:
        requests = self._scheduler.requests
        rows = {request: requests.get(request) for step in steps for request in [*step.rows]}
        return {r: arrival_of(its).origin.name if its else shorten(r) for r, its in rows.items()}

    def _inside_step(self) -> bool:
        frame = sys._current_frames().get(self.thread)
        return frame is not None and any(
            (caller.f_globals.get("__name__"), caller.f_code.co_name) in _STEP_FUNCTIONS
            for caller, _ in traceback.walk_stack(frame)
        )

    def has_work(self) -> bool:
        scheduler = self._scheduler
        requests = scheduler.requests.copy().values()
        is_paused = scheduler._pause_state.name != "UNPAUSED"
        return not is_paused and any(not request.is_finished() for request in requests)

    def census(self) -> list[Pending]:
        try:
            return self._census()
        except (ReferenceError, RuntimeError):  # the engine is gone, or changed a queue under us
            return []

    def _census(self) -> list[Pending]:
        from vllm.v1.core.sched.request_queue import RequestQueue

        scheduler = self._scheduler
        if scheduler._pause_state.name != "UNPAUSED":
            return []
        requests = list(scheduler.requests.values())
        unfinished = [r for r in requests if not r.is_finished()]
        # The queue may be waiting for blocks that a transfer holds. One that has ended holds none.
        landed = scheduler.finished_recving_kv_req_ids
        transfers = len(unfinished) < len(requests) or any(
            request.status.name == _LOADING and request.request_id not in landed
            for request in unfinished
        )
        owed = {"RUNNING": _OWED["RUNNING"]} if transfers else _OWED
        holds = _holds_prefills(scheduler)
        lost = set()
        if len(unfinished) > sum(scheduler.get_request_counts()):
            queues = [q for q in list(vars(scheduler).values()) if isinstance(q, RequestQueue)]
            lost = set(unfinished).difference(scheduler.running, *queues)
        return [
            Pending(
                request.request_id,
                arrival_of(request).origin.name,
                "lost" if request in lost else owed.get(request.status.name, "waiting"),
                request.num_computed_tokens + request.num_tokens,
                arrival_of(request).origin.traceparent,
            )
            for request in unfinished
            if request in lost
            or (request.status.name in owed and not (holds and request.is_prefill_chunk))
        ]


def _holds_prefills(scheduler: Any) -> bool:
    """From 0.36, data-parallel ranks may agree to run only their decodes for a while."""
    return bool(getattr(getattr(scheduler, "prefill_hold", None), "hold", False))
