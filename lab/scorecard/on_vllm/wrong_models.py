"""Defects that give the same wrong answer every time."""

import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from lab import models
from lab.engines import driver
from lab.faults import model as arithmetic
from lab.faults import wrong_model as faults
from lab.models import adapters, checkpoints, families
from lab.scenarios.audits import crowd, served
from lab.scorecard.case import DTYPE, Case, Seen, folder, struck

_PROBE = models.prompt(0, 160)
_NATS = 2e-4  # at the probe's worst token, in float32


def _play(
    family: str, fault: Callable[[], None], defective: bool, *, impl: str, has_adapter: bool
) -> Seen:
    model = oracle = families.tiny(family)
    lora, options = None, {"model_impl": impl, "dtype": os.environ.get(DTYPE, "float32")}
    if has_adapter:
        lora, oracle = _rank_stabilized(model), adapters.merge(model, folder() / "merged", 1)
        options |= {"enable_lora": True, "max_lora_rank": adapters.RANK}
    right = checkpoints.logprobs(oracle, _PROBE, 0)
    if defective:
        fault()
    struck()
    llm = driver.start(model, **options)
    served(llm, crowd(lora=lora))
    # Some of these defects change no greedy token, so the output is judged by its logprobs.
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [answer] = llm.generate({"prompt_token_ids": _PROBE}, params, lora_request=lora, use_tqdm=False)
    got = [
        its[token].logprob for token, its in zip(_PROBE, answer.prompt_logprobs, strict=True) if its
    ]
    return Seen(wrong=not numpy.allclose(got, right, rtol=0, atol=_NATS))


def _rank_stabilized(model: str) -> LoRARequest:
    """Its scale is 1, as that of the oracle's merged weights."""
    path = adapters.write(model, folder() / "adapter", 1)
    file = Path(path, "adapter_config.json")
    changes = {"use_rslora": True, "lora_alpha": math.sqrt(adapters.RANK)}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return LoRARequest("adapter", 1, path)


def _case(
    report: int,
    family: str,
    fault: Callable[[], None],
    how: str,
    module: str,
    first_try: str,
    *,
    impl: str = "auto",
    has_adapter: bool = False,
    **fields: str,
) -> Case:
    play = partial(_play, family, fault, impl=impl, has_adapter=has_adapter)
    fields = {
        "module": module,
        "first_try": first_try,
        "control": f"{family} {impl} {has_adapter}",
    } | fields
    return Case(report, "vllm-0.36", f"`{family}`: {how}", play, **fields)


# A fault of attention or of the rotary embedding first shows in this module.
_ATTENTION = "layers.0.self_attn.o_proj"
_HEAD, _EXPERTS = "the output head", "layers.2.mlp.experts"
_RIGHT, _MISSED = "caught, at the right module", "missed"
_ACTIVATION = "caught, at `layers.2.mlp.shared_experts.act_fn`"

CASES = [
    _case(
        100,
        "qwen3",
        faults.norm_across_heads,
        "The norms of queries and keys span all heads",
        "layers.0.self_attn.q_norm",
        _RIGHT,
        stand_in="Qwen3's norms, for Llama 4's",
    ),
    _case(
        101,
        "qwen3",
        faults.head_tied,
        "The loader skips the head and ties it",
        _HEAD,
        _RIGHT,
        stand_in="Qwen3, for Mistral 3's wrapper",
    ),
    _case(
        102,
        "qwen3",
        arithmetic.not_causal,
        "A prefill's metadata is not causal",
        "layers.0.self_attn.attn",
        _RIGHT,
        stand_in="The CPU's backend, for Gaudi's",
    ),
    _case(
        110,
        "glm4",
        faults.neox_rotary,
        "The rotary embedding is built in NeoX's style",
        _ATTENTION,
        _RIGHT,
        stand_in="GLM-4, for GPT-J",
    ),
    _case(
        111,
        "qwen3",
        faults.default_theta,
        "The base is 10,000, and not 1,000,000",
        _ATTENTION,
        _RIGHT,
        stand_in="Qwen3, for Phi",
    ),
    _case(
        112,
        "ministral3",
        faults.yarn_without_mscale,
        "YaRN does not read the two keys",
        _ATTENTION,
        _RIGHT,
    ),
    _case(
        113,
        "gemma3_text",
        faults.window_in_every_layer,
        "The cache's window is set, and the full layer falls back on it",
        "layers.3.self_attn.o_proj",
        _RIGHT,
        stand_in="Gemma 3, for Gemma 3n",
    ),
    _case(
        114,
        "gpt_bigcode",
        faults.usual_attention_scale,
        "The scale follows from the head's size",
        "h.0.attn.c_proj",
        _RIGHT,
        stand_in="The transformers backend, for vLLM's former model",
    ),
    _case(
        115,
        "gemma3_text",
        faults.unscaled_embedding,
        "The backend swaps in a plain embedding",
        "embed_tokens",
        "caught, at `layers.0.pre_feedforward_layernorm`",
        impl="transformers",
    ),
    _case(
        116,
        "granite",
        faults.unscaled_logits,
        "The backend finds no scale",
        _HEAD,
        _RIGHT,
        impl="transformers",
    ),
    _case(
        117,
        "gemma3_text",
        faults.exact_gelu,
        "The activation is the exact GELU",
        "layers.0.mlp.down_proj",
        _MISSED,
        stand_in="Gemma 3, for Gemma",
        note="Its worst token is off by 0.0006 nats. The yardstick is never under 0.002.",
    ),
    _case(
        118,
        "mistral",
        faults.fixed_epsilon,
        "Each norm takes 1e-6 for 1e-5",
        "layers.0.input_layernorm",
        _MISSED,
        stand_in="vLLM's norm, for IPEX's kernel",
        note="Its worst token is off by 0.007 nats, and the mean stays within the limit. "
        "It would weigh more with smaller embeddings.",
    ),
    _case(
        119,
        "glm4_moe",
        faults.routed_scale_twice,
        "The routed output is scaled twice",
        _EXPERTS,
        _ACTIVATION,
    ),
    _case(
        120,
        "glm4_moe",
        faults.biased_expert_weights,
        "`grouped_topk` gathers the biased scores",
        _EXPERTS,
        _ACTIVATION,
        stand_in="GLM-4.5, for DeepSeek-V3",
    ),
    _case(
        121,
        "glm4_moe",
        faults.groups_by_best_expert,
        "`grouped_topk` ranks groups by their maximum",
        _EXPERTS,
        _ACTIVATION,
        stand_in="GLM-4.5, for DeepSeek-V3",
    ),
    _case(
        122,
        "glm4_moe",
        faults.shared_expert_after_routed,
        "The shared expert runs last, on the routed output",
        "layers.2.mlp.shared_experts",
        _ACTIVATION,
        stand_in="The kernel that works in place; GLM-4.5, for DeepSeek-R1",
    ),
    _case(
        123,
        "qwen2",
        faults.zero_biases,
        "Each bias is zero",
        "layers.0.self_attn.q_proj",
        "caught, at `layers.0.self_attn.o_proj`",
        stand_in="The plain loader, for FP8's",
    ),
    _case(
        124,
        "qwen3",
        faults.plain_lora_scale,
        "The scale is alpha over the rank",
        "layers.0.self_attn.q_proj",
        "caught, at `layers.0.self_attn.q_norm`",
        has_adapter=True,
    ),
]
