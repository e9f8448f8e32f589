"""What the rules on values can check in this server. Whatever they cannot is said."""

from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import options

RULES = ["device.inputs", "sampler.choice", "device.finite"]
INPUTS, CHOICE, FINITE = RULES
TEXT, CONTENT = "output.text", "kv.content"


def unchecked(scheduler: Any, recorder: Recorder) -> list[str]:
    """The rules that get no events in a scheduler's process."""
    off, guard = [TEXT], Guard(recorder, "the hook on device tensors", [INPUTS, CHOICE])
    if (obstacles := guard(_obstacles, scheduler)) is None:
        return [*off, INPUTS, CHOICE]
    for rules, reason, holds in obstacles:
        if holds:
            recorder.not_covered(rules, reason)
            off += rules
    return off if scheduler.is_generation else [*off, CHOICE]


def unsummed(scheduler: Any, recorder: Recorder, obstacle: str, *, has_loads: bool) -> list[str]:
    """The same for `kv.content`. `obstacle` says why slots are not followed, if they are not."""
    guard = Guard(recorder, "the patrol of the cache", [CONTENT])
    return [] if guard(_is_summed, scheduler, recorder, obstacle, has_loads) else [CONTENT]


def _is_summed(scheduler: Any, recorder: Recorder, obstacle: str, has_loads: bool) -> bool:
    from infersan.instrument.sglang.values.slot_sums import buffers_of  # it needs torch

    pool = type(scheduler.token_to_kv_pool_allocator.get_kvcache()).__name__
    reasons = {
        obstacle: bool(obstacle),
        "KV that is loaded from elsewhere": has_loads,
        f"the layout of this {pool}": not obstacle and buffers_of(scheduler) is None,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), ""):
        recorder.not_covered([CONTENT], reason)
        return False
    if pool in ("SWAKVPool", "HybridLinearKVPool"):
        recorder.not_covered([CONTENT], "sliding-window layers and recurrent states")
    return True


def has_text_hook(scheduler: Any) -> bool:
    from sglang.srt.environ import envs

    return bool(scheduler.is_generation and not envs.SGLANG_RUST_SERVER.get())


def _obstacles(scheduler: Any) -> list[tuple[list[str], str, bool]]:
    both, sampler = [INPUTS, CHOICE], getattr(scheduler.tp_worker.model_runner, "sampler", None)
    is_multiplexed = getattr(scheduler, "enable_pdmux", False)
    replays = options.read("exec.features.enable_encoder_swa_bounded_replay")
    has_own_sampler = scheduler.is_generation and type(sampler).__name__ != "Sampler"
    return [
        (both, "a diffusion model", scheduler.dllm_config is not None),
        (both, "a model that rewrites its context", scheduler.uocr_runtime is not None),
        (both, "prefill and decode multiplexed on one device", is_multiplexed),
        ([INPUTS], "an encoder-decoder model", scheduler.model_config.is_encoder_decoder),
        ([INPUTS], "the model replays the end of each prefix hit", bool(replays)),
        ([TEXT], "the Rust front end", not has_text_hook(scheduler) and scheduler.is_generation),
        ([CHOICE], "a sampler other than SGLang's own", has_own_sampler),
        ([CHOICE], "synthetic or lenient acceptance of drafts", _is_lenient(scheduler)),
    ]


def _is_lenient(scheduler: Any) -> bool:
    from sglang.srt.environ import envs

    if scheduler.spec_algorithm.is_none():
        return False
    limits = {options.read(f"spec.speculative_accept_threshold_{of}") for of in ("single", "acc")}
    return limits != {1} or envs.SGLANG_SIMULATE_ACC_LEN.get() > 0
