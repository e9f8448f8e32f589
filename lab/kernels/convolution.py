"""The decode step of the short convolution, which vLLM's CPU code runs without speculation."""

from itertools import pairwise
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn.functional import silu

from lab.kernels.operators import supply

_LAYERS = "vllm.model_executor.layers.mamba"


def register() -> None:
    supply(causal_conv1d_update_cpu_vec)
    wrapt.register_post_import_hook(_keep_accepted_tokens, f"{_LAYERS}.mamba_mixer2")
    wrapt.register_post_import_hook(_keep_accepted_tokens, f"{_LAYERS}.short_conv")
    wrapt.register_post_import_hook(_run_as_on_gpu, f"{_LAYERS}.short_conv")


def causal_conv1d_update(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    null_block_id: int = 0,
    **options: Any,
) -> Tensor:
    """`x` is [token, dim] and `states` [slot, dim, position]; a row uses its first slot only.

    Under speculation the slot keeps every new token, and the next step starts reading it at
    position `accepted - 1`.
    """
    if options.get("initial_state_idx") is not None:
        raise NotImplementedError('the lab has no mamba_cache_mode="all"')
    slots = torch.arange(len(x)) if conv_state_indices is None else conv_state_indices
    slots = slots.reshape(len(slots), -1)[:, 0]
    edges = range(len(x) + 1) if query_start_loc is None else query_start_loc.tolist()
    width, out = weight.shape[1], x.clone()
    for row, (start, end) in enumerate(pairwise(edges)):
        if slots[row] == null_block_id or start == end:
            continue
        state = states[slots[row]]
        offset = 0 if num_accepted_tokens is None else int(num_accepted_tokens[row]) - 1
        window = torch.cat([state[:, offset : offset + width - 1], x[start:end].T.to(state)], -1)
        kept = window[:, end - start :] if num_accepted_tokens is None else window[:, 1:]
        state[:, : kept.shape[1]] = kept
        y = (window.unfold(1, width, 1) * weight[:, None]).sum(-1).T + (0 if bias is None else bias)
        out[start:end] = silu(y) if activation else y
    return out


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    starts: Tensor | None,
    null: int,
) -> Tensor:
    return causal_conv1d_update(x, states, weight, bias, activation, slots, None, starts, null)


def _keep_accepted_tokens(layer: Any) -> None:
    """vLLM's CPU wrapper drops `num_accepted_tokens` on the way to the operator."""
    layer.causal_conv1d_update = causal_conv1d_update


def _run_as_on_gpu(layer: Any) -> None:
    """The layer's CPU path has neither speculation nor checkpoints inside a chunk."""
    layer.ShortConv.forward_native = layer.ShortConv.forward_cuda
    if "get_cache_checkpoint_alignment" in vars(layer.ShortConv):
        layer.ShortConv.get_cache_checkpoint_alignment = lambda _: 1
