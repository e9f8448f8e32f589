"""The cases of `scripts/gpu` for model.replay, with a trained model."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import infersan
from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import model as faults
from lab.faults import weights
from lab.gpu import graphs
from lab.gpu.catalog import ON_CPU, PROGRESS, seconds_left
from lab.models import wide
from lab.scenarios.audits import TRAINED, Prose

_SECONDS = float(os.environ.get("LAB_AUDIT_SECONDS", "1" if ON_CPU else "120"))
_MODEL = models.tiny("llama") if ON_CPU else TRAINED
_EXPERTS = os.environ.get("LAB_TRAINED_EXPERTS", "ibm-granite/granite-3.1-1b-a400m-instruct")
_FP8 = None if ON_CPU else "fp8"
# vLLM would choose FlashAttention 4 for this, which needs a compiler that the wheel lacks.
_FP8_KV = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
_GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 8, 32, 128]}
_COMPILED = {} if ON_CPU else {"compilation_config": _GRAPHS}
_DRAFTS = driver.ngram(3) | ({} if ON_CPU else {"method": "ngram_gpu"})
_DRIFTS = 0.005, 0.01, 0.02, 0.04, 0.08, 0.16
_ROUNDS = 4  # of 8 requests, at each drift


def _audits() -> dict[str, Any]:
    return summarize(read(Path(os.environ["INFERSAN_DIR"]), patience=10))["audits"]


def _start(options: dict[str, Any], model: str = _MODEL, backend: str | None = None) -> Prose:
    """By default with the attention backend that vLLM chooses."""
    llm = driver.start(model, **options | {"dtype": "bfloat16", "attention_backend": backend})
    return Prose(llm, seed=int.from_bytes(os.urandom(3)), longest=300)


def healthy(
    options: dict[str, Any], model: str = _MODEL, seconds: float = _SECONDS, **more: Any
) -> dict[str, Any]:
    prose = _start(options | _COMPILED | more, model)
    deadline = time.time() + max(1, min(seconds, seconds_left()))
    while time.time() < deadline:
        prose.serve_until(min(deadline, time.time() + 20), 8, 40)
        print(PROGRESS, _audits(), flush=True)
    prose.serve(8, 24)  # which waits for the reference
    seen = _audits()
    return {"tokens": {}, "passed": bool(seen["clean"] and seen["reference_ratio"]), "seen": seen}


def feature(options: dict[str, Any], model: Callable[[], str], **more: Any) -> dict[str, Any]:
    return healthy(options, model(), min(_SECONDS, 10), **more)


def drafted(options: dict[str, Any], method: str) -> dict[str, Any]:
    drafts = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        return feature(options, wide.mla, speculative_config=drafts)
    return feature(options, wide.llama, speculative_config=drafts | {"model": wide.eagle()})


def experts(options: dict[str, Any], **more: Any) -> dict[str, Any]:
    return healthy(options, models.tiny("moe") if ON_CPU else _EXPERTS, **more)


def quantized(options: dict[str, Any], model: Callable[[], str]) -> dict[str, Any]:
    """Healthy traffic must be silent, and then one bit of a packed weight is flipped."""
    weights.in_a_step(weights.flip_packed_bit)
    prose = _start(options, model())
    for _ in range(1 if ON_CPU else 8):
        prose.serve(8, 24)
    early, seen = infersan.check(prose.llm), _audits()
    driver.run(prose.llm, [Job("victim", models.prompt(1, 9), 4)])
    is_named = any(weights.MODULE in each["message"] for each in infersan.check(prose.llm))
    return {"tokens": {}, "passed": is_named and not early, "seen": seen}


def misread(options: dict[str, Any]) -> dict[str, Any]:
    faults.misread_weight()
    (prose := _start(options)).serve(8, 32)
    found = [violation["details"][0] for violation in infersan.check(prose.llm)]
    passed = any("departs is layers.1.mlp.down_proj" in each for each in found)
    return {"tokens": {}, "passed": passed, "seen": _audits()}


def struck(fault: Callable[[], None], options: dict[str, Any]) -> dict[str, Any]:
    """Under `contain`, a fault of the graphs must end with the first violation."""
    fault()
    backend = options.get("attention_backend") if fault is graphs.add_shortcut else None
    (prose := _start(options, backend=backend)).serve(8, 32)
    first = _audits()
    prose.serve(8, 32)
    seen = _audits()
    is_cured = seen["mismatched"] == first["mismatched"] and seen["clean"] > first["clean"]
    passed = seen["mismatched"] > 0 and is_cured == (fault is graphs.add_shortcut)
    return {"tokens": {}, "passed": passed, "seen": seen}


def smallest_drift(options: dict[str, Any]) -> dict[str, Any]:
    """Of every layer's decode attention."""
    error = torch.zeros((), device="cpu" if ON_CPU else "cuda")
    faults.decode_kernel(error, "layers.")
    prose, seen = _start(options), {}
    prose.serve(8, 64)
    for drift in _DRIFTS:
        error.fill_(drift)
        before = _audits()
        for _ in range(_ROUNDS):
            prose.serve(8, 64)
            if is_caught := bool(infersan.check(prose.llm)):
                break
        tokens = sum(n - before["tokens"].get(path, 0) for path, n in _steps(_audits()))
        seen[drift] = f"{'caught' if is_caught else 'missed'} in {tokens} tokens"
        print(PROGRESS, seen, flush=True)
        if is_caught:
            break
    return {"tokens": {}, "passed": is_caught, "seen": seen}


def _steps(audits: dict[str, Any]) -> list[tuple[str, int]]:
    return [each for each in audits["tokens"].items() if each[0] in ("eager", "piecewise", "full")]


CASES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "audit-bfloat16": healthy,
    "audit-fp8-kv": partial(healthy, **({} if ON_CPU else _FP8_KV)),
    "audit-fp8-weights": partial(healthy, quantization=_FP8),
    "audit-drafts": partial(healthy, speculative_config=_DRAFTS),
    "audit-experts": experts,
    "audit-fp8-experts": partial(experts, quantization=_FP8),
    "healthy-mla": partial(feature, model=wide.mla),
    "healthy-mtp": partial(drafted, method="mtp"),
    "healthy-eagle": partial(drafted, method="eagle"),
    "damaged-int4": partial(quantized, model=partial(wide.compressed, "W4A16", "pack-quantized")),
    "damaged-int8": partial(quantized, model=partial(wide.compressed, "W8A8", "int-quantized")),
    "damaged-fp8": partial(quantized, model=wide.fp8_blocks),
    "replay-not-causal": lambda options: struck(faults.not_causal, options | _COMPILED),
    "replay-rotary": partial(struck, faults.rotary_in_decode),
    "replay-frozen-branch": partial(struck, graphs.add_shortcut),
    "replay-drift": smallest_drift,
    "reference-misread": misread,
}
