"""The settings of the tiny models."""

from typing import Any

from lab import models

_SIZES = {
    models.VOCABULARY: "vocab_size vocab_size_per_layer_input",
    192: """intermediate_size ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size
        mlp_intermediate_size prefix_dense_intermediate_size""",
    128: """hidden_size n_embd d_model word_embed_proj_dim embed_dim out_hidden_size
        text_hidden_size decoder_dmodel""",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank
        attention_chunk_size""",
    models.WINDOW: "sliding_window sliding_window_size",
    32: """head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim linear_head_dim
        query_pre_attn_scalar mamba_chunk_size chunk_size hidden_size_per_layer_input""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_d_state state_size
        ssm_state_size mamba_n_heads mamba_num_heads n_mamba_heads zero_expert_num""",
    4: """num_attention_heads n_head num_heads num_kv_heads encoder_attention_heads
        linear_num_heads linear_num_value_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_k num_experts_per_token moe_topk
        top_k_experts linear_num_key_heads""",
    1: "n_group topk_group first_k_dense_replace encoder_layers n_groups",
}
# By the name of the setting, wherever a default config has it.
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}

_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_HEAD = {"head_dim": 32}
_MLA = {"num_key_value_heads": 4, "head_dim": 64}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_GEMMA = {"layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
}


def _rotary(rope_type: str = "default", **parameters: Any) -> dict[str, Any]:
    rotary = {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4} | parameters}
    if rope_type == "default":
        return rotary
    rotary["rope_parameters"] |= {"factor": 8.0, "original_max_position_embeddings": 128}
    return rotary | {"max_position_embeddings": 1024}


_YARN = _rotary("yarn", mscale=0.707, mscale_all_dim=0.707)
_QWEN_VL = _rotary(mrope_section=[4, 6, 6])
_QWEN3_VL = _rotary(mrope_section=[6, 5, 5], mrope_interleaved=True)
_QWEN3_5 = _rotary(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
_GLM_VL = _rotary(mrope_section=[2, 3, 3], partial_rotary_factor=0.5) | {"attention_bias": True}

# By model type: what a default config lacks and vLLM reads, and what it leaves switched off.
SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["axk1", "deepseek_v32", "glm_moe_dsa"], _MLA | _ROUTER),
    **dict.fromkeys(["hy_v4", "kimi_linear", "minicpm3", "youtu"], _MLA),
    **dict.fromkeys(["glm4_moe", "hunyuan_v1_dense"], _HEAD),
    **dict.fromkeys(["granite", "granitemoe", "granitemoeshared"], _GRANITE),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"], _QWEN_VL),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_omni_moe_text"], _QWEN3_VL),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _QWEN3_5),
    **dict.fromkeys(["paddleocr_vl_text", "cosmos3_edge_text"], _QWEN_VL),
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cohere2": {"sliding_window": 512},  # the runner covers no passage that is longer
    "cohere2_moe": {"sliding_window": 512},
    "deepseek_v2": _MLA | _YARN | {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _MLA | _YARN | _ROUTER | {"n_group": 2},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {
        "mamba_d_ssm": 256,
        "mamba_d_head": 32,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "lm_head_multiplier": 0.5,
        "key_multiplier": 0.4,
        "mlp_multipliers": [0.8, 0.6],
        "ssm_multipliers": [0.4, 0.3, 0.2, 0.5, 0.6],
    },
    "gemma3n_text": _GEMMA | {"intermediate_size": 192},
    "gemma4_text": _GEMMA | {"global_head_dim": 64, "final_logit_softcapping": 30.0},
    "gemma4": {"vision_config": {"num_hidden_layers": 1}},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 128}},
    "glm4_moe_lite": _MLA | _ROUTER | {"first_k_dense_replace": 1},
    "glm4v_text": _GLM_VL,
    "glm4v_moe_text": _GLM_VL | _HEAD | {"use_qk_norm": False},
    "glm5_next_text": {"num_key_value_heads": 4},
    "glm_ocr_text": _rotary(mrope_section=[4, 6, 6], partial_rotary_factor=1.0),
    "gptj": {"rotary_dim": 16},
    "granitemoehybrid": _GRANITE | {"layer_types": [_LINEAR, _FULL] * 2, "mamba_d_head": 32},
    "hunyuan_v1_moe": _HEAD | {"num_experts": 8, "moe_topk": 2},
    "hunyuan_vl_text": _HEAD | _rotary(mrope_section=[4] * 4),
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 64,
        "qk_norm": True,
        "route_norm": True,
    },
    "laguna": {"num_attention_heads_per_layer": [4] * 4, "layer_types": [_FULL, _SLIDING] * 2},
    "lfm2": {"layer_types": ["conv", _FULL] * 2, "block_dim": 128, "conv_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "llama": _rotary("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": _MLA
    | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 96, "v_head_dim": 64},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "muse_glimmer": {"out_hidden_size": 512},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 2, "routed_scaling_factor": 2.5},
    "phi3": {"sliding_window": models.WINDOW},
    "qwen3": _rotary("yarn"),
    "qwen3_vl_moe_text": _QWEN3_VL | {"norm_topk_prob": True, "moe_intermediate_size": 96},
    "step3p5": {"sliding_window": models.WINDOW},
    "zamba2": {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}
