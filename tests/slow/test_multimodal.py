"""A LLaVA with real images: silent when healthy, and caught when the cache confuses two images."""

import pytest

from lab import faults
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import media
from lab.features import GENERATING, unchanged
from lab.isolate import isolated
from lab.models import encoders
from lab.models.encoders import IMAGE_TOKEN, words
from lab.trial import trial

ANSWER = 5
TEXT = [*words(1, 40), IMAGE_TOKEN, *words(2, 12)]  # the image is at positions 40 to 88
CACHING = (*GENERATING, "kv.identity")


def job(name, tokens, *images, **fields):
    return Job(name, encoders.prompt(tokens, *images), ANSWER, **fields)


@pytest.mark.parametrize("budget", [512, 50], ids=["whole", "chunked"])
def test_same_and_different_images_under_one_text(runner, budget):
    model, twice = encoders.llava(), [*TEXT, IMAGE_TOKEN, *words(3, 5)]
    asked = {
        "first": (TEXT, [1]),
        "same": (TEXT, [1]),
        "other": (TEXT, [2]),
        "two": (twice, [1, 2]),
        "swapped": (twice, [2, 1]),
    }
    right = {name: encoders.greedy(*inputs, ANSWER) for name, inputs in asked.items()}

    def scenario():
        llm = driver.start(model, max_num_batched_tokens=budget)
        jobs = [job(name, tokens, *images) for name, (tokens, images) in asked.items()]
        return driver.run(llm, jobs[:1]) | driver.run(llm, jobs[1:])

    results = unchanged(scenario, runner.env, CACHING).value
    assert {name: result.tokens for name, result in results.items()} == right
    assert right["first"] != right["other"]
    assert [results[name].cached_tokens for name in ("same", "other", "two")] == [96, 32, 96]


def test_images_without_any_cache(runner):
    """vLLM then names an image after its request."""
    model = encoders.llava()

    def scenario():
        llm = driver.start(model, enable_prefix_caching=False, mm_processor_cache_gb=0)
        return driver.run(llm, [job("a", TEXT, 1), job("b", TEXT, 2)])

    results = unchanged(scenario, runner.env).value
    assert results["b"].tokens == encoders.greedy(TEXT, [2], ANSWER)


def test_resets_of_the_processor_encoder_and_prefix_caches(runner):
    model = encoders.llava()

    def scenario():
        llm = driver.start(model)
        core = llm.llm_engine.engine_core.engine_core
        seen = []
        resets = llm.reset_mm_cache, llm.llm_engine.reset_encoder_cache, llm.reset_prefix_cache
        for reset in (lambda: None, *resets):
            reset()
            held = len(core.scheduler.encoder_cache_manager.cached)
            result = driver.run(llm, [job("a", TEXT, 1)])["a"]
            seen.append((held, result.cached_tokens, result.tokens))
        return seen

    seen = unchanged(scenario, runner.env, CACHING).value
    right = encoders.greedy(TEXT, [1], ANSWER)
    assert seen == [(0, 0, right), (1, 96, right), (0, 96, right), (0, 0, right)]


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_block_hash_that_ignores_the_image_is_caught(runner, mode):
    model = encoders.llava()

    def scenario():
        media.unhashed_media()
        llm = driver.start(model)
        driver.run(llm, [job("neighbour", TEXT, 1)])
        result = driver.run(llm, [job("victim", TEXT, 2)])["victim"]
        assert faults.fired["unhashed_media"]
        return result.tokens

    run = trial(scenario, mode, runner.env)
    first = run.violations[0]
    assert (first["invariant"], first["requests"]) == ("kv.identity", ["victim"])
    if mode == "1":
        assert (first["action"], run.value) == ("reported", encoders.greedy(TEXT, [1], ANSWER))
    elif runner.name == "v1":  # see the next test
        assert (first["action"], run.value) == ("failed", [])
    else:
        assert (first["action"], run.value) == ("recomputed", encoders.greedy(TEXT, [2], ANSWER))


def test_the_stock_v1_runner_cannot_compute_an_image_that_a_hit_once_covered(runner):
    model = encoders.llava()

    def scenario():
        llm = driver.start(model, async_scheduling=False)
        driver.run(llm, [job("first", TEXT, 1)])
        llm.llm_engine.reset_encoder_cache()
        step = llm.llm_engine.step

        def step_and_preempt():
            outputs, llm.llm_engine.step = step(), step
            assert llm.reset_prefix_cache(reset_running_requests=True)
            return outputs

        llm.llm_engine.step = step_and_preempt
        return driver.run(llm, [job("again", TEXT, 1)])["again"].tokens

    stock = {"INFERSAN": "0", **runner.env}
    if runner.name == "v1":
        with pytest.raises(RuntimeError, match="Encoder cache miss"):
            isolated(scenario, env=stock)
    else:
        assert isolated(scenario, env=stock) == encoders.greedy(TEXT, [1], ANSWER)
