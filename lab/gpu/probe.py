"""The case of `scripts/gpu` that runs `infersan probe --soak` against `vllm serve`."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from lab import models, probing
from lab.engines import server
from lab.gpu.catalog import ON_CPU

ROUNDS = 3 if ON_CPU else 50


def soak(options: dict[str, Any]) -> dict[str, Any]:
    """A CPU has neither graphs nor invariant kernels, so there the soak must only judge."""
    folder = Path(os.environ["INFERSAN_DIR"]).parent
    launcher = folder / "vllm"  # a packed vLLM has no command
    launcher.write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m vllm.entrypoints.cli.main "$@"\n'
    )
    launcher.chmod(0o755)
    variables = {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "INFERSAN": "1",
        "INFERSAN_DIR": str(folder / "served"),
        # It warns that steps take different paths; the soak measures whether that does harm.
        "INFERSAN_SKIP": "graph.invariance",
    }
    if not ON_CPU:
        variables |= {"VLLM_BATCH_INVARIANT": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    flags = [_flag(name, value) for name, value in options.items()]
    with server.serve(models.tiny("llama"), "--dtype=bfloat16", *flags, env=variables) as served:
        path = "eager" if ON_CPU else "full"
        found = probing.probe(
            served.url, f"--soak={ROUNDS}", "--max-tokens=64", f"--require={path}"
        )
    judged = found["judged"] == ROUNDS and not found["doubts"]
    return {
        "passed": judged if ON_CPU else found["exit_code"] == 0,
        **{key: found[key] for key in ("verdict", "concurrency", "paths", "doubts")},
    }


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{'' if value else 'no-'}{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
