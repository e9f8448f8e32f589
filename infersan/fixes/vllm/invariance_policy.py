"""Which of vLLM's settings let neighbours choose a request's path under batch invariance.

The start-up hook, the fix and the doctor all judge by this one table. It reads vLLM's
configuration objects, and imports nothing of vLLM until it is asked.
"""

import importlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

FIX = "batch-invariance"

_TOKEN_SIZES = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")
# From 0.35. The sizes of prefill graphs are set apart, and do not bear on decodes.
_DECODE_SIZES = (
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
)
_GRAPHLESS_DRAFTERS = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")
_NOT_PIECEWISE_ON_V2 = ("dflash", "dspark", "dfly", "extract_hidden_states")


class Verdict(NamedTuple):
    setting: str
    action: Literal["refuse", "change", "warn", "gap"]  # the first two need the fix
    message: str

    def told(self, fixed: bool) -> str:
        deed = {"refuse": "refuses to start", "change": "runs the drafter without graphs"}
        if self.action not in deed:
            return self.message
        who = f"The fix {FIX}" if fixed else f"With INFERSAN_FIXES={FIX}, infersan"
        return f"{self.message} {who} {deed[self.action]}."


def is_on() -> bool:
    return bool(importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT)


def sizes_chosen(arguments: Any) -> frozenset[str]:
    """The capture sizes that the user gave in `EngineArgs`.

    Ask before the configuration is built: vLLM and some models fill in the same fields.
    """
    sources = arguments, arguments.compilation_config
    return frozenset(
        name
        for name in (*_TOKEN_SIZES, *_DECODE_SIZES)
        for source in sources
        if (source.get(name) if isinstance(source, dict) else getattr(source, name, None))
        is not None
    )


def review(config: Any, chosen: frozenset[str] = frozenset()) -> list[Verdict]:
    """The verdicts on a finished `VllmConfig`. `chosen` comes from `sizes_chosen`."""
    if not is_on() or config.model_config is None:
        return []
    return [
        *micro_batching(config),
        *_drafter(config),
        *_capture_sizes(config, chosen),
        *_piecewise(config),
        *_encoder(config),
        *_own_graphs(config),
    ]


def micro_batching(config: Any) -> Iterator[Verdict]:
    parallel, scheduler = config.parallel_config, config.scheduler_config
    if not parallel.use_ubatching or config.model_config is None:
        return
    # The replicas of a dense model run as engines of their own.
    in_step = parallel.data_parallel_size > 1 and config.model_config.is_moe
    if not (in_step or getattr(parallel, "dbo_schedule", None) == "all-reduce-overlap"):
        return
    longest = scheduler.max_num_seqs * config.model_config.max_model_len
    largest = {"prefill": min(_budget(config), longest), "decode": _largest_decode(config)}
    for kind, tokens in largest.items():
        threshold = getattr(parallel, f"dbo_{kind}_token_threshold")
        if threshold <= tokens:
            flag = "--enable-dbo" if parallel.enable_dbo else "--ubatch-size"
            yield Verdict(
                "micro-batching",
                "refuse",
                f"{flag} splits a {kind} step of {threshold} tokens or more, and such a step can "
                f"have {tokens}, so neighbours decide whether and where a request is split, with "
                f"or without graphs. Remove {flag}, or unset VLLM_BATCH_INVARIANT.",
            )
            return


def unreachable_drafter(name: str) -> Verdict:
    return Verdict(
        "drafter graphs",
        "warn",
        f"The graph manager of the drafter {name} cannot be reached. If it has piecewise graphs, "
        "neighbours decide whether a draft takes one.",
    )


def _drafter(config: Any) -> Iterator[Verdict]:
    drafter, mode = config.speculative_config, _mode(config)
    if drafter is None or drafter.method in _GRAPHLESS_DRAFTERS or mode == "NONE":
        return
    if drafter.method == "custom_class":
        yield unreachable_drafter(drafter.model)
        return
    if _is_v1(config):  # its drafters turn a mixed full graph into piecewise ones
        piecewise = mode != "FULL_DECODE_ONLY" and not drafter.enforce_eager
    else:
        piecewise = "PIECEWISE" in mode and drafter.method not in _NOT_PIECEWISE_ON_V2
        if drafter.use_multi_module_mtp():
            piecewise &= bool(getattr(config.compilation_config, "use_breakable_cudagraph", False))
    if piecewise:
        yield Verdict(
            "drafter graphs",
            "change",
            f"The {drafter.method} drafter has piecewise graphs of its own, and neighbours decide "
            "whether a draft takes one.",
        )


