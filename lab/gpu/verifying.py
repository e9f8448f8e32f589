"""The case of `scripts/gpu` that serves a checkpoint of Llama 3 8B's shape from disk."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import transformers

from benchmarks import reference
from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab.engines import server
from lab.gpu.catalog import ON_CPU, PROGRESS
from lab.scenarios.audits import TRAINED

_RULE = "weights.content"
_MOST_SECONDS = 120  # for verify
_PATROL_SECONDS = 1 if ON_CPU else 60
_GRAPHS = '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'
_ON_GPU = "--no-enforce-eager", f"--compilation-config={_GRAPHS}", "--gpu-memory-utilization=0.02"
_FLAGS = (
    "--dtype=bfloat16",
    "--max-model-len=8192",
    "--max-num-batched-tokens=2048",
    "--num-gpu-blocks-override=1024",
    *(() if ON_CPU else (*_ON_GPU, f"--kv-cache-memory-bytes={1 << 32}")),
)


def eight_billion() -> dict[str, Any]:
    """Times `infersan verify` at its defaults, and then the patrol of a busy server's weights."""
    with tempfile.TemporaryDirectory() as folder:
        reference.write(Path(folder), "tiny" if ON_CPU else "8b", None)
        transformers.AutoTokenizer.from_pretrained(TRAINED).save_pretrained(folder)
        with server.serve(folder, *_FLAGS) as started:
            _ask(started.url, folder)
            parts, began = _summed(), time.monotonic()  # start-up has summed each once
            seen = _verify(started.url)
            print(PROGRESS, seen, flush=True)
            while (seconds := time.monotonic() - began) < _PATROL_SECONDS:
                _ask(started.url, folder)
            seen["parts of weights summed"] = f"{parts}, then {_summed()} after {seconds:.0f} s"
    passed = seen["outcome"] == "agrees" and (ON_CPU or seen["seconds"] < _MOST_SECONDS)
    return {"tokens": {}, "passed": passed, "seen": seen}


def _verify(url: str) -> dict[str, Any]:
    options = ["--prompt-tokens=100", "--max-tokens=8"] if ON_CPU else ["--device=cuda"]
    began, command = time.monotonic(), [sys.executable, "-m", "infersan", "verify", url, "--json"]
    found = json.loads(subprocess.run([*command, *options], stdout=subprocess.PIPE).stdout)
    longest = max((each["prompt_tokens"] or 0 for each in found["requests"]), default=0)
    kept = {key: found[key] for key in ("outcome", "verdict", "logprobs", "not_tested")}
    return kept | {"seconds": round(time.monotonic() - began), "longest prompt": longest}


def _ask(url: str, model: str) -> None:
    body = json.dumps({"model": model, "prompt": "A", "max_tokens": 32, "ignore_eos": True})
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", body.encode(), headers)
    urllib.request.urlopen(request, timeout=120).close()


def _summed() -> int:
    return summarize(read(Path(os.environ["INFERSAN_DIR"]), patience=10))["checks"].get(_RULE, 0)
