"""Lets a request whose load has arrived go on, so that the blocks that it holds come free again.

Such a request cannot be preempted. vLLM 0.30 stops at the first request in the queue that does not
fit, even ahead of it, and admits loads that leave none of them a block for its drafts.
"""

from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="parked-loads",
    defect="Loaded requests hold the pool behind one that does not fit, or with no room for drafts",
    cost="With a connector, one pass over the deferred requests a step; under speculation, loads "
    "leave one step's blocks free",
    cures=(("step.progress", "loaded requests that wait for ever on vLLM 0.30"),),
)
_ARRIVED = "_infersan_arrived"
_RUNNABLE = RequestStatus.WAITING, RequestStatus.PREEMPTED


class _Loader(probing.Connector):
    """Has every prompt but that of `head`, which it takes a step to say."""

    answer: int | None = None

    def get_num_new_matched_tokens(self, request: Any, local: int) -> tuple[int | None, bool]:
        if request.request_id != "head":
            return super().get_num_new_matched_tokens(request, local)
        answer, self.answer = self.answer, 0
        return answer, False


def present() -> bool:
    return _hangs(["head", "loaded"], blocks=3) or _hangs(["one", "other"], blocks=4, drafts=2)


def _hangs(names: list[str], blocks: int, drafts: int = 0) -> bool:
    with probing.scheduler(blocks) as scheduler:
        scheduler.connector = _Loader()
        scheduler.num_spec_tokens = scheduler.num_lookahead_tokens = drafts
        for number, name in enumerate(names):
            probing.add(scheduler, name, [number] * 2 * BLOCK, priority=number)
        probing.require(not scheduler.schedule().num_scheduled_tokens, "ran ahead of its loads")
        scheduler.finished_recving_kv_req_ids.update({*names} - {"head"})
        return not scheduler.schedule().num_scheduled_tokens


def hooks() -> list[Hook]:
    return [
        Hook(Scheduler, "schedule", before=_find_arrived),
        Hook(Scheduler, "_select_waiting_queue_for_scheduling", after=_arrived_first),
        Hook(Scheduler, "_inflight_prefill_reserved_blocks", after=_with_room_for_drafts),
    ]


class _Arrived:
    """Some of a queue's requests, with the two methods by which a step goes through a queue."""

    def __init__(self, queue: Any, requests: list[Any]) -> None:
        self._queue, self.requests = queue, requests

    def peek_request(self) -> Any:
        return self.requests[0]

    def pop_request(self) -> Any:
        self._queue.remove_request(self.requests[0])
        return self.requests.pop(0)


def _find_arrived(scheduler: Any, *_: Any, **__: Any) -> None:
    if scheduler.connector is None:
        return
    queue, loaded = scheduler.skipped_waiting, scheduler.finished_recving_kv_req_ids
    requests = [
        request
        for request in queue
        if request.request_id in loaded
        or (request.num_computed_tokens and request.status in _RUNNABLE)
    ]
    setattr(scheduler, _ARRIVED, _Arrived(queue, requests))


def _arrived_first(queue: Any, scheduler: Any) -> _Arrived | None:
    arrived: _Arrived | None = getattr(scheduler, _ARRIVED, None)
    if not (arrived and arrived.requests):
        return None
    first = arrived.requests[0]
    interventions.count(FIX, when=lambda: queue.peek_request() is not first, per=first)
    return arrived


def _with_room_for_drafts(reserved: int, scheduler: Any) -> int | None:
    """Room for one is enough: it runs, and frees its blocks. A lone load is not held back."""
    if not (scheduler.num_spec_tokens and scheduler._inflight_prefills):
        return None
    tokens = 1 + scheduler.num_spec_tokens + scheduler.num_lookahead_tokens
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    interventions.count_once(FIX)
    return reserved + sum(int(cdiv(tokens, manager.block_size)) for manager in managers)
