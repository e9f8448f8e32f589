"""Reads the copies that a step orders between the cache and a store of the engine's own."""

from typing import Any

from infersan.events import BlockId

# By exact class: its store dies with the engine, has no other writer and keeps every bit.
_PRIVATE = "SimpleCPUOffloadConnector"
_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


def is_followed(scheduler: Any) -> bool:
    """A drafter may write to a full block while it is copied, and not every release marks the
    layers that are a drafter's."""
    speculation = scheduler.vllm_config.speculative_config
    has_drafter = speculation and speculation.method not in _WITHOUT_KV
    return type(scheduler.connector).__name__ == _PRIVATE and not has_drafter


def saved(scheduler: Any, orders: Any) -> dict[int, tuple[int | None, BlockId]]:
    """By slot: the cache group, if known, and the block."""
    pool = scheduler.kv_cache_manager.block_pool.blocks
    saves = zip(orders.store_cpu_blocks, orders.store_gpu_blocks, strict=True)
    return {slot: (_group(pool[block]), block) for slot, block in saves}


def loaded(orders: Any) -> dict[BlockId, int]:
    return dict(zip(orders.load_gpu_blocks, orders.load_cpu_blocks, strict=True))


def _group(block: Any) -> int | None:
    from vllm.v1.core.kv_cache_utils import get_group_id

    return None if block.block_hash is None else int(get_group_id(block.block_hash))
