"""vLLM's options under which a rule is off or partly blind.

What only the model or the cache's layout can tell is found by the hook that reads it.
"""

from functools import partial
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, DEVICE_RULES, RULES, TRANSFER_RULES
from infersan.instrument import options
from infersan.instrument.options import Option, above_one
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.transfer import connectors

_CALLS = ["collective.sequence", "collective.stall"]
_GRAPHS = ["graph.batch", "graph.addresses", "graph.shadow"]
_SHADOW, _AGREEMENT, _STATE = ["graph.shadow"], ["collective.agreement"], ["state.continuity"]
_SLOTS, _INDICES = ["device.slots"], ["device.indices"]
_CHOICE, _VALUES = ["sampler.choice"], ["device.inputs", "sampler.choice"]
_WEIGHTS = ["weights.content"]
_REPLAY = ["model.replay", "model.reference"]
_APART = "a second run would leave the other ranks' collectives unmatched"
_MEMBERS = "groups' members change while they serve"
_KERNEL = "one kernel runs whole layers, with buffers and collectives of its own"
_REPLAYED = "replayed recurrent state cannot be put back after a second run"


def _on_gpu(config: Any) -> bool:
    return bool(config.device_config.device_type != "cpu")


def _has_own_all_to_all(backend: str, config: Any) -> bool:
    parallel = config.parallel_config
    is_spread = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    return is_spread and backend not in ("naive", "allgather_reducescatter")


