"""Reads the copies that a step orders between the cache and a store of the engine's own."""

from collections.abc import Callable
from typing import Any

from infersan.events import BlockId

# By exact class: its store dies with the engine, has no other writer and keeps every bit.
_PRIVATE = "SimpleCPUOffloadConnector"
_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
_Copies = tuple[dict[int, BlockId], dict[BlockId, int]]  # saved, by slot; and loaded, from slots


def is_followed(scheduler: Any) -> bool:
    """A drafter may write to a full block while it is copied, and not every release marks the
    layers that are a drafter's."""
    speculation = scheduler.vllm_config.speculative_config
    has_drafter = speculation and speculation.method not in _WITHOUT_KV
    return type(scheduler.connector).__name__ == _PRIVATE and not has_drafter


def copies_of(scheduler: Any) -> Callable[[Any], _Copies] | None:
    """Reads a step's metadata, for a store that is private and has one slot for a block."""
    connector, config = scheduler.connector, scheduler.vllm_config
    if type(connector).__name__ == _PRIVATE:
        return _simple_copies
    inner: Any = getattr(connector, "connector_scheduler", None)
    if type(connector).__name__ != "OffloadingConnector":
        return None
    # Ranks that hold the same heads may share one copy of them.
    heads = 1 if config.model_config.use_mla else config.model_config.get_total_num_kv_heads()
    is_private = type(inner.manager).__name__ == "CPUOffloadingManager"
    is_private &= config.parallel_config.tensor_parallel_size <= heads
    return _job_copies if is_private and inner.config.blocks_per_chunk == 1 else None


def _simple_copies(orders: Any) -> _Copies:
    return dict(zip(orders.store_cpu_blocks, orders.store_gpu_blocks, strict=True)), loaded(orders)


def _job_copies(orders: Any) -> _Copies:
    def by_destination(jobs: Any) -> dict[int, int]:
        """Where the ends do not pair off, the source is not known."""
        sources: dict[int, int] = {}
        for job in jobs.values():
            to, source = [*map(int, job.dst_spec.block_ids)], [*map(int, job.src_spec.block_ids)]
            sources.update(
                zip(to, source if len(source) == len(to) else [-1] * len(to), strict=True)
            )
        return sources

    return by_destination(orders.store_jobs), by_destination(orders.load_jobs)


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
