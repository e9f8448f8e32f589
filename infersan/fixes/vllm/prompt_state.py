"""Keeps a recurrent state from being cached as that of a prompt once a decode will change it.

Before a request's first decode, vLLM copies the state of its prompt and moves the cache entry to
the copy. Under async scheduling that step is scheduled while the request still has only its prompt,
so vLLM caches the running block again under the same hash.
"""

from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import RequestStatus

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="prompt-state",
    defect="A recurrent state stays cached as that of a whole prompt after a decode has changed it",
    cost="A few comparisons whenever a partial block is cached",
    cures=(("state.continuity", "a prompt's state that a decode has changed"),),
)
_UNIT = BLOCK // 4
_RECURRENT = "_infersan_recurrent_groups"


def present() -> bool:
    with probing.scheduler(layers=("FullAttention", "Mamba"), unit=_UNIT, runs_ahead=True) as own:
        request = probing.add(own, "whole", range(2 * _UNIT), answer=8)
        while request.num_computed_tokens <= request.num_prompt_tokens:
            probing.require(own.schedule().num_scheduled_tokens, "got no decode scheduled ahead")
        running = own.kv_cache_manager.get_blocks("whole").blocks[1][-1]
        return running.block_hash is not None


def hooks() -> list[Hook]:
    return [
        Hook(MambaManager, "__init__", after=_note_group),
        Hook(BlockPool, "cache_partial_block", before=_skip_running_state),
    ]


def _note_group(_result: None, manager: Any, *_: Any, **__: Any) -> None:
    vars(manager.block_pool).setdefault(_RECURRENT, set()).add(manager.kv_cache_group_id)


def _skip_running_state(pool: Any, *_: Any, **entry: Any) -> dict[str, Any] | None:
    if entry.get("kv_cache_group_id") not in getattr(pool, _RECURRENT, ()):
        return None
    request, length = entry["request"], entry["num_tokens"]
    is_late = request.status == RequestStatus.RUNNING and request.num_computed_tokens >= length
    is_checkpoint = entry.get("replace_existing_hashes")  # a block apart, which no decode changes
    if is_late and not is_checkpoint and entry["block"].block_hash_num_tokens != length:
        interventions.count(FIX, per=request)
        return {"block": pool.null_block}  # which vLLM never caches
    return None
