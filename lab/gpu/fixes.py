"""The graph fixes on a GPU. Each check needs a process of its own, and installs its fix itself."""

import os
from collections.abc import Callable
from typing import Any

import torch

from infersan.catalog import FIXES
from infersan.fixes import installation

_ON_GPU = os.environ.get("VLLM_TARGET_DEVICE") != "cpu"
_DEVICE = "cuda" if _ON_GPU else "cpu"


def _install(*names: str) -> dict[str, bool]:
    states: list[Any] = []
    installation.install(names, states.append)
    return {state.name: state.applied for state in states}


def probes() -> dict[str, Any]:
    """A front end that has initialised CUDA cannot fork its engine."""
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    early = torch.cuda.is_initialized()
    applied = _install(*FIXES)
    late = torch.cuda.is_initialized()
    passed = not late and applied["batch-invariance"] and applied["layer-gate"]
    return {"passed": passed, "applied": applied, "CUDA before": early, "CUDA after": late}


def sparse_indices() -> dict[str, Any]:
    """The real operator, with stand-ins for its two kernels, replayed after a rollback."""
    from lab.models import sparse

    def seen() -> list[int]:
        step = sparse.Step([[5, 6], [0, 0]], device=_DEVICE)
        step.run()
        replay: Callable[[], Any] = step.run
        if _ON_GPU:  # a sync would fail the capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step.run()
            replay = graph.replay
        step.lengths[0] -= 2
        replay()
        return [len(row) for row in sparse.slots(step.buffer[: step.tokens])]

    stock, applied, fixed = seen(), _install("sparse-indices"), seen()
    passed = (stock, fixed) == ([6] * 4, [3, 4, 0, 0])
    return {"passed": passed, "applied": applied, "stock": stock, "fixed": fixed}


def _drafter(fixed: bool) -> dict[str, Any]:
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = str(int(_ON_GPU))
    from lab import models
    from lab.engines import driver

    if not _ON_GPU:  # only the wiring can be tried there
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

        CPUAttentionBackend.supports_batch_invariance = lambda: True
    applied = _install("batch-invariance") if fixed else {}
    model = models.tiny("llama")
    graphs = {
        "enforce_eager": False,
        "dtype": "bfloat16",
        # Breakable graphs are piecewise without the wait for torch.compile.
        "compilation_config": {
            "cudagraph_mode": "FULL_AND_PIECEWISE",
            "use_breakable_cudagraph": True,
            "cudagraph_capture_sizes": [1, 2, 4, 8],
        },
        "attention_backend": "TRITON_ATTN",
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": 1 << 28,
    }
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    llm = driver.start(model, speculative_config=drafts, **(graphs if _ON_GPU else {}))
    tokens = driver.run(llm, [driver.Job("a", [1, 2, 3, 4, 5], 8)])["a"].tokens
    runner = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
    target = runner.cudagraph_manager.cudagraph_mode.name
    drafter = runner.speculator.prefill_cudagraph_manager.cudagraph_mode.name
    due = "FULL_AND_PIECEWISE" if _ON_GPU else "NONE"
    passed = len(tokens) == 8 and (target, drafter) == (due, "NONE" if fixed else due)
    passed &= ("init_cudagraph_manager" in vars(runner.speculator)) == fixed
    modes = {"target": target, "drafter": drafter}
    return {"passed": passed, "applied": applied, "tokens": tokens, **modes}


CHECKS: dict[str, Callable[[], dict[str, Any]]] = {
    "probes leave CUDA alone": probes,
    "sparse indices in a graph": sparse_indices,
    "stock drafter has piecewise graphs": lambda: _drafter(False),
    "fixed drafter has no graphs": lambda: _drafter(True),
}
