"""The mixture-of-experts kernel, for the experts that this rank holds."""

from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn.functional import gelu, linear, silu


def register() -> None:
    # Dense models never import it, and need not wait for it.
    @wrapt.when_imported("vllm.model_executor.layers.fused_moe.experts.cpu_moe")
    def _(module: Any) -> None:
        module.CPUUnquantizedExperts.process_weights_after_loading = _keep_layout
        module.CPUUnquantizedExperts.apply = _apply


def _keep_layout(*_: Any) -> None:
    """The compiled kernel wants its weights packed."""


def _apply(
    experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **__: Any,
) -> None:
    held = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    if apply_router_weight_on_input:  # which the caller has done
        topk_weights = torch.ones_like(topk_weights)
    total = torch.zeros_like(hidden_states)
    for expert, (first, second) in enumerate(zip(w1, w2, strict=True)):
        biases = [its if its is None else its[expert] for its in (experts.w1_bias, experts.w2_bias)]
        inner = _activate(activation.value, linear(hidden_states, first, biases[0]))
        share = (topk_weights * (held == expert)).sum(-1, keepdim=True)
        total += share * linear(inner, second, biases[1])
    output.copy_(total)


def _activate(name: str, x: Tensor) -> Tensor:
    if name == "relu2_no_mul":
        return x.relu().square()
    if name == "swigluoai":  # gpt-oss's, whose gates and values alternate
        gate, up = x[..., 0::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
        return silu(1.702 * gate) / 1.702 * (1 + up)
    gate, up = x.chunk(2, -1)
    if name == "silu":
        return silu(gate) * up
    return gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name]) * up
