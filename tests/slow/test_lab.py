"""The lab itself: with infersan off, the engine agrees with transformers."""

import os
import random
import sys
import time

import openai
import pytest
from vllm.plugins import load_general_plugins

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.server import serve
from lab.isolate import ChildExited, ChildTraceback, isolated
from lab.models import oracle

OFF = {"INFERSAN": "0"}


def prompt(seed, length):
    return random.Random(seed).choices(range(1, models.VOCABULARY), k=length)


def run(runner, model, jobs, **options):
    return isolated(lambda: driver.run(driver.start(model, **options), jobs), env=OFF | runner.env)


def assert_matches_oracle(model, jobs, results):
    expected = {job.name: oracle.greedy(model, job.prompt, job.tokens) for job in jobs}
    assert {name: result.tokens for name, result in results.items()} == expected


@pytest.mark.parametrize(
    ("kind", "asynchronous"), [*((kind, True) for kind in models.KINDS), ("llama", False)]
)
def test_chunked_and_cached_prefill_matches_transformers(runner, kind, asynchronous):
    model, first = models.tiny(kind), prompt(0, 140)
    jobs = [Job("first", first, 6), Job("second", first[:135] + prompt(1, 9), 6, wait=4)]

    def scenario():
        llm = driver.start(model, max_num_batched_tokens=64, async_scheduling=asynchronous)
        core = llm.llm_engine.engine_core.engine_core
        worker = core.model_executor.driver_worker
        assert core.vllm_config.scheduler_config.async_scheduling == asynchronous
        assert ("cpu_model_runner" in type(worker.model_runner).__module__) == (runner.name == "v1")
        groups = len(core.scheduler.kv_cache_config.kv_cache_groups)
        assert groups == (2 if kind in ("mixed", "hybrid", "shortconv", "gdn") else 1)
        return driver.run(llm, jobs)

    results = isolated(scenario, env=OFF | runner.env)
    assert_matches_oracle(model, jobs, results)
    assert results["second"].cached_tokens == 128


def test_speculation_matches_transformers(runner):
    if not runner.has_ngram:
        pytest.skip("this release has ngram speculation on the V1 runner only")
    model = models.tiny("llama")
    # Every token occurs in the prompt, so there is a draft at every step.
    jobs = [Job("a", random.Random(0).sample(range(models.VOCABULARY), models.VOCABULARY), 8)]

    def scenario():
        llm = driver.start(model, speculative_config=driver.ngram(3), disable_log_stats=False)
        results = driver.run(llm, jobs)
        drafts = [m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_drafts"]
        return results, sum(drafts)

    results, drafts = isolated(scenario, env=OFF | runner.env)
    assert_matches_oracle(model, jobs, results)
    assert drafts > 0


def test_sampling_is_random_unless_seeded(runner):
    hot = {"temperature": 1.0, "top_k": 50, "top_p": 0.95}
    jobs = [
        *(Job(name, prompt(0, 8), 6, params=hot) for name in ("a", "b")),
        *(Job(name, prompt(0, 8), 6, wait=8, params=hot | {"seed": 7}) for name in ("c", "d")),
    ]
    results = run(runner, models.tiny("llama"), jobs)
    assert results["a"].tokens != results["b"].tokens
    assert results["c"].tokens == results["d"].tokens


def test_an_aborted_job_keeps_the_tokens_it_had(runner):
    model = models.tiny("llama")
    jobs = [Job("cut", prompt(0, 8), 50, abort_after=3), Job("whole", prompt(1, 8), 5, wait=6)]
    results = run(runner, model, jobs, async_scheduling=False)
    assert results["cut"].finish_reason == "abort"
    assert results["cut"].tokens == oracle.greedy(model, prompt(0, 8), 3)
    assert results["whole"].finish_reason == "length"


def test_tensor_parallel_matches_transformers(runner):
    model, jobs = models.tiny("llama"), [Job("a", prompt(0, 40), 6)]
    assert_matches_oracle(model, jobs, run(runner, model, jobs, tensor_parallel_size=2))


def test_a_server_matches_transformers():
    model, ids = models.tiny("llama"), prompt(0, 40)
    with (
        serve(model, env=OFF) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        reply = client.completions.create(
            model=model, prompt="".join(map(chr, ids)), max_tokens=6, temperature=0
        )
    assert list(map(ord, reply.choices[0].text)) == oracle.greedy(model, ids, 6)
    assert server.process.returncode is not None


def test_named_faults_are_called_when_plugins_load(tmp_path):
    (tmp_path / "faults.py").write_text(
        "fired = []\ndef one(): fired.append(1)\ndef two(): fired.append(2)\n"
    )

    def scenario():
        sys.path.append(str(tmp_path))
        load_general_plugins()
        return sys.modules["faults"].fired

    assert isolated(scenario, env=OFF | {"LAB_FAULT": "faults:one, faults:two"}) == [1, 2]


def test_a_child_gets_its_own_environment():
    assert isolated(os.getenv, "LAB_PROBE", env={"LAB_PROBE": "set"}) == "set"
    assert "LAB_PROBE" not in os.environ


def test_a_child_error_is_raised_with_its_traceback():
    def failing_scenario():
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost") as caught:
        isolated(failing_scenario)
    assert isinstance(caught.value.__cause__, ChildTraceback)
    assert "failing_scenario" in str(caught.value.__cause__)


def test_a_child_that_exits_gives_its_status():
    with pytest.raises(ChildExited) as caught:
        isolated(os._exit, 3)
    assert caught.value.code == 3


def test_a_child_that_hangs_is_ended():
    with pytest.raises(TimeoutError):
        isolated(time.sleep, 60, timeout=0.1)
