"""What the rules can check in this server. Whatever they cannot is said."""

from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES, TRANSFER_RULES
from infersan.events import CacheGroup, CacheLayout
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import options
from infersan.instrument.sglang.worker import graphs

_NEVER = ["state.continuity", "spec.rollback", "device.indices", "weights.restored"]
VALUE_RULES = ["device.inputs", "sampler.choice", "kv.content", "weights.content", "output.text"]
_GRAPH_RULES = [name for name in RULES if name.startswith("graph.")]
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_OWN_CACHES = ("UnifiedRadixCache", "RadixCache", "ChunkCache")
_LOADERS = ("hierarchical_cache", "lmcache", "unified_cache_external_linker")


def obstacle(scheduler: Any, parallel: Any) -> str:
    """Why the slots cannot be tracked."""
    allocator = type(scheduler.token_to_kv_pool_allocator).__name__
    reasons = {
        "speculative decoding": not scheduler.spec_algorithm.is_none(),
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size * parallel.attn_dcp_size > 1,
        "a diffusion model": scheduler.dllm_config is not None,
        "an encoder-decoder model": scheduler.model_config.is_encoder_decoder,
        "HiSparse": scheduler.enable_hisparse,
        "unified memory": scheduler.enable_unified_memory,
        "a model that rewrites its context": scheduler.uocr_runtime is not None,
        "prefill and decode multiplexed on one device": getattr(scheduler, "enable_pdmux", False),
        f"the slots of {allocator}": allocator not in _ALLOCATORS,
    }
    reasons |= {
        each.describe_off(): options.SLOT_RULES[0] in each.off for each in options.in_force()
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def obstacle_in(request: Any) -> str:
    """The same for a request, whose slots the shadow state would lose track of."""
    if request.beam_group is not None:
        return "beam search"
    if request.session is not None:
        return "a session"
    return "a bidirectional prefix" if request.bidir_prefix_len >= 0 else ""


def layout(scheduler: Any, *, tracks_slots: bool) -> CacheLayout:
    allocator = scheduler.token_to_kv_pool_allocator
    has_loads = (
        any(getattr(scheduler, f"enable_{name}", False) for name in _LOADERS)
        or scheduler.disaggregation_mode.name == "DECODE"
        or type(scheduler.tree_cache).__name__ not in _OWN_CACHES
    )
    if not tracks_slots:
        return CacheLayout((CacheGroup("unknown", 1),), 1, 0, has_loads)
    size = allocator.page_size
    # Page 0 takes the writes of padding.
    return CacheLayout((CacheGroup("full", size),), allocator.size // size + 2, 0, has_loads)


def _of_graphs(runner: Any, recorder: Recorder) -> list[str]:
    """The rules of graphs that get no events."""
    executors = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
    if not any("GraphRunner" in type(each).__name__ for each in executors):
        return _GRAPH_RULES
    rules = [r for r in _GRAPH_RULES if r not in graphs.RULES or runner.device != "cuda"]
    recorder.not_covered(rules, "SGLang's graphs")
    if runner.device == "cuda":
        recorder.not_covered(["graph.batch"], "SGLang's prefill graphs, and attention's metadata")
    return rules


def unchecked(scheduler: Any, parallel: Any, recorder: Recorder) -> list[str]:
    """The rules that get no events here. Those that would apply are reported."""
    runner = scheduler.tp_worker.model_runner
    if getattr(scheduler.req_to_token_pool, "mamba_pool", None) is not None:
        recorder.not_covered(["state.continuity"], "SGLang's recurrent state")
    recorder.not_covered(VALUE_RULES, "SGLang")
    unread = []
    if not scheduler.spec_algorithm.is_none():
        recorder.not_covered(["spec.rollback", "device.finite"], "speculative decoding")
        unread = ["device.finite"]
    if not scheduler.is_generation:
        recorder.not_covered(["device.finite"], "an embedding model has no logits")
    if getattr(scheduler.model_config.hf_text_config, "index_topk", None):
        recorder.not_covered(["device.indices"], "SGLang's sparse indexers")
    if scheduler.memory_saver_adapter.enabled:
        recorder.not_covered(["weights.restored"], "SGLang's release of memory")
    unused = [] if parallel.tp_size * parallel.pp_size > 1 else COLLECTIVE_RULES
    unused = [*unused, *_of_graphs(runner, recorder)]
    if scheduler.disaggregation_mode.name == "NULL":
        used = ["transfer.order", *["transfer.outcome"] * scheduler.enable_hierarchical_cache]
        unused = [*unused, *(rule for rule in TRANSFER_RULES if rule not in used)]
    return [*_NEVER, *VALUE_RULES, *unused, *unread, *options.review(recorder)]
