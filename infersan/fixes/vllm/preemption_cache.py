"""Takes blocks out of the prefix cache when the step that would have written them is withdrawn.

vLLM publishes a block when it allocates it. Under the priority policy, a later request of the
same step can then preempt the block's owner.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="preemption-cache",
    defect="Priority preemption leaves blocks that no step wrote in the prefix cache",
    cost="One pass over the request's blocks at each preemption",
    cures=(
        ("kv.written", "a block that a preempted request never wrote"),
        ("state.continuity", "a state that a preempted request never saved"),
    ),
)


def present() -> bool:
    # In the third step "low" takes the last two blocks, then "high" preempts it and reuses one.
    with probing.scheduler(blocks=9, chunk=2 * BLOCK) as scheduler:
        low = probing.add(scheduler, "low", [1] * 7 * BLOCK, priority=1)
        # 0.35 does not chunk a request that is alone.
        probing.add(scheduler, "other", [2] * BLOCK, priority=0)
        outputs = [scheduler.schedule()]
        probing.add(scheduler, "high", [3] * 3 * BLOCK, priority=0)
        outputs += [scheduler.schedule(), scheduler.schedule()]
        probing.require(low.num_preemptions, "caused no preemption")
        dispatched: int = sum(output.num_scheduled_tokens.get("low", 0) for output in outputs)
        return probing.cached_tokens(scheduler, low) > dispatched


def hooks() -> list[Hook]:
    return [Hook(Scheduler, "_preempt_request", before=_evict_unwritten)]


def _evict_unwritten(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    # The count advances only once a step is final. Steps in flight are included, rightly: they run
    # whatever becomes of the request, and ahead of any step that could hit their blocks.
    written = request.num_computed_tokens
    has_evicted = False
    for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
        # A hash's own length also places partial blocks and recurrent checkpoints.
        unwritten = {
            block.block_id
            for block in manager.req_to_blocks.get(request.request_id, ())
            if (block.block_hash_num_tokens or 0) > written
        }
        manager.block_pool.evict_blocks(unwritten)
        has_evicted |= bool(unwritten)
    if has_evicted:
        interventions.count(FIX)
