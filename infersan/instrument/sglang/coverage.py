"""What the rules can check in this server. Whatever they cannot is said."""

from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES, TRANSFER_RULES
from infersan.events import CacheGroup, CacheLayout
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import options
from infersan.instrument.sglang.scheduler import pools
from infersan.instrument.sglang.values import coverage as values
from infersan.instrument.sglang.worker import graphs

_NEVER = ["device.indices", "weights.restored"]
_GRAPH_RULES = [name for name in RULES if name.startswith("graph.")]
_KV_RULES = ["kv.written", "kv.identity", "kv.ownership"]
_CONTENT = ["transfer.content"]
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
# They verify a fixed number of drafts for each row, and move the accepted ones to its first slots.
_DRAFTERS = ("EAGLEWorkerV2", "StandaloneWorkerV2", "MultiLayerEagleWorkerV2", "NGRAMWorker")
_OWN_CACHES = ("UnifiedRadixCache", "RadixCache", "ChunkCache")
_LOADERS = ("hierarchical_cache", "lmcache", "unified_cache_external_linker")


def obstacle(scheduler: Any, parallel: Any) -> str:
    """Why the slots cannot be tracked."""
    own = scheduler.token_to_kv_pool_allocator
    allocator = type(pools.full(own) if _has_plain_window(own) else own).__name__
    reasons = {
        _drafter(scheduler): not (scheduler.spec_algorithm.is_none() or follows_drafts(scheduler)),
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size * parallel.attn_dcp_size > 1,
        **special_modes(scheduler),
        f"the slots of {allocator}": allocator not in _ALLOCATORS,
    }
    reasons |= {
        each.describe_off(): options.SLOT_RULES[0] in each.off for each in options.in_force()
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def special_modes(scheduler: Any) -> dict[str, bool]:
    """Whether each is on. Neither the slots' tracking nor the audits work under them."""
    return {
        "a diffusion model": scheduler.dllm_config is not None,
        "an encoder-decoder model": scheduler.model_config.is_encoder_decoder,
        "HiSparse": scheduler.enable_hisparse,
        "unified memory": scheduler.enable_unified_memory,
        "a model that rewrites its context": scheduler.uocr_runtime is not None,
        "prefill and decode multiplexed on one device": getattr(scheduler, "enable_pdmux", False),
    }


def follows_drafts(scheduler: Any) -> bool:
    is_known = type(scheduler.model_worker).__name__ in _DRAFTERS
    return is_known and options.read("parallel.pp_size") == 1


def _drafter(scheduler: Any) -> str:
    return f"speculative decoding by {type(scheduler.model_worker).__name__}"


def _has_plain_window(allocator: Any) -> bool:
    """One more pool, with a slot for each slot of the full one that is within a window."""
    kinds = type(allocator).__name__, type(allocator.get_kvcache()).__name__
    return kinds == ("SWATokenToKVPoolAllocator", "SWAKVPool") and not allocator.swa_req_ring


def _window_obstacle(scheduler: Any) -> str:
    if scheduler.model_config.attention_chunk_size:
        return "chunked attention"
    is_moved = _has_loads(scheduler) or scheduler.disaggregation_mode.name != "NULL"
    return "KV that is loaded or sent" if is_moved else ""


def can_retract(scheduler: Any, parallel: Any) -> bool:
    """Whether the scheduler runs one of the two plain loops, and requests are plain too."""
    return not (
        parallel.pp_size * parallel.attn_cp_size > 1
        or scheduler.disaggregation_mode.name != "NULL"
        or scheduler.dllm_config is not None
        or scheduler.uocr_runtime is not None
        or scheduler.enable_hisparse
        or getattr(scheduler, "enable_pdmux", False)
        or options.read("disagg.enable_pd_role_switch")
    )


def obstacle_in(request: Any) -> str:
    """The same for a request, whose slots the shadow state would lose track of."""
    if request.beam_group is not None:
        return "beam search"
    if request.session is not None:
        return "a session"
    return "a bidirectional prefix" if request.bidir_prefix_len >= 0 else ""


def _has_loads(scheduler: Any) -> bool:
    return (
        any(getattr(scheduler, f"enable_{name}", False) for name in _LOADERS)
        or scheduler.disaggregation_mode.name == "DECODE"
        or type(scheduler.tree_cache).__name__ not in _OWN_CACHES
    )


def layout(scheduler: Any, *, tracks_slots: bool) -> CacheLayout:
    allocator, has_loads = scheduler.token_to_kv_pool_allocator, _has_loads(scheduler)
    if not tracks_slots:
        return CacheLayout((CacheGroup("unknown", 1),), 1, 0, has_loads)
    size, pages = allocator.page_size, pools.pages_in(allocator)
    groups: tuple[CacheGroup, ...] = (CacheGroup("full", size),)
    if _has_plain_window(allocator) and not _window_obstacle(scheduler):
        # SGLang's window leaves out the token itself.
        groups += (CacheGroup("sliding", size, scheduler.sliding_window_size + 1, first=pages),)
        pages += allocator.size_swa // size + 2
    return CacheLayout(groups, pages, 0, has_loads)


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


def _sums_transfers(scheduler: Any, parallel: Any, recorder: Recorder) -> bool:
    from infersan.instrument.sglang.transfer import parts  # it needs torch

    reason = obstacle(scheduler, parallel) or parts.obstacle(scheduler)
    for gap in [reason] if reason else parts.left_out(scheduler):
        recorder.not_covered(_CONTENT, gap)
    return not reason


def unchecked(scheduler: Any, parallel: Any, recorder: Recorder) -> list[str]:
    """The rules that get no events here. Those that would apply are reported."""
    runner = scheduler.tp_worker.model_runner
    unread = [] if follows_drafts(scheduler) else ["spec.rollback"]
    if not scheduler.spec_algorithm.is_none() and (reason := obstacle(scheduler, parallel)):
        unread = ["spec.rollback"]
        recorder.not_covered(unread, reason)
    if getattr(scheduler.req_to_token_pool, "mamba_pool", None) is None:
        unread.append("state.continuity")
    elif reason := obstacle(scheduler, parallel):
        unread.append("state.continuity")
        recorder.not_covered(["state.continuity"], reason)
    if _has_plain_window(scheduler.token_to_kv_pool_allocator) and (
        reason := _window_obstacle(scheduler)
    ):
        recorder.not_covered(_KV_RULES, f"the sliding-window pool, with {reason}")
    unread += values.unchecked(scheduler, recorder)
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
    else:
        guard = Guard(recorder, "the checksums of transfers", _CONTENT)
        unread += [] if guard(_sums_transfers, scheduler, parallel, recorder) else _CONTENT
    return [*_NEVER, *unused, *unread, *options.review(recorder)]
