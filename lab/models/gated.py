"""The tiny models with gated recurrent layers: Qwen3-Next (GDN) and Bailing (linear attention).

transformers lacks Bailing, so importing this module gives it one, without experts or MLA layers.
It attends over the whole sequence at once, so it shares no notion of state with the engine.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

CONFIGS: dict[str, dict[str, Any]] = {
    "gdn": {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "num_experts": 0,
        "mlp_only_layers": [0, 1],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "linear": {
        "model_type": "bailing_hybrid",
        "head_dim": 64,  # the least that vLLM's prefill accepts
        "layer_group_size": 3,  # every third layer would be MLA
        "num_experts": 1,
        "linear_rope": False,
        "use_bias": False,
        "use_qkv_bias": False,
        "rms_norm_eps": 1e-5,
    },
}


def lengthen_memory(network: nn.Module) -> None:
    """As transformers initialises it, GDN forgets within a token, which would hide corruption."""
    for name, parameter in network.named_parameters():
        if name.endswith("linear_attn.A_log"):
            parameter.data = torch.linspace(-5, -3, len(parameter))


class BailingConfig(transformers.PreTrainedConfig):
    model_type = "bailing_hybrid"


class _Attention(nn.Module):
    def __init__(self, config: BailingConfig, layer: int) -> None:
        super().__init__()
        self.heads, self.size = config.num_attention_heads, config.head_dim
        self.steepness = 1 - layer / (config.num_hidden_layers - 1) + 1e-5
        inner = self.heads * self.size
        self.query_key_value = nn.Linear(config.hidden_size, 3 * inner, bias=False)
        self.g_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.g_norm = nn.RMSNorm(inner, config.rms_norm_eps)
        self.dense = nn.Linear(inner, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.query_key_value(x).unflatten(-1, (3, self.heads, self.size)).unbind(2)
        slopes = self.steepness * 2 ** (-8 * torch.arange(1, self.heads + 1) / self.heads)
        positions = torch.arange(x.shape[1])
        decay = (-slopes[:, None, None] * (positions[:, None] - positions).abs()).exp().tril()
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * decay * self.size**-0.5
        y = torch.einsum("bhij,bjhd->bihd", scores, v).flatten(2)
        return self.dense(self.g_norm(y) * self.g_proj(x).sigmoid())


class _Layer(nn.Module):
    def __init__(self, config: BailingConfig, layer: int) -> None:
        super().__init__()
        outer, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm = nn.RMSNorm(outer, config.rms_norm_eps)
        self.attention = _Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(outer, config.rms_norm_eps)
        self.mlp = nn.Module()
        self.mlp.gate_proj = nn.Linear(outer, inner, bias=False)
        self.mlp.up_proj = nn.Linear(outer, inner, bias=False)
        self.mlp.down_proj = nn.Linear(inner, outer, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.input_layernorm(x))
        y = self.post_attention_layernorm(x)
        gate = nn.functional.silu(self.mlp.gate_proj(y))
        return x + self.mlp.down_proj(gate * self.mlp.up_proj(y))


class BailingMoeV2_5ForCausalLM(transformers.PreTrainedModel):
    """vLLM picks its implementation by the name of this class."""

    config_class = BailingConfig

    def __init__(self, config: BailingConfig) -> None:
        super().__init__(config)
        self.model = nn.Module()
        self.model.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        layers = (_Layer(config, n) for n in range(config.num_hidden_layers))
        self.model.layers = nn.Sequential(*layers)
        self.model.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids: Tensor, **_: object) -> CausalLMOutput:
        hidden = self.model.layers(self.model.word_embeddings(input_ids))
        return CausalLMOutput(logits=self.lm_head(self.model.norm(hidden)))


transformers.AutoConfig.register(BailingConfig.model_type, BailingConfig)
transformers.AutoModelForCausalLM.register(BailingConfig, BailingMoeV2_5ForCausalLM)
