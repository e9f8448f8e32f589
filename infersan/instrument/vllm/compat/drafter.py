"""Reads which cache group's block table the V1 runner hands to a drafter that keeps KV.

The V2 runner hands over every group's, and each layer takes its own.
"""

from collections.abc import Iterable
from typing import Any

from infersan.events.drafters import Drafting
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.patches import undo


def follow(reader: RunnerReader, guard: Guard) -> None:
    """The runner's choice depends on no step, so the hook comes off once it has seen no harm."""
    runner, rank = reader.runner, reader.rank
    drafter = getattr(runner, "drafter", None)
    layers = compat.draft_layers(drafter)
    if drafter is None or not layers:
        return

    def check(*_: Any, common_attn_metadata: Any, **__: Any) -> None:
        if patches[0].is_applied:
            if drafting := _read(runner, layers, common_attn_metadata.block_table_tensor):
                rank.send(drafting)
            if not (drafting and drafting.overwritten):
                undo(patches)

    patches = table.DRAFTER.patch(drafter, guard.before(check))


def _read(runner: Any, layers: set[str], handed: Any) -> Drafting | None:
    """None for a table that is a copy, which says nothing of its group."""
    batch, groups = runner.input_batch, runner.kv_cache_config.kv_cache_groups
    addresses = [each.block_table.gpu.data_ptr() for each in batch.block_table.block_tables]
    own = {g for g, group in enumerate(groups) if layers.intersection(group.layer_names)}
    # A layer that reads another's KV belongs to that one's group.
    own.update(group.kv_cache_group_id for group in runner.drafter.draft_attn_groups)
    if not own or handed.data_ptr() not in addresses:
        return None
    given, overwritten = addresses.index(handed.data_ptr()), []
    if given not in own:
        modules = runner.vllm_config.compilation_config.static_forward_context
        written = [span for name in layers for span in _first_block(modules[name])]
        overwritten = [
            name
            for name in groups[given].layer_names
            if any(a < d and c < b for a, b in _first_block(modules[name]) for c, d in written)
        ]
    return Drafting([*batch.req_ids], sorted(own), given, overwritten)


def _first_block(layer: Any) -> Iterable[tuple[int, int]]:
    """Its ranges of addresses. Groups share memory, and keep apart only by their block ids."""
    cache = layer.kv_cache
    for tensor in cache if isinstance(cache, tuple | list) else [cache]:
        if tensor.numel():
            dims = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
            size = (1 + sum((length - 1) * stride for length, stride in dims)) * tensor.itemsize
            yield tensor.data_ptr(), tensor.data_ptr() + size
