"""A `Setup` in vLLM's terms. The differences between releases are kept here."""

import copy
import functools
import math
import os
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import (
    CacheConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from lab.standin.setup import Group, Setup

HAS_V1_RUNNER = hasattr(VllmConfig, "use_v2_model_runner")
_MODEL = str(Path(__file__).with_name("model"))


def vllm_config(setup: Setup) -> VllmConfig:
    if HAS_V1_RUNNER:
        # An earlier engine in this process has frozen vLLM's view of the environment.
        envs.disable_envs_cache()
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(setup.runner == "v2"))
    elif setup.runner == "v1":
        raise ValueError("this vLLM has no V1 model runner")
    model = copy.copy(_model_config())
    model.max_model_len = setup.max_length
    cache = CacheConfig(
        block_size=min(group.block_size for group in setup.groups),
        num_gpu_blocks_override=setup.blocks,
        enable_prefix_caching=setup.prefix_caching,
        prefix_match_unit=setup.hash_block_size,
        prefix_cache_retention_interval=None if setup.dense_checkpoints else 0,
    )
    scheduler = SchedulerConfig(
        max_model_len=setup.max_length,
        is_encoder_decoder=False,
        max_num_batched_tokens=setup.token_budget,
        max_num_seqs=setup.max_sequences,
        long_prefill_token_threshold=setup.chunk_threshold,
        scheduler_reserve_full_isl=setup.reserve_prompt,
        policy=setup.policy,
    )
    config = VllmConfig(
        model_config=model,
        cache_config=cache,
        scheduler_config=scheduler,
        speculative_config=_speculation(setup.drafter, setup.drafts) if setup.drafts else None,
    )
    # Set after validation, which would hold these to what the CPU's workers can run.
    config.scheduler_config.async_scheduling = setup.async_scheduling
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    config.parallel_config.pipeline_parallel_size = setup.pipeline_depth
    has_mamba = len(setup.attention) < len(setup.groups)
    if has_mamba and setup.prefix_caching and hasattr(cache, "mamba_cache_mode"):
        config.cache_config.mamba_cache_mode = "align"
    return config


def layers(setup: Setup) -> dict[str, Any]:
    """One layer for each group, as a worker would describe it."""
    return {f"layers.{i}": _layer(group, setup) for i, group in enumerate(setup.groups)}


@functools.cache
def _model_config() -> ModelConfig:
    return ModelConfig(_MODEL, skip_tokenizer_init=True, dtype="float32", enforce_eager=True)


@functools.cache
def _speculation(method: str, drafts: int) -> SpeculativeConfig:
    return SpeculativeConfig(
        method=method,
        model=_MODEL if method == "eagle" else None,
        num_speculative_tokens=drafts,
        target_model_config=_model_config(),
        target_parallel_config=ParallelConfig(),
    )


def _layer(group: Group, setup: Setup) -> Any:
    # vLLM changes block sizes until all pages are equal, so make them equal to begin with.
    page = math.lcm(*(each.block_size for each in setup.groups))
    if group.kind == "mamba":
        layout = {"shapes": ((2 * page,),), "dtypes": (torch.float32,)}
        params = {"num_speculative_blocks": setup.drafts}
    else:
        layout = {"num_kv_heads": 1, "head_size": page // group.block_size, "dtype": torch.float32}
        params = {
            "full": {},
            "sliding": {"sliding_window": group.span},
            "chunked": {"attention_chunk_size": group.span},
        }[group.kind]
    layout["block_size"] = group.block_size
    if group.kind == "mamba" and not setup.prefix_caching:
        layout["block_size"] = setup.max_length
    name = {
        "full": "FullAttention",
        "sliding": "SlidingWindow",
        "chunked": "ChunkedLocalAttention",
        "mamba": "Mamba",
    }[group.kind]

    if not hasattr(specs, "KVCacheLayerConfig"):  # 0.30: the spec holds the policy too
        if group.kind == "mamba":
            params["mamba_cache_mode"] = "align" if setup.prefix_caching else "none"
        return getattr(specs, f"{name}Spec")(**layout, **params)
    if group.kind == "mamba":
        params["enable_prefix_caching"] = setup.prefix_caching
        if setup.prefill_checkpoints:
            params |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    spec = specs.MambaSpec if group.kind == "mamba" else specs.AttentionSpec
    return getattr(managers, f"{name}Manager").layer_config(spec(**layout), **params)