TABLE = [
    Option(
        "model_config.is_diffusion",
        "a diffusion model does not generate left to right",
        off=[rule for rule in RULES if rule not in ("step.progress", *_CALLS, "stage.sizes")],
    ),
    Option(
        "parallel_config.prefill_context_parallel_size",
        "each rank has a part of each row",
        off=[
            "step.inputs",
            *DEVICE_RULES,
            *_CHOICE,
            *_GRAPHS,
            "graph.invariance",
            *_STATE,
            "kv.content",
            *_REPLAY,
        ],
        when=above_one,
    ),
    Option(
        "parallel_config.decode_context_parallel_size",
        "the cache slots of sequences that are spread over ranks",
        off=[*_INDICES, *_SHADOW, "kv.content", *_REPLAY],
        blind=[*_SLOTS, "device.inputs"],
        when=above_one,
    ),
    Option(
        "parallel_config.use_ubatching",
        "steps that are split into micro-batches",
        off=_INDICES + _SHADOW + _AGREEMENT + _STATE + _REPLAY,
        blind=["graph.batch"],
    ),
    Option("parallel_config.data_parallel_size", _APART, off=_SHADOW, when=above_one),
    Option("parallel_config.pipeline_parallel_size", _APART, off=_SHADOW, when=above_one),
    Option("parallel_config.enable_expert_parallel", _APART, off=_SHADOW),
    Option("parallel_config.enable_elastic_ep", _MEMBERS, off=COLLECTIVE_RULES + _REPLAY),
    Option("parallel_config.enable_fault_tolerance", _MEMBERS, off=COLLECTIVE_RULES + _REPLAY),
    Option(
        "parallel_config.tensor_parallel_size",
        "all-reduces that are fused into other kernels, such as FlashInfer's norm",
        blind=_CALLS,
        when=lambda size, config: size > 1 and _on_gpu(config),
    ),
    Option("compilation_config.mode", "collectives that the compiler fuses", blind=_CALLS),
    Option(
        "parallel_config.all2all_backend",
        "the all-to-all kernels between experts",
        blind=[*_CALLS, "stage.sizes"],
        when=_has_own_all_to_all,
    ),
    Option("parallel_config.enable_eplb", "transfers of experts' weights", blind=_CALLS + _WEIGHTS),
    Option("parallel_config.enable_eplb", "a replay would count as the experts' load", off=_REPLAY),
    Option(
        "parallel_config.data_parallel_size",
        "the drafters of ranks that share experts run together, and a replay has none",
        off=_REPLAY,
        when=lambda size, config: bool(
            size > 1 and config.model_config.is_moe and config.speculative_config
        ),
    ),
    Option(
        "parallel_config.distributed_executor_backend",
        "each rank has a scheduler of its own",
        off=_REPLAY,
        when=lambda backend, _: backend == "external_launcher",
    ),
    Option(
        "parallel_config.enable_batch_sharded_sampling",
        "each rank has the logits of only some rows",
        off=["device.finite", *_CHOICE, *_REPLAY],
        blind=["device.inputs"],
    ),
    Option(
        "parallel_config.pipeline_parallel_size",
        "the sampled tokens that the first stage is fed",
        blind=["device.inputs"],
        when=above_one,
    ),
    Option("watermark_config", "a watermark may favour other tokens", off=_CHOICE),
    Option(
        "speculative_config.rejection_sample_method",
        "drafts are accepted that the model would not sample",
        off=_CHOICE,
        when=lambda method, _: method in ("synthetic", "fly"),
    ),
    Option("parallel_config.enable_hc_sp", "each rank holds other tokens", off=_AGREEMENT),
    Option(
        "attention_config.sparse_mla_shard_q",
        "the prefill tokens of steps that are large enough to be shared among the ranks",
        blind=_INDICES,
        when=lambda _, config: config.parallel_config.tensor_parallel_size > 1,
    ),
    Option(
        "attention_config.sparse_mla_shard_q_mode",
        "each rank holds other tokens",
        off=_AGREEMENT,
        when=lambda mode, _: mode != "default",
    ),
    Option(
        "attention_config.hisparse_config",
        "the indices select from a cache that moves between host and device",
        off=[*_INDICES, *_SHADOW, "kv.content", *_REPLAY],
    ),
    Option(
        "attention_config.use_non_causal",
        "what later tokens contribute to a cached position",
        off=_REPLAY,
        blind=["kv.identity"],
    ),
    Option(
        "speculative_config.enable_adaptive_verification",
        "steps whose drafts the device trims",
        off=_SHADOW + _REPLAY,
        blind=_SLOTS + _INDICES + _VALUES,
    ),
    Option(
        "speculative_config.prefill_skip_draft_verification",
        "the drafts have no slots for their recurrent state",
        off=_STATE + _REPLAY,
    ),
    Option(
        "speculative_config.draft_model_config",
        "the drafter's own passes in live steps",
        blind=DEVICE_RULES,
        when=lambda draft, config: draft != config.model_config,
    ),
    Option("cache_config.use_replayssm", _REPLAYED, off=_SHADOW + _REPLAY),
    Option("cache_config.use_kda_recoverssm", _REPLAYED, off=_SHADOW + _REPLAY),
    Option(
        "cache_config.kv_sharing_fast_prefill",
        "the last layers leave most prefill tokens' hidden states undefined",
        off=_SHADOW + _REPLAY,
    ),
    Option("kernel_config.monokernel", _KERNEL, off=_INDICES + _SHADOW, blind=_CALLS),
    Option(
        "additional_config",
        _KERNEL,
        off=_INDICES + _SHADOW,
        blind=_CALLS,
        when=lambda extra, _: (
            isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized"
        ),
    ),
    Option(
        "engram_config", "embeddings that are fetched beside the step", _SHADOW + _REPLAY, _CALLS
    ),
    Option(
        "offload_config.prefetch.offload_group_size",
        "a second run would disturb the prefetching of weights",
        off=_SHADOW + _REPLAY,
    ),
    Option("offload_config.prefetch.offload_group_size", "layers share a buffer", off=_WEIGHTS),
    Option("model_share_config", "another process may update the weights", off=_WEIGHTS + _REPLAY),
    Option(
        "ec_transfer_config.ec_connector",
        "encoder outputs that a connector loads",
        off=_REPLAY,
        blind=["kv.identity"],
    ),
    Option(
        "VLLM_PP_TRANSPORT",
        "hidden states that copy engines carry between stages",
        blind=_CALLS,
        when=lambda way, config: (
            way != "nccl" and config.parallel_config.pipeline_parallel_size > 1 and _on_gpu(config)
        ),
    ),
    Option(
        "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
        "a quantized all-reduce may round differently on each rank",
        off=_AGREEMENT,
        when=lambda level, _: level not in ("NONE", "FP"),
    ),
    Option(
        "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
        "experts are chosen at random",
        off=_SHADOW + _REPLAY,
    ),
]


