"""A tiny DeepSeek, whose layers keep tokens sharded under data, tensor and expert parallelism.

The lab has no latent attention, so run it with `VLLM_MLA_DISABLE=1`.
"""

from pathlib import Path

import torch
import transformers

from lab import models
from lab.cache import cached

_SHAPE = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}


def deepseek() -> str:
    llama = models.tiny("llama")

    def build(folder: Path) -> None:
        config = transformers.DeepseekV2Config(**models._COMMON | _SHAPE)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(folder)

    return str(cached("model-deepseek", (llama, Path(__file__).read_text()), build))
