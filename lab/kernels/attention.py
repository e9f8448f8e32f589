"""Paged attention. Caches are [block, kv_head, offset, head_dim]."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lab.kernels.operators import supply


def register() -> None:
    supply(get_scheduler_metadata, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache)
    supply(compute_slot_mapping_kernel_impl)


def get_scheduler_metadata(*_: object) -> None:
    """Splits work between the compiled kernel's threads; a plain loop needs no plan."""


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, table: Tensor, slots: Tensor, size: int
) -> None:
    """For the scratch cache of an encoder-only model."""
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    slots[: len(rows)] = table[rows, positions // size] * size + positions % size


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *_: object
) -> None:
    real = (slots >= 0).nonzero().flatten()  # slot -1 is padding
    slots, size = slots[real], k_cache.shape[2]
    k_cache[slots // size, :, slots % size] = key[real]
    v_cache[slots // size, :, slots % size] = value[real]


def cpu_attention_with_kv_cache(
    query: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    table: Tensor,
    softcap: float,
    _metadata: object,
    sinks: Tensor | None,
    dynamic_causal: Tensor | None = None,
    *_: object,
) -> None:
    if softcap or any(x is not None for x in (alibi, sinks, dynamic_causal)):
        raise NotImplementedError("the lab has no softcap, ALiBi, sinks or per-request causality")
    edges, size = starts.tolist(), k_cache.shape[2]
    rows = zip(edges, edges[1:], seq_lens.tolist(), strict=False)
    for row, (start, end, length) in enumerate(rows):
        if start == end:
            continue
        first = length - (end - start)
        # Blocks behind the window may have been freed, so they are not even gathered.
        positions = torch.arange(max(0, first - window + 1) if window > 0 else 0, length)
        blocks, offsets = table[row, positions // size].long(), positions % size
        distance = torch.arange(first, length)[:, None] - positions
        mask = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
        if window > 0:
            mask &= distance.abs() < window
        qkv = query[start:end], k_cache[blocks, :, offsets], v_cache[blocks, :, offsets]
        out[start:end] = scaled_dot_product_attention(
            *(x.transpose(0, 1)[None] for x in qkv), mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
