"""Finds the buffers of an SGLang pool that HiCache's host tier has no copy of.

It goes by the tensors that the host pools hold, since the pool's own list may be what is wrong.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import torch

from infersan.fixes.gating.sglang_pools import LayerBuffers

_DEPTH = 5


def left_out(group: Any, containers: Sequence[LayerBuffers]) -> set[str] | None:
    """The names of those containers, or None if it cannot be told. Call it outside a load's hooks.

    Only what lies beside the anchor's buffers, and is addressed like them, must be restored with
    them. Another inner pool, such as a window's, may be rebuilt instead.
    """
    held = {container.name: _storages(_buffers(container)) for container in containers}
    every = set().union(*held.values())
    copied = [_storages(vars(entry.host_pool)) & every for entry in group.entries]
    if not all(copied):  # a host pool that has bare addresses, or leaves the copy to another rank
        return None
    known, pool = set().union(*copied), group.anchor_entry.device_pool
    helpers = [m for m in vars(pool).values() if not hasattr(m, "layer_transfer_counter")]
    return {
        container.name
        for container in containers
        if any(container.holder is holder for holder in (pool, *helpers))
        and known.isdisjoint(held[container.name])
        and _holds_tokens(_buffers(container), pool)
    }


def _buffers(container: LayerBuffers) -> Any:
    return (
        container.holder[container.key]
        if isinstance(container.key, int)
        else vars(container.holder)[container.key]
    )


def _holds_tokens(buffers: Any, pool: Any) -> bool:
    """With a row for each slot or page. Scratch is one tensor, which all layers share."""
    tensors = [tensor for tensor in _tensors(buffers) if tensor.numel()]
    pages = pool.size // pool.page_size
    return len({tensor.data_ptr() for tensor in tensors}) > 1 and all(
        any(pages * rows <= len(tensor) <= (pages + 2) * rows for rows in (1, pool.page_size))
        for tensor in tensors
    )


def _storages(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(value) if tensor.numel()}


def _tensors(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict | msgspec.Struct):
        if isinstance(value, msgspec.Struct):
            value = msgspec.structs.astuple(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth - 1)
