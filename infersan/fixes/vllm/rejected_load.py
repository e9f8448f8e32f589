"""Preempts the requests that vLLM would rewind after a synchronous load has failed.

vLLM takes back only the scheduler's count of computed tokens. The V2 runner's count on the device,
the placeholders of async scheduling and the steps in flight all go on from the failed load.
A preemption resets them all.
"""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="rejected-load",
    defect="After a synchronous load fails, only the scheduler's count goes back to recompute it",
    cost="Such a request is preempted, and loads nothing more",
    cures=(
        ("transfer.outcome", "a step kept after its load failed"),
        ("step.inputs", "a wrong first position after a failed load"),
    ),
)
_REJECTED = "_infersan_load_was_rejected"


def present() -> bool:
    """By the placeholder that is left with no step in flight. A cache hit stands for the load."""
    with probing.scheduler(runs_ahead=True) as scheduler:
        for name in "earlier", "loaded":
            request = probing.add(scheduler, name, [1] * (2 * BLOCK + 1))
            step = scheduler.schedule()
            row = step.scheduled_new_reqs[0]
            lost = {row.block_ids[0][1]} if row.num_computed_tokens else set()
            report = KVConnectorOutput(invalid_block_ids=lost)
            probing.complete(scheduler, step, 5, kv_connector_output=report)
        probing.require(lost, "got no cache hit to stand for a load")
        return not request.is_finished() and bool(request.num_output_placeholders)


def hooks() -> list[Hook]:
    return [Hook(Scheduler, "_handle_invalid_blocks", after=_start_over, finds=_connector)]


def _connector(scheduler: Any, *_: Any, **__: Any) -> list[Hook]:
    if scheduler.connector is None:
        return []
    return [Hook(type(scheduler.connector), "get_num_new_matched_tokens", after=_decline)]


def _start_over(rewound: set[str], scheduler: Any, invalid: set[int], *_: Any, **__: Any) -> None:
    if not scheduler.recompute_kv_load_failures:  # vLLM ends them with an error
        return
    cache = scheduler.kv_cache_manager
    # The last first, since each goes to the front of the queue.
    for request in [r for r in reversed(scheduler.running) if r.request_id in rewound]:
        (table,) = cache.get_block_ids(request.request_id)
        first = next(index for index, block in enumerate(table) if block in invalid)
        cache.evict_blocks(set(table[first:]))  # the later ones were computed from it
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        # The V1 runner is sent a request's tokens again only if it missed the last step.
        getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)
        setattr(request, _REJECTED, True)
        interventions.count(FIX)


def _decline(offer: tuple[int | None, bool], _connector: Any, request: Any, *_: Any) -> Any:
    """Or a load that always fails would be tried for ever."""
    return (0, False) if offer[0] and getattr(request, _REJECTED, False) else None
