"""Four-layer random models of the families that public reports of a wrong model concern."""

from pathlib import Path
from typing import Any

import transformers

from lab import models
from lab.cache import cached
from lab.models import checkpoints

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen2": {},
    "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "mistral": {"sliding_window": None, "rms_norm_eps": 1e-5},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": models.MAX_POSITIONS // 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.0,
        },
    },
    "glm4": {"head_dim": 32},
    "glm4_moe": {
        "head_dim": 32,
        "first_k_dense_replace": 2,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
    },
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": models.WINDOW,
        "layer_types": [_SLIDING, _SLIDING, _SLIDING, _FULL],
    },
    "granite": {"logits_scaling": 9.0, "attention_multiplier": 32**-0.5},
    "gpt_bigcode": {"scale_attn_weights": False, "num_key_value_heads": 1},
}


def tiny(model_type: str) -> str:
    llama = models.tiny("llama")

    def build(folder: Path) -> None:
        checkpoints.write(folder, model_type, num_hidden_layers=4, **_SETTINGS[model_type])
        transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(folder)

    inputs = llama, repr(_SETTINGS[model_type]), Path(checkpoints.__file__).read_text()
    return str(cached(f"family-{model_type}", inputs, build))
