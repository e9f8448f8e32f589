"""Whether this server can be audited, and what the checker must know of its model."""

from typing import Any

from infersan.events.replay import NewAuditor, ServedCheckpoint
from infersan.instrument.links import SchedulerLink
from infersan.instrument.replay.description import dtype_of, obstacle_in_rope
from infersan.instrument.sglang import coverage, options

_ALLOCATORS = "TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator"
# All that these keep of a request is in its slots.
_POOLS = "MHATokenToKVPool MLATokenToKVPool DSATokenToKVPool SWAKVPool HybridLinearKVPool"
_ROWS = "ReqToTokenPool", "HybridReqToTokenPool"
_OPTIONS = (
    "exec.features.enable_encoder_swa_bounded_replay",
    "exec.features.enable_decoder_swa_bounded_replay",
    "exec.features.enable_mis",
    "exec.moe.enable_eplb",
    "exec.moe.elastic_ep_backend",
    "exec.overlap.enable_two_batch_overlap",
    "parallel.enable_kv_cache_sharding",
    "schedule.prefill_only_disable_kv_cache",
    "disagg.enable_pd_role_switch",
)


def obstacle(scheduler: Any, place: Any) -> str:
    """Why a step of ours cannot be put between SGLang's."""
    runner, rows = scheduler.tp_worker.model_runner, scheduler.req_to_token_pool
    allocator = scheduler.token_to_kv_pool_allocator
    kinds = [type(each).__name__ for each in (allocator, runner.token_to_kv_pool, rows)]
    has_more = any(getattr(rows, name, None) for name in ("_aux_cache", "_on_alloc_rows"))
    reasons = {
        "an embedding model has no logits": not scheduler.is_generation,
        "pipeline parallelism": place.pp_size > 1,
        "context parallelism": place.attn_cp_size * place.attn_dcp_size > 1,
        "ranks that agree on each batch, as under data-parallel attention": (
            scheduler.require_mlp_sync or place.attn_dp_size > 1
        ),
        "disaggregation": scheduler.disaggregation_mode.name != "NULL",
        **coverage.special_modes(scheduler),
        "results that another thread copies": scheduler.enable_async_d2h_copy,
        "SGLang's kv_canary, which follows every forward pass": runner.canary_manager is not None,
        "embeddings of n-grams": runner.ngram_embedding_manager.enabled or _has_engrams(runner),
        f"the slots of {kinds[0]}": kinds[0] not in _ALLOCATORS,
        f"a cache of the kind {kinds[1]}": kinds[1] not in _POOLS.split(),
        f"the rows of {kinds[2]}": kinds[2] not in _ROWS or has_more,
        "a window that is a ring for each request": getattr(allocator, "swa_req_ring", False),
    }
    reasons |= {f"off under {name.rpartition('.')[2]}": options.read(name) for name in _OPTIONS}
    return next((reason for reason, holds in reasons.items() if holds), "")


def _has_engrams(runner: Any) -> bool:
    return any("engram" in type(each).__name__.lower() for each in runner.model.modules())


def _has_graphs(runner: Any) -> bool:
    graphs = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
    return any("GraphRunner" in type(each).__name__ for each in graphs)


def describe(scheduler: Any, link: SchedulerLink) -> NewAuditor:
    runner, model = scheduler.tp_worker.model_runner, scheduler.model_config
    types = [model.dtype, runner.kv_cache_dtype]
    if states := scheduler.req_to_token_pool.mamba_pool:
        types += [each.dtype for each in (states.mamba_cache.temporal, *states.mamba_cache.conv)]
    dtype, is_coarse = dtype_of({*map(_name, types)}, runner.device, has_states=bool(states))
    kinds = {base.__name__ for each in runner.model.modules() for base in type(each).__mro__}
    has_choices = any(word in kind.lower() for kind in kinds for word in ("moe", "expert", "topk"))
    has_choices |= bool(getattr(model.hf_text_config, "index_topk", None))
    is_coarse |= bool(model.quantization or options.read("exec.mamba.enable_int8_mamba_checkpoint"))
    traits = has_choices, is_coarse, _has_graphs(runner)
    checkpoint = _checkpoint(runner, model) if "model.reference" in link.rules else None
    return NewAuditor(link.source, dtype, *traits, checkpoint, can_avoid_graphs=False)


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _checkpoint(runner: Any, model: Any) -> ServedCheckpoint:
    cache = _name(runner.kv_cache_dtype).replace("float8", "fp8").removesuffix("fn")
    is_own = getattr(model.hf_config, "quantization_config", None)
    choices = {
        "dtype": _name(model.dtype),
        "kv_cache_dtype": cache,
        "quantization": "" if is_own else str(model.quantization or ""),
        "overrides": model.model_override_args,
        "trust_remote_code": bool(options.read("model.trust_remote_code")),
    }
    return ServedCheckpoint(str(model.model_path), model.revision, choices, _unlike(model))


def _unlike(model: Any) -> str:
    """Why the reference would not be comparable."""
    loader = str(options.read("model.load_format")).lower()
    if loader.endswith("dummy"):
        return "the weights are made up, not loaded"
    if "remote" in loader:
        return "the weights come from elsewhere than the checkpoint's files"
    if options.read("model.decrypted_config_file"):
        return "the model's configuration is read from elsewhere"
    return obstacle_in_rope(model.hf_text_config, "SGLang")
