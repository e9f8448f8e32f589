"""What infersan adds to a step on a GPU, with every default rule on.

    scripts/gpu --benchmark 8b --context 1024

Two starts of an engine differ by more than the effect. So one engine runs with its hooks on and
off in turn, and each pair of turns gives one ratio. See docs/performance.md.
"""

import argparse
import cProfile
import fcntl
import gc
import inspect
import json
import math
import os
import pstats
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wrapt
from vllm import LLM, SamplingParams

import infersan
from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab.gpu import races
from lab.gpu.command import ON_CPU

_SHAPE = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)
SHAPES = {
    "8b": dict(zip(_SHAPE, (4096, 14336, 32, 32, 128256), strict=True)),
    "0.6b": dict(zip(_SHAPE, (1024, 3072, 28, 16, 151936), strict=True)),
    "tiny": dict(zip(_SHAPE, (128, 256, 2, 8, 512), strict=True)),
}
BATCHES, SHORT, LONG, STEPS = ((1, 4), 32, 256, 8) if ON_CPU else ((1, 64, 256), 32, 8192, 64)
# Requests at a time, and how many a turn serves; and the ranges of their prompts and answers.
TRAFFIC = {2: 3} if ON_CPU else {1: 2, 16: 32, 128: 192}
PROMPTS, ANSWERS = (50, 300), (2, 4) if ON_CPU else (30, 130)
_GRAPHS = 1, 2, 4, 8, 16, 32, 64, 96, 128, 256, 384
_SETTLING = 6
_PACKAGE = str(Path(infersan.__file__).parent)


class Work(NamedTuple):
    prompts: Callable[[], list[list[int]]]
    steps: int  # 0 for the prefill alone


class Switch:
    """Takes every hook of infersan's out of the engine, and puts it back."""

    def __init__(self) -> None:
        self._hooks: list[tuple[Any, str, Any, Any]] = []
        gc.unfreeze()
        for owner in gc.get_objects():
            is_shared = isinstance(owner, type) or inspect.ismodule(owner)
            home = type(owner).__module__
            if is_shared:
                home = owner.__module__ if isinstance(owner, type) else owner.__name__
            if (
                isinstance(home, str)
                and home.startswith("vllm")
                and type(owner) is not wrapt.FunctionWrapper
            ):
                for name, value in list(getattr(owner, "__dict__", {}).items()):
                    self._note(owner, name, value, is_shared)
        gc.freeze()
        replay = torch.cuda.CUDAGraph.replay
        if _is_ours(replay):
            stock = inspect.getclosurevars(replay).nonlocals["replay"]
            self._hooks.append((torch.cuda.CUDAGraph, "replay", replay, stock))

    def _note(self, owner: Any, name: str, value: Any, is_shared: bool) -> None:
        if type(value) is wrapt.FunctionWrapper:
            if _is_ours(value._self_wrapper):
                self._hooks.append((owner, name, value, value.__wrapped__))
        elif _is_ours(value) and not is_shared:
            self._hooks.append((owner, name, value, None))

    def names(self) -> list[str]:
        return sorted({name for _, name, _, _ in self._hooks})

    def turn(self, on: bool) -> None:
        for owner, name, hook, stock in self._hooks:
            if on or stock is not None:
                setattr(owner, name, hook if on else stock)
            elif name in vars(owner):
                delattr(owner, name)


def _is_ours(value: Any) -> bool:
    is_code = inspect.isfunction(value) or inspect.ismethod(value)
    return is_code and value.__module__.startswith("infersan")


def start(shape: str, context: int) -> Any:
    folder = Path(tempfile.mkdtemp())
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **SHAPES[shape]}
    config |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2 * LONG}
    (folder / "config.json").write_text(json.dumps(config))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    races.allow_old_torch()
    token_bytes = config["num_hidden_layers"] * 8 * 128 * 4
    on_gpu = {
        "attention_backend": "TRITON_ATTN",
        "compilation_config": {"cudagraph_capture_sizes": list(_GRAPHS)},
        "gpu_memory_utilization": 0.3,
        "kv_cache_memory_bytes": token_bytes * max(BATCHES) * (max(context, 64) + 3 * STEPS),
    }
    return LLM(
        str(folder),
        load_format="dummy",
        dtype="float32" if ON_CPU else "bfloat16",
        skip_tokenizer_init=True,
        max_model_len=LONG + 8,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=LONG,
        **({"enforce_eager": True, "block_size": 32} if ON_CPU else on_gpu),
    )


def cases(llm: Any, contexts: list[int]) -> dict[str, Work]:
    """A decode case's prompts stay in the prefix cache, but for one token, to keep turns short."""
    vocabulary = range(llm.model_config.get_vocab_size())

    def draw(rows: int, length: int) -> list[list[int]]:
        return [random.choices(vocabulary, k=length) for _ in range(rows)]

    found = {
        f"batch {rows}, context {context}": Work(draw(rows, context + 1).copy, STEPS)
        for context in contexts
        for rows in BATCHES
    }
    return found | {f"prefill of {LONG}": Work(lambda: draw(1, LONG), 0)}


