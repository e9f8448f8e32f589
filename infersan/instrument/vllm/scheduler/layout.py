"""Reads the shape of a scheduler's cache, and says what the rules cannot follow in it."""

from typing import Any

from infersan.events import CacheGroup, CacheLayout
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat

_UNBOUNDED = 1 << 30
KV_RULES = ("kv.written", "kv.identity", "kv.ownership")


def read(scheduler: Any, recorder: Recorder) -> CacheLayout:
    cache = scheduler.kv_cache_manager
    pool = cache.block_pool
    replays = bool(getattr(scheduler, "prefix_replay_tokens", 0))
    if replays:
        recorder.not_covered(KV_RULES, "the model replays the end of each prefix hit")
    groups = []
    for manager in cache.coordinator.single_type_managers:
        group = _group(manager) if manager.block_pool is pool and not replays else None
        if group is None and not replays:
            kind = type(manager).__name__
            rules = (*KV_RULES, "state.continuity") if "Mamba" in kind else KV_RULES
            recorder.not_covered(rules, f"cache groups kept by {kind}")
        if group and not _allows_same_step_hits(manager):
            reason = "hits, within the step that fills it, on a window that holds a layer's state"
            recorder.not_covered(["kv.written"], reason)
        groups.append(group or CacheGroup("unknown", manager.block_size))
    if len({group.block_size for group in groups if group.kind == "recurrent"}) > 1:
        recorder.not_covered(["state.continuity"], "recurrent groups of different block sizes")
        groups = [
            CacheGroup("unknown", g.block_size) if g.kind == "recurrent" else g for g in groups
        ]
    if scheduler.connector is not None:
        recorder.not_covered(KV_RULES[:2], "cache hits on blocks that a KV connector loaded")
    return CacheLayout(
        groups=tuple(groups),
        num_blocks=len(pool.blocks),
        null_block=pool.null_block.block_id,
        has_loads=scheduler.connector is not None,
    )


def _allows_same_step_hits(manager: Any) -> bool:
    params = getattr(getattr(manager, "manager_config", None), "params", None)
    return bool(getattr(params, "same_step_hits", True))


def _group(manager: Any) -> CacheGroup | None:
    # By exact class: the subclasses are circular buffers, sinks and tiers, with other rules.
    kind, size = type(manager).__name__, manager.block_size
    if kind == "FullAttentionManager":
        return CacheGroup("full", size)
    if kind == "SlidingWindowManager":
        return CacheGroup("sliding", size, compat.window(manager, "sliding_window"))
    if kind == "MambaManager" and (mode := compat.state_cache_mode(manager)) != "all":
        size = size if mode == "align" else _UNBOUNDED
        # From 0.36 a checkpoint's block is in no table, and the schedule names it.
        is_detached = hasattr(manager, "take_pending_prefill_checkpoints")
        tabled = manager.has_prefill_checkpoint_blocks and not is_detached
        return CacheGroup("recurrent", size, checkpoints=tabled)
    if kind == "ChunkedLocalAttentionManager":
        return CacheGroup("chunked", size, compat.window(manager, "attention_chunk_size"))
    return None
