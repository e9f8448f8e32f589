"""What the GPU benchmarks share: the models' shapes, the traffic, and the comparison in turns."""

import argparse
import asyncio
import contextlib
import fcntl
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from lab.gpu.catalog import ON_CPU

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size"
SHAPES = {
    "8b": (4096, 14336, 32, 32, 128256),
    "0.6b": (1024, 3072, 28, 16, 151936),
    "tiny": (128, 256, 2, 8, 512),
}
# Requests at a time, and how many a turn serves. A request arrives whenever another has finished.
LOADS = {2: 3} if ON_CPU else {1: 1, 16: 24, 128: 160, 256: 512}
FULL_LOAD = max(LOADS)
PROMPTS, ANSWERS = (50, 300), (30, 130)
_ANSWERS = (2, 4) if ON_CPU else ANSWERS
_GRAPHS = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512]
_LEAST_ROUNDS = 4


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--seconds", type=float, default=30, help="for each concurrency")
    return parser.parse_args()


def model(shape: str) -> str:
    """The folder of a Llama with no weights."""
    folder = Path(tempfile.mkdtemp())
    config = dict(zip(_FIELDS.split(), SHAPES[shape], strict=True))
    kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    heads = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps({**kind, **config, **heads}))
    return str(folder)


def options(shape: str) -> dict[str, object]:
    common = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 512}
    common |= {"max_num_seqs": 2 * FULL_LOAD, "max_num_batched_tokens": 8192}
    if ON_CPU:
        return common | {"dtype": "float32", "enforce_eager": True, "block_size": 32}
    return common | {
        "dtype": "bfloat16",
        "compilation_config": {"cudagraph_capture_sizes": _GRAPHS},
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": SHAPES[shape][2] * 8 * 128 * 4 * FULL_LOAD * 384,
    }


def requests(concurrency: int) -> list[tuple[list[int], int]]:
    """Prompts and the lengths of their answers. They are the same in every turn, so that no turn
    meets a shape for which a kernel has yet to be compiled."""
    draw = random.Random(concurrency)
    prompts = (
        draw.choices(range(500), k=draw.randrange(*PROMPTS)) for _ in range(LOADS[concurrency])
    )
    return [(prompt, draw.randrange(*_ANSWERS)) for prompt in prompts]


def post(url: str, concurrency: int, body: Callable[[list[int], int], dict], counts: str) -> float:
    """Seconds for a turn over HTTP. `body` is given a prompt and the length of its answer, and
    `counts` is the field of a reply that counts its tokens."""
    salt = {"cache_salt": os.urandom(8).hex()}

    async def ask(session: Any, prompt: list[int], answer: int) -> None:
        async with session.post(url, json=body(prompt, answer) | salt) as reply:
            assert (await reply.json())[counts]["completion_tokens"] == answer

    async def turn() -> float:
        connector = aiohttp.TCPConnector(limit=concurrency)
        async with aiohttp.ClientSession(connector=connector) as session:
            asked, began = requests(concurrency), time.perf_counter()
            await asyncio.gather(*(ask(session, *each) for each in asked))
            return time.perf_counter() - began

    return asyncio.run(turn())


@contextlib.contextmanager
def starting() -> Iterator[Callable[[], None]]:
    """Benchmarks start side by side. Each calls the result to wait until it has the machine."""
    with Path(os.environ["INFERSAN_DIR"]).with_name("benchmark.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)

        def alone() -> None:
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)

        yield alone


def compare(sides: Sequence[str], turn: Callable[[str], float], seconds: float) -> str:
    """Each round gives every side a turn, in a new order, and so one ratio to the first side."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    deadline, rounds, draw = time.monotonic() + seconds, 0, random.Random(0)
    while rounds < _LEAST_ROUNDS or time.monotonic() < deadline:
        rounds += 1
        for side in draw.sample(sides, len(sides)):
            times[side].append(turn(side))
    base = times.pop(sides[0])
    said = [f"{rounds} rounds, {sides[0]} {statistics.median(base):.3f} s"]
    for side, taken in times.items():
        ratios = [its / other - 1 for its, other in zip(taken, base, strict=True)]
        quantile = 1.96 + 2.4 / (rounds - 1) + 3.5 / (rounds - 1) ** 2  # Student's, to within 1%
        half = quantile * statistics.stdev(ratios) / math.sqrt(rounds)
        mean, median = statistics.mean(ratios), statistics.median(ratios)
        said.append(f"{side} {mean:+.2%} ±{half:.2%} (median {median:+.2%})")
    return "; ".join(said)
