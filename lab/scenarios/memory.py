"""Changes to a worker's memory between two steps, by each route. Run them through `isolated`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from vllm import LLM, SamplingParams

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.faults.source import rewrite
from lab.models import oracle
from lab.scenarios.defects import ANSWER, prompt

Route = Callable[[LLM], object]


def blank_cache(worker: Any) -> None:
    for cache in worker.model_runner.kv_caches:
        cache.zero_()


def garble_cache(worker: Any) -> None:
    for cache in worker.model_runner.kv_caches:
        cache.normal_()


def _discarded_by(discard: Callable[[Any], None]) -> None:
    """vLLM's CPU worker ignores a sleep."""
    patch("vllm.v1.worker.cpu_worker:CPUWorker.sleep")(lambda _, worker, *__: discard(worker))


def _engine_sleep(llm: LLM) -> None:
    llm.sleep(level=1)
    llm.wake_up()


def _worker_sleep(llm: LLM) -> None:
    llm.collective_rpc("sleep", kwargs={"level": 1})
    llm.collective_rpc("wake_up")


def _forgetful_sleep(llm: LLM) -> None:
    change = "clear_prefix_cache = level >= 1", "clear_prefix_cache = False"
    rewrite("vllm.v1.engine.core:EngineCore.sleep", change)
    _engine_sleep(llm)


def lost_cache(on_cpu: bool = True, **llm_kwargs: Any) -> dict[str, Any]:
    """After each route, a request repeats an earlier prompt. Only the victims' lose their cache."""
    model = models.tiny("llama")
    questions = [prompt(seed, 70) for seed in range(7)]
    right = [oracle.greedy(model, question, ANSWER) for question in questions]
    llm, results, answers = driver.start(model, **llm_kwargs), {}, {}

    def repeat(name: str, route: Route) -> None:
        question, answers[name] = questions.pop(), right.pop()
        driver.run(llm, [Job(f"before-{name}", question, 1)])
        route(llm)
        results[name] = driver.run(llm, [Job(name, question, ANSWER)])[name].tokens

    repeat("reader", lambda llm: llm.collective_rpc(lambda worker: worker.rank))
    if on_cpu:
        repeat("kept", _worker_sleep)
        _discarded_by(garble_cache)
    repeat("reset", _engine_sleep)
    repeat("victim", _worker_sleep)
    repeat("victim-callable", lambda llm: llm.collective_rpc(blank_cache))

    answers["victim-running"], engine = right.pop(), llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=ANSWER, ignore_eos=True)
    engine.add_request("victim-running", {"prompt_token_ids": questions.pop()}, params)
    for step in itertools.count():
        if step == 2:
            _worker_sleep(llm)
        if finished := [output for output in engine.step() if output.finished]:
            results["victim-running"] = list(finished[0].outputs[0].token_ids)
            break
    repeat("victim-hashes", _forgetful_sleep)
    return {"tokens": results, "oracle": answers}


def _projection(model: Any) -> Any:
    return next(weight for name, weight in model.named_parameters() if "0.mlp.down_proj" in name)


def _read(model: Any) -> float:
    return float(_projection(model).sum())


def _load(model: Any) -> None:
    shape = _projection(model).shape[0], model.config.intermediate_size
    model.load_weights([("model.layers.0.mlp.down_proj.weight", torch.randn(shape))])


def _scale(worker: Any) -> None:
    _projection(worker.model_runner.model).data.mul_(1.5)


def changed_weights(in_process: bool = True, **llm_kwargs: Any) -> dict[str, int]:
    """How many tokens each request hit. Only the victims' were computed with other weights."""
    llm, hits = driver.start(models.tiny("llama"), **llm_kwargs), {}
    engine = llm.llm_engine

    def repeat(name: str, route: Route) -> None:
        question = prompt(len(hits), 70)
        driver.run(llm, [Job(f"before-{name}", question, 1)])
        route(llm)
        hits[name] = driver.run(llm, [Job(name, question, 1)])[name].cached_tokens

    # While this one runs the engine is not idle, which would be a reason to look by itself.
    params = SamplingParams(max_tokens=400, ignore_eos=True)
    engine.add_request("background", {"prompt_token_ids": [5]}, params)
    repeat("reader", lambda llm: llm.apply_model(_read))
    repeat("victim-apply-model", lambda llm: llm.apply_model(_load))
    repeat("victim-callable", lambda llm: llm.collective_rpc(_scale))
    repeat("since", lambda _: None)
    llm.collective_rpc(_scale)
    assert llm.reset_prefix_cache(reset_running_requests=True)
    repeat("reset", lambda _: None)
    if in_process:
        worker = engine.engine_core.engine_core.model_executor.driver_worker
        repeat("victim-load-weights", lambda _: _load(worker.model_runner.model))
        engine.abort_request(["background"])
        repeat("victim-in-place", lambda _: _scale(worker))
    return hits
