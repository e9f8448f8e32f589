"""Keeps the output of a step in flight from a new request that has a finished request's id.

vLLM finds the request for each row of a step's output by its id alone.
"""

from collections import deque
from typing import Any

from vllm.v1.engine.core import EngineCore

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing

FIX = Fix(
    name="id-reuse",
    defect="A step in flight gives its token to a new request that has a finished request's id",
    cost="One lookup in each step in flight, at each arrival",
    cures=(
        ("step.inputs", "tokens sent to a request that sampled none"),
        ("spec.rollback", "tokens sent to a request that sampled none"),
    ),
)


def present() -> bool:
    with probing.scheduler(runs_ahead=True) as scheduler:
        core = probing.blank(EngineCore, scheduler=scheduler, batch_queue=deque())
        core.add_request(probing.request("twice", [1, 2]))
        step = scheduler.schedule()
        core.batch_queue.append((None, step, None))
        core.abort_requests(["twice"])
        core.add_request(probing.request("twice", [3, 4]))
        scheduler.schedule()
        return bool(probing.complete(scheduler, step, 5))


def hooks() -> list[Hook]:
    return [Hook(EngineCore, "add_request", before=_disown_steps_in_flight)]


def _disown_steps_in_flight(core: Any, request: Any, *_: Any, **__: Any) -> None:
    name = request.request_id
    if name in core.scheduler.requests:  # more input for a streaming session
        return
    if stale := sum(entry[1].num_scheduled_tokens.get(name, 0) for entry in core.batch_queue or ()):
        # What vLLM sets to drop the output of a request that a cache reset has preempted.
        request.num_in_flight_tokens = request.num_stale_output_tokens = stale
        request.drop_stale_output = True
        interventions.count(FIX)
