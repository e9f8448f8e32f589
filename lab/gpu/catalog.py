"""The cases of `scripts/gpu`, the modes that each runs in, and the rule that it must set off."""

import os
import time

# As under scripts/engine.
ON_CPU = os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or "SGLANG_USE_CPU_ENGINE" in os.environ
MODES = {
    "off": {"INFERSAN": "0"},
    "report": {"INFERSAN": "1"},
    "contain": {"INFERSAN": "contain"},
    "fixed": {
        "INFERSAN": "1",
        "INFERSAN_FIXES": "preemption-cache,draft-padding,fresh-request-prefill",
    },
    "deep": {"INFERSAN": "contain", "INFERSAN_DEEP": "1"},
    "gated": {"INFERSAN": "1", "INFERSAN_FIXES": "layer-gate"},
}
_LATE = ("block-overwritten", "block-bit-flipped", "kv-never-stored", "layer-never-stored")
_AT_A_HIT = ("cached-block-overwritten", "damaged-offload")
# With the rule that must name the victim.
DEFECTS = {
    "padded-prompt": "state.continuity",
    "fresh-row": "state.continuity",
    "damaged-load": "transfer.content",
    "swapped-layers": "transfer.content",
    "priority-preemption": "kv.written",
    "lost-cache": "kv.written",
    "damaged-weight": "weights.content",
    "frozen-branch": "graph.shadow",
    "moved-weight": "graph.addresses",
    "prefill-in-decode-graph": "graph.batch",
    "fresh-row-in-decode-graph": "graph.batch",
    **dict.fromkeys(("padding-write", "device-position", "negative-length"), "device.slots"),
    "stale-dummy-tables": "device.slots",
    "nan-in-cache": "device.finite",
    "dangling-index": "device.indices",
    **dict.fromkeys(("gathered-table", "foreign-input-token"), "device.inputs"),
    **dict.fromkeys(("foreign-sample", "zero-noise", "outside-the-grammar"), "sampler.choice"),
    **dict.fromkeys(_LATE + _AT_A_HIT, "kv.content"),
}
# The tiny model's kernels do not read what these get wrong.
HARMLESS = ("negative-length", "dangling-index", "prefill-in-decode-graph", "block-bit-flipped")
RANDOM = ("random-sampling", "random-drafts")
AUDITS = tuple(
    f"audit-{each}"
    for each in ("bfloat16", "fp8-kv", "fp8-weights", "drafts", "experts", "fp8-experts")
)
FEATURES = ("healthy-mla", "healthy-mtp", "healthy-eagle")
# With the rule that must fire.
MISMATCHES = {
    **dict.fromkeys(("replay-not-causal", "replay-rotary", "replay-drift"), "model.replay"),
    "replay-frozen-branch": "model.replay",
    "reference-misread": "model.reference",
    **dict.fromkeys(("damaged-int4", "damaged-int8", "damaged-fp8"), "weights.content"),
}
AUDITED = (*AUDITS, *FEATURES, *MISMATCHES, "verify-8b")
_LAYOUTS = "tp tp-deep past-the-communicator pp dp overlap drafts padding audit"
_OF_SGLANG = "healthy window drafts recurrent faults audits graphs host-tier nccl nixl"
SGLANG = tuple(f"sglang-{each}" for each in _OF_SGLANG.split())
# These judge their own servers.
SERVED = (*(f"nccl-{each}" for each in _LAYOUTS.split()), "healthy-nixl", *SGLANG)
PROGRESS = "so far:"  # the last such line of a log is shown if its run gives no result
OFFLOADING = ("healthy-offloading", "healthy-simple-offloading")
# For each layer-wise case: the path that it must take, and whether its race is lost often enough
# to insist on a wrong answer.
RACES = {
    "layer-race": ("eager", True),
    "layer-race-doubled": ("eager", True),
    "layer-race-compiled": ("piecewise", True),
    "layer-late-wait": ("eager", False),
    "layer-full-graph": ("full", False),
}
CASES = {
    **dict.fromkeys(DEFECTS, ("contain",)),
    **dict.fromkeys(("padded-prompt", "fresh-row"), ("report", "contain", "fixed")),
    "priority-preemption": ("contain", "fixed"),
    "frozen-branch": ("deep",),
    **dict.fromkeys(("healthy-hybrid", "healthy-gdn", "healthy-llama"), ("fixed", "deep")),
    "healthy-compiled": ("report", "deep"),
    "healthy-invariant": ("deep",),
    "healthy-breakable": ("report",),
    "healthy-idle": ("contain",),
    **dict.fromkeys(_LATE, ("report",)),
    "healthy-same-bytes": ("contain",),
    **dict.fromkeys(("collectives-in-a-graph", "fix-probes", "fix-sparse-indices"), ()),
    **dict.fromkeys(("drafter-graphs", "fix-drafter-graphs"), ()),
    "probe-soak": (),
    **dict.fromkeys(RANDOM, ("report", "contain")),
    "damaged-weight": ("report",),
    "weight-sums": (),
    "damaged-load": ("deep",),
    **dict.fromkeys(AUDITED, ("report",)),
    **dict.fromkeys(("replay-frozen-branch", *FEATURES, *SERVED), ("contain",)),
    **dict.fromkeys(OFFLOADING, ("contain",)),
    **dict.fromkeys(RACES, ("report", "gated")),
    "layer-race-doubled": ("report", "contain", "gated"),
}


def seconds_left() -> float:
    """For a case that serves for as long as it may. Some are kept back for its end."""
    return float(os.environ.get("LAB_DEADLINE", "inf")) - time.time() - 25
