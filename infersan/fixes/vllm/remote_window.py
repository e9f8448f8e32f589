"""Declines a load of a whole prompt that would leave its last token without part of its window.

vLLM keeps the blocks that the first new token attends to, and once they have arrived goes back to
compute the last token of the prompt, whose window starts one position earlier. This is a fallback:
the sender has freed that position's block too, or never stored it.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK, WINDOW

FIX = Fix(
    name="remote-window",
    defect="After a whole prompt is loaded, its last token reads a block that the window has freed",
    cost="A fallback: a prompt of such a length, one in every block size, is computed, not loaded",
    cures=(("kv.written", "a loaded window that is one block short"),),
)
_SHORT = "_infersan_window_falls_short"


def present() -> bool:
    with probing.scheduler(layers=("SlidingWindow",)) as scheduler:
        scheduler.connector = probing.Connector()
        probing.add(scheduler, "loaded", [1] * (BLOCK + WINDOW - 1))
        if not (step := scheduler.schedule()).num_scheduled_tokens:
            scheduler.finished_recving_kv_req_ids.add("loaded")
            step = scheduler.schedule()
        row = step.scheduled_new_reqs[0]
        first_read = max(0, row.num_computed_tokens - WINDOW + 1)
        null = scheduler.kv_cache_manager.block_pool.null_block.block_id
        return bool(row.block_ids[0][first_read // BLOCK] == null)


def hooks() -> list[Hook]:
    return [Hook(Scheduler, "_get_local_prefix_cache_hit", before=_measure, finds=_connector)]


def _connector(scheduler: Any, *_: Any, **__: Any) -> list[Hook]:
    if scheduler.connector is None:
        return []
    return [Hook(type(scheduler.connector), "get_num_new_matched_tokens", after=_decline)]


def _measure(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    if scheduler.connector is None:
        return
    end = request.num_tokens
    short = any(
        manager.get_num_skipped_tokens(end) // manager.block_size
        > manager.get_num_skipped_tokens(end - 1) // manager.block_size
        for manager in scheduler.kv_cache_manager.coordinator.single_type_managers
        if not isinstance(manager, MambaManager)  # a recurrent state has no window
    )
    setattr(request, _SHORT, short)


def _decline(offer: tuple[int | None, bool], _connector: Any, request: Any, local: int) -> Any:
    if offer[0] and getattr(request, _SHORT, False) and local + offer[0] >= request.num_tokens:
        interventions.count(FIX, per=request)
        return 0, False
    return None
