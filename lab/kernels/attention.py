"""Paged attention. Caches are [block, kv_head, offset, head_dim]."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lab.kernels.operators import supply


def register() -> None:
    supply(get_scheduler_metadata, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache)
    supply(compute_slot_mapping_kernel_impl, mla_decode_kvcache)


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
    if dynamic_causal is not None:
        raise NotImplementedError("the lab has no per-request causality")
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
        if softcap or alibi is not None or sinks is not None:
            out[start:end] = _attend(*qkv, mask, distance, scale, softcap, alibi, sinks)
            continue
        out[start:end] = scaled_dot_product_attention(
            *(x.transpose(0, 1)[None] for x in qkv), mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    distance: Tensor,
    scale: float,
    softcap: float,
    alibi: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """With what torch's fused attention lacks."""
    group = query.shape[1] // key.shape[1]
    key, value = (x.float().repeat_interleave(group, 1) for x in (key, value))
    scores = scale * torch.einsum("qhd,khd->hqk", query.float(), key)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi is not None:
        scores -= alibi[:, None, None] * distance
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), value)


def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, table: Tensor, seq_lens: Tensor
) -> None:
    """This cache is [block, offset, latent]. A latent is the key, and its start is the value."""
    for row, length in enumerate(seq_lens.tolist()):
        blocks = table[row, : -(-length // cache.shape[1])].long()
        latents = cache[blocks].flatten(0, 1)[:length].float()
        shares = (scale * query[row].float() @ latents.T).softmax(-1)
        out[row] = shares @ latents[:, : out.shape[-1]]
