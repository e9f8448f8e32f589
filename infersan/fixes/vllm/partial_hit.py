"""Holds a request back for a step when its hit ends inside a block that this step fills.

Such a hit gets a private copy of the block. The worker makes all of a step's copies at once and
before the model runs, so the copy would be of whatever the block held before.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="partial-hit",
    defect="A hit that ends inside a block copies the block before the same step has filled it",
    cost="One pass over the running requests at such a hit; the request may wait one step",
    cures=(("kv.written", "a block copied before it is filled"),),
)
_UNIT = BLOCK // 4


def present() -> bool:
    text = range(2 * BLOCK + _UNIT + 1)
    with probing.scheduler(layers=("FullAttention", "Mamba"), unit=_UNIT) as scheduler:
        probing.add(scheduler, "first", text[: 2 * _UNIT + 1])
        probing.complete(scheduler, scheduler.schedule())
        probing.complete(scheduler, scheduler.schedule(), 1)
        for name in ("neighbour", "victim"):
            probing.add(scheduler, name, text)
        copies = scheduler.schedule().kv_cache_block_copies or ()
        probing.require(copies, "got no hit that ends inside a block")
        filled = {copy.dst_block_id for copy in copies}
        return any(copy.src_block_id in filled for copy in copies)


def hooks() -> list[Hook]:
    return [Hook(Scheduler, "_get_local_prefix_cache_hit", after=_wait_for_source)]


def _wait_for_source(hit: tuple[Any, ...], scheduler: Any, *_: Any, **__: Any) -> Any:
    blocks, length = hit[:2]
    cache = scheduler.kv_cache_manager
    groups = [
        (manager, found)
        for manager, found in zip(
            cache.coordinator.single_type_managers, blocks.blocks, strict=True
        )
        if found
    ]
    if not any(
        length % manager.block_size and _is_filled_now(scheduler, manager, found, length)
        for manager, found in groups
    ):
        return None
    interventions.count(FIX)
    for manager, found in groups:
        # vLLM admits no request in a step that has published the recurrent state it resumes from.
        if hasattr(manager, "cached_blocks_this_step") and found[-1].block_hash is not None:
            manager.cached_blocks_this_step.add(found[-1].block_hash)
            return None
    return cache.empty_kv_cache_blocks, 0, 0, False


def _is_filled_now(scheduler: Any, manager: Any, found: Any, length: int) -> bool:
    source, column = found[-1], len(found) - 1
    if not source.ref_cnt:
        return False
    if any(target is source for _, target in manager._pending_cow_copies):
        return True
    # A request's count advances only once its step is final.
    return any(
        holder.num_computed_tokens < length
        and any(b is source for b in manager.req_to_blocks[holder.request_id][column : column + 1])
        for holder in scheduler.running
    )
