"""Ends a prompt's chunks at the blocks of the recurrent state, where another group's are smaller.

A state is saved only at the end of a chunk. vLLM aligns chunks to the smallest group's blocks, so
one can pass the end of a state's block, which is then cached with the state of fewer tokens.
"""

import copy
import weakref
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK
from infersan.patches import Call, Patch, around

FIX = Fix(
    name="state-chunks",
    defect="Chunks follow the smallest group's blocks, so a recurrent state is cached for more "
    "tokens",
    cost="Where a group has smaller blocks than the recurrent state, chunks end at the state's",
    cures=(("state.continuity", "a state cached for more tokens than it holds"),),
)
_HALF = BLOCK // 2  # the smaller group's blocks, which are also what is hashed


def present() -> bool:
    probing.require(_hit_and_state(BLOCK) == (BLOCK, BLOCK), "got no hit on a sound state")
    hit, state = _hit_and_state(smallest=_HALF)
    return hit == BLOCK != state


def _hit_and_state(smallest: int) -> tuple[int, int]:
    """A later request's hit, and where the chunk ended that reached the first block's end."""
    layers = "FullAttention", "Mamba"
    with probing.scheduler(layers=layers, unit=_HALF, smallest=smallest) as scheduler:
        request = probing.add(scheduler, "chunked", [1] * (2 * BLOCK - 1))
        for budget in _HALF, BLOCK:
            scheduler.max_num_scheduled_tokens = budget
            probing.complete(scheduler, scheduler.schedule())
        later = probing.request("later", [1] * (BLOCK + 2), _HALF)
        return probing.cached_tokens(scheduler, later), request.num_computed_tokens


def hooks() -> list[Hook]:
    return [Hook(Scheduler, "__init__", after=_align_to_states)]


def _align_to_states(_result: None, scheduler: Any, *_: Any, **__: Any) -> None:
    if not scheduler.need_mamba_block_aligned_split:
        return
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    sizes = {m.block_size for m in managers if isinstance(m, MambaManager)}
    if len(sizes) != 1 or min(sizes) <= scheduler.cache_config.block_size:
        return
    of_states = copy.copy(scheduler.cache_config)
    (of_states.block_size,) = sizes
    reference = weakref.ref(scheduler)  # an engine that is dropped frees its memory at once

    def split(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        interventions.count_once(FIX)
        live: Any = reference()
        shared, live.cache_config = live.cache_config, of_states
        try:
            return call(*args, **kwargs)
        finally:
            live.cache_config = shared

    Patch(scheduler, "_mamba_block_aligned_split", around(split))