def review(recorder: Recorder, config: Any) -> list[str]:
    """Reports this server's gaps, and returns the rules that are off."""
    model, idle = config.model_config, _idle(recorder, config)
    if not (model.is_hybrid or model.is_attention_free):
        idle.update(_STATE)
    off = options.report(recorder, _in_force(config), idle)
    if not _has_v2_runner(config):
        recorder.not_covered(_VALUES + _REPLAY, "the V1 runner")
        off += _VALUES
    return off + [rule for rule in _REPLAY if rule in idle]


def applicable(recorder: Recorder, config: Any) -> list[str]:
    """The rules that are on, and for which this `VllmConfig` makes work."""
    off = {rule for option in _in_force(config) for rule in option.off}
    left_out = {*off, *_idle(recorder, config), *recorder.settings.skip}
    return [rule for rule in RULES if rule not in left_out]


def read(config: Any, name: str) -> Any:
    from vllm import envs

    return options.lookup(envs if name.startswith("VLLM_") else config, name)


def _in_force(config: Any) -> list[Option]:
    return options.in_force(TABLE, config, partial(read, config))


def _idle(recorder: Recorder, config: Any) -> set[str]:
    model, parallel = config.model_config, config.parallel_config
    spreads_experts = parallel.data_parallel_size > 1 and getattr(model, "is_moe", False)
    transfer, deep = config.kv_transfer_config, recorder.settings.deep
    by_nixl = transfer and connectors.NIXL in str(transfer.kv_connector).upper()
    needs = [
        (["model.reference"], recorder.settings.reference != "off"),
        (_REPLAY, recorder.settings.audit and model.runner_type == "generate"),
        (["kv.identity"], config.cache_config.enable_prefix_caching),
        (["spec.rollback"], config.speculative_config),
        (TRANSFER_RULES, transfer),
        (["transfer.content"], deep or (by_nixl and _on_gpu(config))),
        (COLLECTIVE_RULES, parallel.world_size * parallel.data_parallel_size > 1),
        (["stage.sizes"], spreads_experts or getattr(parallel, "use_ubatching", False)),
        (_AGREEMENT, parallel.tensor_parallel_size > 1),
        (_GRAPHS, _has_graphs(config)),
        (["graph.invariance"], read(config, "VLLM_BATCH_INVARIANT")),
        (_SHADOW + _AGREEMENT, deep),
        (["step.inputs", "kv.content", *DEVICE_RULES, *_CHOICE], not only_encodes(config)),
        (["device.finite", *_CHOICE, "output.text"], model.runner_type == "generate"),
        (_VALUES + _REPLAY, _has_v2_runner(config)),
        (_INDICES, getattr(model.hf_text_config, "index_topk", None)),
        (["weights.restored"], model.enable_sleep_mode),
    ]
    return {rule for rules, is_met in needs if not is_met for rule in rules}


def only_encodes(config: Any) -> bool:
    """Such a server's steps end before the runner builds a batch."""
    transfer = config.ec_transfer_config
    return bool(
        getattr(config, "is_mm_encoder_only", False) or (transfer and not transfer.is_ec_consumer)
    )


def _has_v2_runner(config: Any) -> bool:
    return bool(getattr(config, "use_v2_model_runner", True))  # the only one from 0.34


def _has_graphs(config: Any) -> bool:
    mode = config.compilation_config.cudagraph_mode
    is_on = mode is not None and mode.name != "NONE" and not config.model_config.enforce_eager
    return is_on and config.device_config.device_type == "cuda"
