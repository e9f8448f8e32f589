"""What infersan adds to one engine's time on a GPU, with every default rule on.

    scripts/gpu --benchmark 8b 0.6b

Two starts of an engine differ by more than the effect. So one engine serves the same traffic in
turns: with no hooks, with hooks that check nothing, without replays, and in each mode.
See docs/performance.md.
"""

import mmap
import os
import queue
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
from vllm import LLM, SamplingParams
from vllm.v1.engine.core import EngineCore

from benchmarks import traffic
from benchmarks.switch import Switch
from infersan.dashboards.report import summarize
from infersan.instrument.vllm.replay import turns
from infersan.trace.reader import read

SIDES = "off", "floor", "unaudited", "report", "contain"
AT_FULL_LOAD = "off", "unaudited", "report"  # whose turns are long
# Parts of the names of infersan's kernels. vLLM's steps use neither of torch's two reductions.
KERNELS = {
    "the step's check": ("check_step",),
    "kv.content": ("_checksums",),
    "weights.content": ("ReduceOp<long", "MinMaxOps"),
}


class Floor:
    """The least that hooks in Python can cost: seven that encode a few fields, and one launch."""

    def __init__(self, core: Any) -> None:
        scheduler, worker = core.scheduler, core.model_executor.driver_worker.worker
        cache, runner = scheduler.kv_cache_manager, worker.model_runner
        self._ring = mmap.mmap(-1, 1 << 25)
        self._ring[:] = bytes(1 << 25)  # as infersan does, so that no turn pays for page faults
        self._encode = msgspec.msgpack.Encoder(enc_hook=memoryview).encode
        launch: Callable[[], None] = type(None)
        if not traffic.ON_CPU:
            self._tensor, graph = torch.zeros(256, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._tensor += 1
            launch = partial(torch._C._CUDAGraph.replay, graph)
        self._fields = {
            (scheduler, "schedule"): _scheduled,
            (scheduler, "update_from_output"): lambda _, step, o: (o.req_ids, o.sampled_token_ids),
            (cache.block_pool, "get_new_blocks"): lambda got, *_: [b.block_id for b in got],
            (cache, "free"): lambda _, request: request.request_id,
            (worker, "execute_model"): lambda _, step: step.total_num_scheduled_tokens,
            (runner, "prepare_attn"): lambda _, b, *__: (b.req_ids, b.num_computed_tokens_np.data),
            (runner, "sample"): lambda *_: launch(),
        }

    def __enter__(self) -> None:
        for (owner, name), fields in self._fields.items():
            setattr(owner, name, partial(self._record, getattr(owner, name), fields))

    def __exit__(self, *_: object) -> None:
        for owner, name in self._fields:
            delattr(owner, name)

    def _record(self, call: Any, fields: Any, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if self._ring.tell() > 1 << 24:
            self._ring.seek(0)
        self._ring.write(self._encode(fields(result, *args)))
        return result


def _scheduled(step: Any, *_: object) -> object:
    old = step.scheduled_cached_reqs
    new = [(r.req_id, r.prompt_token_ids, r.block_ids) for r in step.scheduled_new_reqs]
    rows = old.req_ids, old.num_computed_tokens, old.new_block_ids, step.num_scheduled_tokens
    return rows, new, step.finished_req_ids


def serve(llm: Any, concurrency: int, gaps: list[float]) -> float:
    """Seconds for a turn. Adds to `gaps` the time ahead of each step's tokens. Only the engine
    core runs."""
    engine, salt = llm.llm_engine, os.urandom(8).hex()
    core, waiting = engine.engine_core.engine_core, []
    for number, (tokens, answer) in enumerate(traffic.requests(concurrency)):
        prompt = {"type": "token", "prompt_token_ids": tokens, "cache_salt": salt}
        params = SamplingParams(
            temperature=0.7, max_tokens=answer, ignore_eos=True, detokenize=False
        )
        arguments = f"cmpl-{salt}-{number}", prompt, params
        waiting.append(engine.input_processor.process_inputs(*arguments, ("generate",)))
    room, began = concurrency, time.perf_counter()
    last = began
    while waiting or core.scheduler.has_requests() or core.batch_queue:
        while waiting and room:
            core.add_request(*core.preprocess_add_request(waiting.pop()))
            room -= 1
        clients, executed = core.step_fn()
        core.post_step(model_executed=executed)
        if clients:
            gaps.append((now := time.perf_counter()) - last)
            last = now
        room += sum(output.finished for its in (clients or {}).values() for output in its.outputs)
    return time.perf_counter() - began


def _tail(gaps: list[float]) -> float:
    return statistics.quantiles(gaps, n=100, method="inclusive")[-1]


def _device_shares(turn: Callable[[], float]) -> str:
    """Last of all, since the profiler leaves launches slower."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = turn()
    spent: Counter[str] = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            name = event.name()
            ours = (its for its, parts in KERNELS.items() if any(part in name for part in parts))
            spent[next(ours, "all other kernels")] += event.duration_ns()
    return "; ".join(f"{name} {n / 1e9 / seconds:.3%}" for name, n in spent.most_common())


def main() -> int:
    options = traffic.arguments(__doc__)
    os.environ.update(INFERSAN="contain", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    EngineCore.input_queue = queue.SimpleQueue()  # as a server's: no caller has its weights
    runs = Path(os.environ["INFERSAN_DIR"])
    with traffic.starting() as alone:
        llm = LLM(traffic.model(options.shape), **traffic.options(options.shape))
        loads = [n for n in traffic.LOADS if options.shape != "0.6b" or n != traffic.FULL_LOAD]
        for concurrency in loads:
            serve(llm, concurrency, [])
        core, switch = llm.llm_engine.engine_core.engine_core, Switch()
        switch.turn(False)
        floor, link = Floor(core), core.scheduler._infersan.link
        checker = psutil.Process(int(read(runs)[0].processes[0].info["checker"]))
        used = [0.0, 0.0]  # seconds of the checker's processor time, and of the checked turns

        audits = turns._cores[core]
        audits.auditor.complete()
        budget, queues = audits.auditor.budget, core.scheduler._infersan.queues
        budget.credit = 0  # what start-up gives is spent in a server's first seconds
        gaps: dict[str, list[float]] = {side: [] for side in SIDES}

        patrol = core.model_executor.driver_worker.worker._infersan.content

        def turn(concurrency: int, side: str) -> float:
            if side in ("off", "floor"):  # which hands out cached blocks unseen
                patrol._tables.summed.clear()
            switch.turn(side not in ("off", "floor"))
            if side == "floor":
                with floor:
                    return serve(llm, concurrency, gaps[side])
            # All that differs in the engine.
            link.waits = link.contains = link.gates = side == "contain"
            before = sum(checker.cpu_times()[:2])
            audits.guard.on = side in ("report", "contain")
            credit = budget.credit
            budget.earn(queues.worked)
            taken = serve(llm, concurrency, gaps[side])
            budget.earn(queues.worked)
            if not audits.guard.on:
                budget.credit = credit
            for audit in audits.auditor._audits.values():
                audit.chunks = None  # the next side may hand out its blocks unseen
            if side in ("report", "contain"):
                used[:] = used[0] + sum(checker.cpu_times()[:2]) - before, used[1] + taken
            return taken

        alone()
        for concurrency in loads:
            used[:] = 0.0, 0.0
            sides, spans = (AT_FULL_LOAD, 5) if concurrency == traffic.FULL_LOAD else (SIDES, 1)
            result = traffic.compare(sides, partial(turn, concurrency), spans * options.seconds)
            cost = f"{used[0] / used[1]:.0%} of a core, {checker.memory_info().rss >> 20} MiB"
            print(f"{options.shape}, {concurrency} at a time: {result}; checker {cost}", flush=True)
            tails = (f"{side} {_tail(gaps.pop(side)) * 1e3:.1f}" for side in sides)
            print(f"{options.shape}, 99th percentile between tokens, ms: {'; '.join(tails)}")
            gaps |= {side: [] for side in SIDES}
        if not traffic.ON_CPU:
            shares = _device_shares(partial(turn, loads[-1], "report"))
            print(
                f"{options.shape}, {loads[-1]} at a time, of the turn's time: {shares}", flush=True
            )
    report = summarize(read(runs))
    print({key: report[key] for key in ("checks", "paths", "audits", "errors", "not_covered")})
    print([(each["invariant"], each["message"]) for each in report["violations"][:3]])
    return int(bool(report["violations"] or not report["runs"][0]["fully_checked"]))


if __name__ == "__main__":
    sys.exit(main())
