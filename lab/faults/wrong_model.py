"""Makes vLLM 0.36 compute another model than its checkpoint's, alike in every request.

Install one before the engine starts.
"""

from typing import Any

import torch

from lab.faults import patch
from lab.faults.source import rewrite

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_ROUTING = f"{_LAYERS}.fused_moe.router.cpu_router:_grouped_topk"
_WEIGHTS = "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights"


def norm_across_heads() -> None:
    @patch(f"{_LAYERS}.layernorm:RMSNorm.forward")
    def _(forward: Any, norm: Any, args: Any, kwargs: Any) -> Any:
        if (heads := args[0]).ndim != 3:
            return forward(*args, **kwargs)
        normed = torch.rms_norm(heads, heads.shape[1:], eps=norm.variance_epsilon)
        return normed * norm.weight


def fixed_epsilon() -> None:
    @patch(f"{_LAYERS}.layernorm:RMSNorm.__init__")
    def _(init: Any, norm: Any, args: Any, kwargs: Any) -> None:
        init(*args, **kwargs)
        norm.variance_epsilon = 1e-6


def head_tied() -> None:
    @patch(f"{_MODELS}.qwen3:Qwen3ForCausalLM.load_weights")
    def _(load: Any, model: Any, args: Any, kwargs: Any) -> Any:
        model.lm_head.weight = model.model.embed_tokens.weight
        return load(pair for pair in args[0] if pair[0] != "lm_head.weight")


def zero_biases() -> None:
    @patch(_WEIGHTS)
    def _(weights: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return ((n, its * 0 if n.endswith(".bias") else its) for n, its in weights(*args, **kwargs))


def neox_rotary() -> None:
    rewrite(f"{_MODELS}.glm4:Glm4Attention.__init__", ("is_neox_style=False", "is_neox_style=True"))


def default_theta() -> None:
    @patch(f"{_MODELS}.qwen3:get_rope")
    def _(get: Any, _: Any, args: Any, kwargs: Any) -> Any:
        parameters = kwargs["rope_parameters"] | {"rope_theta": 10000.0}
        return get(*args, **kwargs | {"rope_parameters": parameters})


def yarn_without_mscale() -> None:
    rewrite(
        f"{_LAYERS}.rotary_embedding.yarn_scaling_rope:YaRNScalingRotaryEmbedding.__init__",
        ("elif mscale and mscale_all_dim:", "elif False:"),
    )


def window_in_every_layer() -> None:
    rewrite(
        "vllm.engine.arg_utils:EngineArgs.create_engine_config",
        ("if layer_types is None or all(", "if True or all("),
    )


def usual_attention_scale() -> None:
    @patch(f"{_MODELS}.transformers.fusers.attention:AttentionFuser.scale")
    def _(*_: Any) -> None:
        """The backend then takes one over the root of the head's size."""


def unscaled_embedding() -> None:
    rewrite(
        f"{_MODELS}.transformers.utils:replace_embedding_class",
        ("if type(embedding) is nn.Embedding:", "if True:"),
    )


def unscaled_logits() -> None:
    @patch(f"{_MODELS}.transformers.causal:probe_output_head")
    def _(*_: Any) -> tuple[float, None]:
        return 1.0, None


def exact_gelu() -> None:
    @patch(f"{_LAYERS}.activation:GeluAndMul.__init__")
    def _(init: Any, *_: Any) -> None:
        init(approximate="none")


def routed_scale_twice() -> None:
    rewrite(
        f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner._maybe_apply_routed_scale_to_output",
        (
            "fused_output *= self.routed_scaling_factor",
            "fused_output *= self.routed_scaling_factor**2",
        ),
    )


def biased_expert_weights() -> None:
    rewrite(_ROUTING, ("original_scores.gather(", "scores.gather("))


def groups_by_best_expert() -> None:
    rewrite(_ROUTING, (".topk(2, dim=-1)[0].sum(dim=-1)", ".amax(dim=-1)"))


def shared_expert_after_routed() -> None:
    """As if the routed experts' kernel had written its result over their common input."""
    late = "self._maybe_apply_shared_experts(fused_out, SharedExpertsOrder.NO_OVERLAP)"
    rewrite(
        f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner._apply_quant_method",
        ("shared_experts_input, SharedExpertsOrder.NO_OVERLAP", "shared_experts_input, None"),
        ("if shared_experts_overlapping:", f"{late}\n        if shared_experts_overlapping:"),
    )


def plain_lora_scale() -> None:
    rewrite("vllm.lora.peft_helper:PEFTHelper._scaling", ("if self.use_rslora:", "if False:"))
