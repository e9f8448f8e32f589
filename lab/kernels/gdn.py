"""Gated DeltaNet, through the layer code that a GPU runs.

The one-token and speculative state updates are vLLM's own Triton kernels, interpreted.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

_NULL_SLOT = 0


def register() -> None:
    """Waits for the first such layer, so that other models do not pay for importing its kernels."""
    from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

    original = GatedDeltaNetAttention.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        _take_gpu_path()
        _allow_dense_model()
        _look_up_exp_late()
        original(self, *args, **kwargs)

    GatedDeltaNetAttention.__init__ = initialise


def _take_gpu_path() -> None:
    """vLLM's CPU path reads the metadata with code of its own, which says nothing about a GPU."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as module

    layer = module.QwenGatedDeltaNetAttention
    layer.forward_cpu = layer.forward_cuda
    layer._warmup_prefill_kernels = lambda *_: None  # only tunes GPU launch sizes
    module.fla_chunk_gated_delta_rule = _scan
    module.causal_conv1d_update = _convolve
    module.gather_initial_states = _gather
    module.scatter_states = _scatter


def _allow_dense_model() -> None:
    """Qwen3-Next refuses to start without experts to count, and the lab has no kernels for them."""
    from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM

    Qwen3NextForCausalLM.set_moe_parameters = lambda _: None


def _look_up_exp_late() -> None:
    """The decode kernel binds `tl.exp` at import, before the interpreter has replaced it."""
    from triton import language
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent

    fused_recurrent.exp = lambda x: language.exp(x)


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """Inputs are [1, token, head, ...] and states are [row, head, value, key]."""
    if use_qk_l2norm_in_kernel:
        q, k = (m * (m.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for m in (q, k))
    q, k = (m[0].float().repeat_interleave(v.shape[2] // m.shape[2], 1)[:, :, None] for m in (q, k))
    out, states = torch.empty_like(v), initial_state.to(torch.float32, copy=True)
    for row, state in enumerate(states):
        for t in range(cu_seqlens[row], cu_seqlens[row + 1]):
            state *= g[0, t, :, None, None].exp()
            error = v[0, t] - (state * k[t]).sum(-1)
            state += (beta[0, t, :, None] * error)[..., None] * k[t]
            out[0, t] = (state * q[t]).sum(-1) * q.shape[-1] ** -0.5
    return out, states


def _convolve(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    **_: object,
) -> Tensor:
    """A slot keeps the inputs of every draft; the accepted count says where history ends."""
    out, width = x.clone(), weight.shape[1]
    starts = range(len(x) + 1) if query_start_loc is None else query_start_loc.tolist()
    for row, slot in enumerate(conv_state_indices.tolist()):
        span = slice(starts[row], starts[row + 1])
        if slot == _NULL_SLOT or span.start == span.stop:
            continue
        first = 0 if num_accepted_tokens is None else int(num_accepted_tokens[row]) - 1
        inputs = torch.cat([states[slot, :, first : first + width - 1], x[span].T], 1)
        states[slot, :, : inputs.shape[1] - 1] = inputs[:, 1:]
        y = (inputs.unfold(1, width, 1) * weight[:, None]).sum(-1).T + (0 if bias is None else bias)
        out[span] = silu(y) if activation else y
    return out


def _gather(states: Tensor, slots: Tensor, has_initial_state: Tensor) -> Tensor:
    return torch.where(has_initial_state[:, None, None, None], states[slots], 0)


def _scatter(states: Tensor, new: Tensor, slots: Tensor) -> None:
    states[slots] = new.to(states.dtype)