def _capture_sizes(config: Any, chosen: frozenset[str]) -> Iterator[Verdict]:
    if not chosen or _mode(config) == "NONE":
        return
    compilation, steps = config.compilation_config, _decode_steps(config)
    limits = {
        name: (compilation.max_cudagraph_capture_size, _largest_decode(config), "tokens")
        for name in _TOKEN_SIZES
    }
    if chosen & set(_DECODE_SIZES):
        requests = compilation.max_decode_cudagraph_capture_requests, max(steps), "requests"
        tokens = compilation.max_decode_cudagraph_capture_tokens, max(steps.values()), "tokens"
        limits.update(zip(_DECODE_SIZES, (requests, requests, tokens), strict=True))
    for name, (captured, needed, unit) in limits.items():
        if name in chosen and captured < needed:
            yield Verdict(
                "capture sizes",
                "warn",
                f"{name} ends the graphs at {captured} {unit}, and a decode step can have "
                f"{needed}, so load decides whether a decode takes a graph.",
            )
            return


def _piecewise(config: Any) -> Iterator[Verdict]:
    if "PIECEWISE" in (mode := _mode(config)):
        yield Verdict(
            "piecewise graphs",
            "warn",
            f"With cudagraph_mode {mode}, neighbours decide which kind of graph a request takes, "
            "if any. That is harmless only while all paths give the same bits.",
        )


def _encoder(config: Any) -> Iterator[Verdict]:
    # These graphs ignore `cudagraph_mode`.
    model = config.model_config
    wanted = config.compilation_config.cudagraph_mm_encoder
    if wanted and model.is_multimodal_model and not model.enforce_eager:
        yield Verdict(
            "encoder graphs",
            "warn",
            "With cudagraph_mm_encoder, other requests' media decide which graph encodes a "
            "request's own, if any.",
        )


def _own_graphs(config: Any) -> Iterator[Verdict]:
    drafter, owners = config.speculative_config, []
    # The V1 drafter captures these even under --enforce-eager.
    gemma = drafter is not None and _is_v1(config) and drafter.use_gemma4_mtp()
    if gemma and getattr(drafter.draft_model_config.hf_config, "use_ordered_embeddings", False):
        owners.append("Gemma4's drafter manages the graphs of its centroids")
    replay = getattr(config.compilation_config, "cudagraph_decoder_replay", False)
    v41 = any(name.startswith("DeepseekV41") for name in config.model_config.architectures or ())
    if replay and v41 and _mode(config) != "NONE":
        owners.append("DeepSeek V4.1 manages the graphs of its decoder replay")
    for owner in owners:
        message = f"{owner} itself, so whether neighbours choose among them is not checked."
        yield Verdict("a model's own graphs", "gap", message)


def _mode(config: Any) -> str:
    mode = config.compilation_config.cudagraph_mode
    return "NONE" if mode is None or config.model_config.enforce_eager else str(mode.name)


def _is_v1(config: Any) -> bool:
    return not getattr(config, "use_v2_model_runner", True)


def _budget(config: Any) -> int:
    scheduler = config.scheduler_config
    return int(scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens)


def _largest_decode(config: Any) -> int:
    return max(_decode_steps(config).values())


def _decode_steps(config: Any) -> dict[int, int]:
    """The tokens in a decode step, for each number of requests that fits the token budget."""
    drafter, requests = config.speculative_config, config.scheduler_config.max_num_seqs
    drafts = [config.num_speculative_tokens] * (requests + 1)
    if drafter is not None and drafter.uses_dynamic_speculative_decoding():
        dynamic = importlib.import_module("vllm.v1.spec_decode.dynamic.utils")
        schedule = drafter.num_speculative_tokens_per_batch_size
        drafts = dynamic.build_dynamic_sd_schedule_lookup(schedule, requests, drafts[0])
    steps = {count: count * (1 + drafts[count]) for count in range(1, requests + 1)}
    budget = _budget(config)
    return {count: tokens for count, tokens in steps.items() if tokens <= budget} or {1: budget}
