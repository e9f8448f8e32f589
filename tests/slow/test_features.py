"""No false alarms with vLLM's features, and the same outputs as with infersan off."""

import asyncio
import functools
import json
import re
import sys
from unittest import mock

import pytest

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.features import GENERATING, unchanged
from lab.models import adapters, encoders, oracle
from lab.scenarios.defects import prompt

CACHING = (*GENERATING, "kv.identity")


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def test_more_adapters_than_slots(runner, tmp_path):
    model, shared, seeds = models.tiny("llama"), prompt(1, 70), [1, 2, 3, 4, 1, 3]
    paths = {seed: adapters.write(model, tmp_path / str(seed), seed) for seed in seeds}

    def scenario():
        from vllm.lora.request import LoRARequest

        slots = {"max_loras": 2, "max_cpu_loras": 3, "max_lora_rank": adapters.RANK}
        llm = driver.start(model, enable_lora=True, **slots)
        jobs = [
            Job(f"{i}", shared, 4 + i % 2, lora=LoRARequest(f"adapter-{seed}", seed, paths[seed]))
            for i, seed in enumerate(seeds)
        ]
        results = driver.run(llm, [*jobs[:4], Job("base", shared, 4)])
        return results | driver.run(llm, jobs[4:]), llm.llm_engine.list_loras()

    results, resident = unchanged(scenario, runner.env, CACHING).value
    assert len(resident) == 3
    assert [results[name].cached_tokens for name in "012345"] == [0, 0, 0, 0, 64, 64]
    # Through 0.32 vLLM's CPU kernel gives a row with no adapter the last slot's. No rule sees it.
    assert (results["base"].tokens == oracle.greedy(model, shared, 4)) == (VLLM > (0, 32))
    for i, seed in enumerate(seeds):
        assert results[f"{i}"].tokens == adapters.greedy(model, seed, shared, 4 + i % 2)


@pytest.mark.parametrize("asynchronous", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_structured_output(runner, drafts, asynchronous):
    if drafts and (not runner.has_ngram or (asynchronous and runner.name == "v1")):
        pytest.skip("this runner has no prompt-lookup drafter here")
    pattern = "(abc|abd|x[0-9]){6}"
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}

    def scenario():
        from vllm.sampling_params import StructuredOutputsParams as Grammar

        sys.modules["lmformatenforcer"] = mock.Mock()  # 0.30 imports every backend's library

        def job(name, text, **grammar):
            params = {"structured_outputs": Grammar(**grammar), "ignore_eos": False}
            return Job(name, [*map(ord, text)], 40, params=params)

        llm = driver.start(
            models.tiny("llama"),
            async_scheduling=asynchronous,
            speculative_config=driver.ngram(3) if drafts else None,
            structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
        )
        # The prompts offer drafts that the grammars allow, and drafts that they forbid.
        jobs = [
            job("regex", "x1x2abcabdabzz" * 3, regex=pattern),
            job("json", "[true, false, tree, falls]", json=schema),
            Job("free", prompt(5, 6) * 5, 12),
        ]
        return driver.run(llm, jobs)

    checked = (*GENERATING, "spec.rollback") if drafts else GENERATING
    results = unchanged(scenario, runner.env, checked).value
    assert re.fullmatch(pattern, results["regex"].text)
    assert {type(item) for item in json.loads(results["json"].text)} == {bool}


def test_streaming_input(runner):
    model, chunks = models.tiny("llama"), [prompt(1, 40), prompt(2, 30), prompt(3, 3)]

    async def session(engine, name):
        from vllm import SamplingParams
        from vllm.engine.protocol import StreamingInput
        from vllm.sampling_params import RequestOutputKind

        async def inputs():
            for chunk in chunks:
                yield StreamingInput({"prompt_token_ids": list(chunk)})

        kind = RequestOutputKind.DELTA
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, output_kind=kind)
        stream = engine.generate(inputs(), params, name)
        return [token async for output in stream for token in output.outputs[0].token_ids]

    async def scenario():
        from vllm import AsyncEngineArgs
        from vllm.model_executor.models import registry
        from vllm.v1.engine.async_llm import AsyncLLM

        with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
            engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model, **driver.DEFAULTS))
        try:
            return [await session(engine, name) for name in ("first", "again")]
        finally:
            engine.shutdown()

    run = unchanged(lambda: asyncio.run(scenario()), runner.env, CACHING)
    context, right = [], []
    for chunk in chunks:
        answer = oracle.greedy(model, context + chunk, 4)
        context += chunk + answer[:-1]  # vLLM drops each turn's last token, which never ran
        right += answer
    assert run.value == [right, right]


def embed(model, prompts, **options):
    llm = driver.start(model, runner="pooling", **options)
    rounds = [
        llm.embed([{"prompt_token_ids": tokens} for tokens in prompts], use_tqdm=False)
        for _ in range(2)
    ]
    return [(o.outputs.embedding, o.num_cached_tokens) for outputs in rounds for o in outputs]


def test_an_encoder_only_pooling_model(runner):
    prompts = [prompt(1, 70), prompt(1, 70) + prompt(2, 9), [7]]
    scenario = functools.partial(embed, encoders.bert(), prompts, enable_prefix_caching=False)
    run = unchanged(scenario, runner.env, ("step.inputs",))
    for (vector, _), tokens in zip(run.value, prompts * 2, strict=True):
        assert vector == pytest.approx(encoders.embedding(tokens), abs=1e-4)


def test_a_decoder_embedding_model_with_prefix_caching_and_chunks(runner):
    prompts = [prompt(1, 70), prompt(1, 70) + prompt(2, 40), [7]]
    options = {"convert": "embed", "max_num_batched_tokens": 48}
    scenario = functools.partial(embed, models.tiny("llama"), prompts, **options)
    run = unchanged(scenario, runner.env, ("kv.written", "kv.identity", "step.inputs"))
    first, again = run.value[:3], run.value[3:]
    assert [cached for _, cached in again] == [64, 96, 0]
    for (before, _), (after, _) in zip(first, again, strict=True):
        assert after == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(runner, level):
    """vLLM's CPU worker ignores a sleep, so the test blanks what a GPU would lose."""
    model, job = models.tiny("llama"), Job("a", prompt(1, 70), 4)

    def scenario():
        llm = driver.start(model)
        results = [driver.run(llm, [job])["a"] for _ in range(2)]
        llm.sleep(level)
        asleep, its = llm.llm_engine.is_sleeping(), worker_of(llm).model_runner
        for tensor in [*its.kv_caches, *(its.get_model().parameters() if level == 2 else ())]:
            tensor.data.zero_()
        if level == 2:
            llm.wake_up(["weights"])
            llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"] if level == 2 else None)
        return asleep, results + [driver.run(llm, [job])["a"] for _ in range(2)]

    asleep, results = unchanged(scenario, runner.env, (*CACHING, "weights.restored")).value
    assert asleep
    assert [result.cached_tokens for result in results] == [0, 64, 0, 64]
    assert [result.tokens for result in results] == [oracle.greedy(model, job.prompt, 4)] * 4
