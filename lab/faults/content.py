"""Wrong bytes in the cache, under bookkeeping that is right. `LAB_FAULT_RANK` picks a rank."""

import os
from collections.abc import Callable
from typing import Any

import torch

from lab.faults import named, patch

Damage = Callable[[Any, int], None]  # of a worker and a block
_tables: dict[str, Any] = {}


def flip_bit(worker: Any, block: int) -> None:
    """The lowest of one value, in the last layer."""
    first = worker.model_runner.kv_caches[-1][block, 0, 0, :1]
    first.view(torch.uint8)[:1].bitwise_xor_(1)


def overwrite(worker: Any, block: int) -> None:
    """With the next block's finite values, in every layer."""
    for cache in worker.model_runner.kv_caches:
        cache[block].copy_(cache[block + 1])


def blank(worker: Any, block: int) -> None:
    for cache in worker.model_runner.kv_caches:
        cache[block].zero_()


def strike(worker: Any, damage: Damage, name: str, column: int = 0) -> None:
    """At a block of a request that `install` has seen."""
    if os.environ.get("LAB_FAULT_RANK", str(worker.rank)) == str(worker.rank):
        with torch.inference_mode():
            damage(worker, _tables[named(_tables, name)][0][column])


def install(damage: Damage | None = None, position: int = 0, column: int = 0) -> None:
    """Call before the engine starts. `damage` strikes the victim once, at that position."""
    pending = [damage] if damage else []

    @patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
    def _(execute: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        cached = args[0].scheduled_cached_reqs
        for new in args[0].scheduled_new_reqs:
            _tables[new.req_id] = [[*table] for table in new.block_ids]
        for request, start, tables in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            for table, blocks in zip(_tables.get(request, ()), tables or (), strict=False):
                table += blocks
            if pending and "victim" in request and start >= position:
                strike(worker, pending.pop(), request, column)
        return execute(*args, **kwargs)


def stop_storing(worker: Any, layer: str = "") -> None:
    """The layers with this in their names no longer store keys and values."""
    for name, module in worker.vllm_config.compilation_config.static_forward_context.items():
        if layer in name:
            module.impl.do_kv_cache_update = lambda *_, **__: None
