"""Lightning attention's prefill. Its decode kernels are vLLM's own, interpreted."""

from typing import Any

import torch
from torch import Tensor


def register() -> None:
    """Waits for the first such layer, so that other models do not pay for importing its kernels."""
    from vllm.model_executor.layers.mamba.linear.base import LinearAttention

    original = LinearAttention.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        from vllm.model_executor.layers import lightning_attn

        lightning_attn.lightning_attention_ = _scan
        original(self, *args, **kwargs)

    LinearAttention.__init__ = initialise


def _scan(q: Tensor, k: Tensor, v: Tensor, slope: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs are [1, head, token, dim]. Of the states by block, callers use only the last."""
    out, decay = torch.empty_like(v), (-slope).exp().view(-1, 1, 1)
    for t in range(q.shape[2]):
        state = decay * state + k[:, :, t, :, None] * v[:, :, t, None]
        out[:, :, t] = (q[:, :, t, :, None] * state).sum(-2)
    return out, state[:, :, None]