def turn(llm: Any, work: Work, profile: Any = None) -> float:
    """Seconds for a decode step, or for the prefill. Only the engine core runs."""
    engine, steps = llm.llm_engine, work.steps
    core, most = engine.engine_core.engine_core, steps + 2 * _SETTLING if steps else 1
    params = SamplingParams(temperature=0, max_tokens=most, ignore_eos=True, detokenize=False)
    names = []
    for prompt in work.prompts():
        names.append(os.urandom(8).hex())
        engine.add_request(names[-1], {"prompt_token_ids": prompt}, params)

    def step() -> None:
        core.post_step(model_executed=core.step_fn()[1])

    for _ in range(steps and _SETTLING):
        step()
    began = time.perf_counter()
    if profile:
        profile.enable()
    for _ in range(steps):
        step()
    while not steps and core.scheduler.has_unfinished_requests():
        step()
    taken = time.perf_counter() - began
    if profile:
        profile.disable()
    engine.abort_request(names)
    while core.scheduler.has_requests() or core.batch_queue:
        step()
    return taken / (steps or 1)


def serve(llm: Any, concurrency: int, seed: int) -> float:
    """Seconds for a turn of traffic, in which a request arrives whenever another has finished."""
    engine, draw, salt = llm.llm_engine, random.Random(seed), os.urandom(8).hex()
    core, waiting = engine.engine_core.engine_core, []
    for number in range(TRAFFIC[concurrency]):
        tokens = draw.choices(range(500), k=draw.randrange(*PROMPTS))
        prompt = {"type": "token", "prompt_token_ids": tokens, "cache_salt": salt}
        params = SamplingParams(
            temperature=0.7, max_tokens=draw.randrange(*ANSWERS), ignore_eos=True, detokenize=False
        )
        arguments = f"{salt}-{number}", prompt, params
        waiting.append(engine.input_processor.process_inputs(*arguments, ("generate",)))
    room, began = concurrency, time.perf_counter()
    while waiting or core.scheduler.has_requests() or core.batch_queue:
        while waiting and room:
            core.add_request(*core.preprocess_add_request(waiting.pop()))
            room -= 1
        clients, executed = core.step_fn()
        core.post_step(model_executed=executed)
        room += sum(output.finished for its in (clients or {}).values() for output in its.outputs)
    return time.perf_counter() - began


def warm(llm: Any, work: Work) -> None:
    """With the hooks on, so that the books know who wrote the cached prompts."""
    turn(llm, work._replace(steps=0))
    turn(llm, work)


def compare(switch: Switch, seconds: float, timed: Callable[[int], float]) -> str:
    """`timed` runs a turn, and is given the number of its pair."""
    times: dict[bool, list[float]] = {True: [], False: []}
    deadline = time.monotonic() + seconds
    while len(times[True]) < 4 or time.monotonic() < deadline:
        for on in (True, False)[:: 1 if len(times[True]) % 2 else -1]:
            switch.turn(on)
            times[on].append(timed(len(times[on])))
    switch.turn(True)
    ratios = [on / off - 1 for on, off in zip(times[True], times[False], strict=True)]
    mean, count = statistics.mean(ratios), len(ratios)
    quantile = 1.96 + 2.4 / (count - 1) + 3.5 / (count - 1) ** 2  # Student's, to within 1%
    half = quantile * statistics.stdev(ratios) / math.sqrt(count)
    return (
        f"off {1e3 * statistics.median(times[False]):8.3f} ms, {mean:+.2%} "
        f"(95%: {mean - half:+.2%} to {mean + half:+.2%}; median {statistics.median(ratios):+.2%}; "
        f"{count} pairs)"
    )


def profile(llm: Any, work: Work) -> None:
    profiler = cProfile.Profile()
    turn(llm, work, profiler)
    by_file: Counter[str] = Counter()
    for (path, _, _), (_, _, own, _, _) in pstats.Stats(profiler).stats.items():
        if path.startswith(_PACKAGE):
            by_file[path.removeprefix(f"{_PACKAGE}/")] += 1e6 * own / STEPS
    print(f"  under the profiler: {by_file.total():.0f} µs a step in infersan")
    print("    " + ", ".join(f"{name} {own:.0f}" for name, own in by_file.most_common()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--seconds", type=float, default=15, help="for each case")
    parser.add_argument("--context", type=int, default=0, help="also time steady decodes")
    options = parser.parse_args()
    if options.context not in range(0, LONG - 2 * STEPS, SHORT):
        parser.error(f"--context must be a multiple of {SHORT} below {LONG - 2 * STEPS}")
    runs = Path(os.environ["INFERSAN_DIR"])
    # Engines start side by side, and one is timed only while no other is at work.
    with (runs.parent / "overhead.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        llm = start(options.shape, options.context)
        for work in cases(llm, [SHORT]).values():
            warm(llm, work)
        for concurrency in TRAFFIC:
            serve(llm, concurrency, 0)
        switch = Switch()
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(f"{options.shape}: switching {', '.join(switch.names())}")
        for concurrency in TRAFFIC:
            result = compare(switch, options.seconds, partial(serve, llm, concurrency))
            print(options.shape, f"{f'traffic, {concurrency} at a time':24}", result, flush=True)
        contexts = sorted({SHORT, options.context}) if options.context else []
        for name, work in cases(llm, contexts).items() if contexts else ():
            warm(llm, work)
            result = compare(switch, options.seconds, lambda _, work=work: turn(llm, work))
            print(options.shape, f"{name:24}", result)
            if name in (f"batch {rows}, context {SHORT}" for rows in (1, max(BATCHES))):
                profile(llm, work)
    report = summarize(read(runs))
    print({key: report[key] for key in ("checks", "paths", "errors", "violations_seen")})
    print([(each["invariant"], each["message"]) for each in report["violations"][:3]])
    return int(bool(report["violations"] or report["internal_errors"]))


if __name__ == "__main__":
    sys.exit(main())
