"""The cases of `scripts/gpu` about CUDA graphs. Each takes the engine's options."""

import copy
import os
from typing import Any

import torch
from vllm import SamplingParams

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.models import oracle
from lab.scenarios import gated_layers
from lab.scenarios.defects import prompt

_TRITON = "vllm.v1.attention.backends.triton_attn"
_SHORT = 32
_ANSWER = 12


def frozen_branch(options: dict[str, Any]) -> dict[str, Any]:
    add_shortcut()
    return _ask(options, prompt(1, 70))


def add_shortcut() -> None:
    """Attention has a shortcut for short contexts, and a capture's batch is short."""

    @patch(f"{_TRITON}:TritonAttentionMetadataBuilder.build")
    def _(build: Any, _: Any, args: Any, kwargs: Any) -> Any:
        built = build(*args, **kwargs)
        common = args[1] if len(args) > 1 else kwargs["common_attn_metadata"]
        built.is_short = int(common.seq_lens_cpu_upper_bound.max()) <= _SHORT
        return built

    @patch(f"{_TRITON}:TritonAttentionImpl.forward")
    def _(forward: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if args[5] is not None and args[5].is_short:
            shortcut = copy.copy(args[5])
            shortcut.seq_lens = shortcut.seq_lens.clamp(max=_SHORT)
            args = (*args[:5], shortcut, *args[6:])
        return forward(*args, **kwargs)


def moved_weight(options: dict[str, Any]) -> dict[str, Any]:
    """A reload gives a weight new memory, and the old goes to something else."""

    def reload(llm: Any) -> None:
        driver.run(llm, [Job("before", prompt(2, 20), 4)])
        model = llm.llm_engine.model_executor.driver_worker.worker.get_model()
        weight = next(p for name, p in model.named_parameters() if "down_proj" in name)
        llm.old_memory, weight.data = weight.data, weight.data.clone()
        llm.old_memory.zero_()

    return _ask(options, prompt(1, 70), reload)


def prefill_in_decode_graph(options: dict[str, Any]) -> dict[str, Any]:
    """The runner takes any small batch for a decode."""

    def misjudge(_: Any) -> None:
        patch("vllm.v1.worker.gpu.model_runner:get_uniform_decode_token_count")(lambda *_: 1)

    return _ask(options, prompt(1, 7), misjudge)


def fresh_row_in_decode_graph(options: dict[str, Any]) -> dict[str, Any]:
    """The runner goes by a batch's shape alone, and a one-token prompt has a decode's."""

    @patch("vllm.v1.worker.gpu.model_runner:get_uniform_decode_token_count")
    def _(count: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return 1 if args[0] == args[1] else count(*args, **kwargs)

    outcome = gated_layers.fresh_row(kind="hybrid", **options)
    return {"tokens": {"victim": outcome.tokens}, "oracle": {"victim": outcome.oracle}}


def compiled(options: dict[str, Any], switch: str = "") -> dict[str, Any]:
    """Under torch.compile, with full and piecewise graphs. The answers are their logprobs' bits."""
    from vllm.compilation.counter import compilation_counter

    if switch:
        os.environ[switch] = "1"
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 4, 8, 32]}
    setup = {"compilation_config": graphs, "dtype": "bfloat16", "max_num_batched_tokens": 48}
    llm = driver.start(models.tiny("llama"), **options | setup)
    before = copy.copy(compilation_counter), torch._dynamo.utils.counters["frames"]["total"]
    prompts = [{"prompt_token_ids": prompt(seed, 5 + 11 * seed)} for seed in range(7)]
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=24, logprobs=0, ignore_eos=True)
    answers = llm.generate(prompts, params, use_tqdm=False)
    short = {"prompt_token_ids": prompt(7, 20)}  # the only prefill that fits a piecewise graph
    answers += llm.generate(short, params, use_tqdm=False)
    after = compilation_counter, torch._dynamo.utils.counters["frames"]["total"]
    bits = {
        f"request-{n}": [
            each.logprob.hex() for step in answer.outputs[0].logprobs for each in step.values()
        ]
        for n, answer in enumerate(answers)
    }
    return {"tokens": bits, "exercised": {"steps with no recompilation": int(before == after)}}


def collectives_in_a_graph() -> dict[str, Any]:
    """One GPU cannot run a collective. A record of one stands in, inside a real capture."""
    from types import SimpleNamespace

    from infersan.events import calls
    from infersan.events.collectives import Group
    from infersan.instrument.torch import graphs
    from infersan.trace import journal

    kept = journal.Journal(memoryview(bytearray(2 * journal.SMALLEST)))
    graphs.follow(SimpleNamespace(context=kept.context))
    eager, graphed = (kept.lane("w", 0, Group(name, (0, 1)), lockstep=False) for name in "ab")
    data, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    signatures = [calls.signature("all_reduce", (rows, 8), data.dtype) for rows in (1, 2, 3)]
    with torch.cuda.graph(graph):
        for signature in signatures:
            graphed.record(signature)
            data += 1
    for _ in range(2):
        graph.replay()
        for signature in signatures:
            eager.record(signature)
    ends = [journal.trail(kept.read, lane.listing, 1)[-1][:2] for lane in (eager, graphed)]
    return {"passed": ends[0] == ends[1] and graphed.written == 2, "ends": ends}


def _ask(options: dict[str, Any], text: list[int], started: Any = None) -> dict[str, Any]:
    right = oracle.greedy(models.tiny("llama"), text, _ANSWER)
    llm = driver.start(models.tiny("llama"), **options)
    if started:
        started(llm)
    tokens = driver.run(llm, [Job("victim", text, _ANSWER)])["victim"].tokens
    return {"tokens": {"victim": tokens}, "oracle": {"victim": right}}
