"""vLLM's CPU worker ignores a sleep, so here it zeroes what a GPU's would discard."""

import pytest

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial

QUESTION = prompt(0, 40)


def slept(lost):
    """Answers before a sleep, after a reload that lacks `lost`, and after a whole reload."""
    model = models.tiny("llama")
    right = oracle.greedy(model, QUESTION, 6)

    @patch("vllm.v1.worker.cpu_worker:CPUWorker.sleep")
    def _(sleep, worker, args, kwargs):
        for weight in worker.get_model().parameters():
            weight.data.zero_()

    llm = driver.start(model)
    weights = dict(llm.apply_model(lambda network: [*network.named_parameters()])[0])
    saved = {name: weight.data.clone() for name, weight in weights.items()}
    results = driver.run(llm, [Job("before", QUESTION, 6)])
    llm.sleep(level=2)
    llm.wake_up()
    for name in saved:
        if not (lost and lost in name):
            weights[name].data.copy_(saved[name])
    results |= driver.run(llm, [Job("victim", QUESTION, 6), Job("second", prompt(1, 9), 6, wait=3)])
    for name in saved:
        weights[name].data.copy_(saved[name])
    llm.reset_prefix_cache()
    return right, results | driver.run(llm, [Job("after", QUESTION, 6)])


def test_a_whole_reload_after_a_sleep_is_silent(runner):
    run = trial(lambda: slept(""), "contain", runner.env)
    right, results = run.value
    assert results["victim"].tokens == right
    assert not run.violations
    assert run.report["checks"]["weights.restored"] > 10


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_weight_left_blank_is_named_until_it_is_reloaded(runner, mode):
    run = trial(lambda: slept("1.mlp.down_proj"), mode, runner.env)
    right, results = run.value
    assert results["before"].tokens == results["after"].tokens == right
    assert {violation["invariant"] for violation in run.violations} == {"weights.restored"}
    assert "1.mlp.down_proj" in run.violations[0]["message"]
    assert {name for each in run.violations for name in each["requests"]} == {"victim", "second"}
    if mode == "contain":
        assert (results["victim"].tokens, results["victim"].finish_reason) == ([], "error")
    else:
        assert results["victim"].tokens != right
