"""The layer-wise cases of `scripts/gpu`: real copies on a real stream, racing the model."""

import fcntl
import os
from pathlib import Path
from typing import Any

from lab.gpu.catalog import ON_CPU
from lab.models import layerwise as layerwise_model
from lab.scenarios import layerwise
from lab.scenarios.defects import prompt

# Each prefix is about 1.4 times the last, from a copy that always wins to one that always loses.
LENGTHS = [64, 128] if ON_CPU else [round(16 * 2 ** (n / 2)) * 32 for n in range(12)]
ROUNDS = 2 if ON_CPU else 10
_LONG = {"max_model_len": LENGTHS[-1] + 32, "max_num_batched_tokens": 2048}
_LONG |= {"num_gpu_blocks_override": LENGTHS[-1] // 32 + 8, "kv_cache_memory_bytes": 1 << 30}
_LONG_LLAMA = {**_LONG, "hf_overrides": {"max_position_embeddings": 1 << 15}}
_EAGER = {"enforce_eager": True, "compilation_config": {"mode": 0}}


def indexed(options: dict[str, Any], width: int, compiled: bool = False) -> dict[str, Any]:
    """The indexer reads `width` float32 keys a token, and does not wait."""
    path = _piecewise() if compiled and not ON_CPU else _EAGER
    return _race("indexed", 4, indexer={"width": width}, **options | _LONG | path)


def late_wait(options: dict[str, Any]) -> dict[str, Any]:
    """Attention waits after its kernel, which gets the buffer as a bare pointer."""
    with layerwise.break_waits("late"):
        return _race("llama", 4, **options | _LONG_LLAMA | _EAGER)


def full_graph(options: dict[str, Any]) -> dict[str, Any]:
    """One token is left to compute, so the step that loads replays the decode graph."""
    return _race("llama", 1, **options | _LONG_LLAMA)


def _piecewise() -> dict[str, Any]:
    splits = ["vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"]
    compilation = {
        "mode": 3,
        "backend": "inductor",
        "cudagraph_mode": "PIECEWISE",
        "splitting_ops": [*splits, layerwise_model.OPERATOR],
        "cudagraph_capture_sizes": [1, 4],
    }
    return {"compilation_config": compilation}


def _race(kind: str, rest: int, **options: Any) -> dict[str, Any]:
    """Each prompt is a loaded prefix and `rest` more tokens."""
    questions = {str(length): prompt(length, length + rest) for length in LENGTHS}
    llm = layerwise.start(kind, **options)
    right, tokens, wrong = {}, {}, []
    # Engines share the card and its copy engines, so one races only while no other serves.
    with (Path(os.environ["INFERSAN_DIR"]).parents[1] / "race.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        for key, question in questions.items():
            layerwise.ask(llm, "saved", question[:-rest], 1, save=key)
            right[key] = layerwise.ask(llm, "patient", question, load=key, patient=True)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for turn in range(ROUNDS):
            for key, question in questions.items():
                name = f"prefix-{key}-round-{turn}"
                tokens[name] = layerwise.ask(llm, name, question, load=key)
                if tokens[name] != right[key]:
                    wrong.append(name)
    return {"tokens": tokens, "wrong": wrong}
