"""The least that must hold on every supported release of vLLM: `scripts/test releases`."""

import pytest

from infersan.instrument.releases import TESTED
from lab import faults, models
from lab.engines import driver, environments
from lab.engines.driver import Job
from lab.faults import scheduler
from lab.features import GENERATING, assert_silent
from lab.gaps import particular
from lab.models import oracle
from lab.scenarios import defects
from lab.scenarios.defects import prompt
from lab.trial import trial
from tests.engine.conftest import runner
from tests.engine.test_doctor import test_doctor_finds_every_hook_and_probes_every_defect

__all__ = ["runner", "test_doctor_finds_every_hook_and_probes_every_defect"]

CHUNKED = {"long_prefill_token_threshold": 32}
PAIR = Job("neighbour", prompt(11, 90), 8), Job("victim", prompt(12, 100), 8)


def answers(results):
    return {name: result.tokens for name, result in results.items()}


def right(model, jobs):
    return {job.name: oracle.greedy(model, job.prompt, job.tokens) for job in jobs}


def test_the_lab_has_each_release_that_infersan_calls_tested():
    (_, oldest), (_, newest) = TESTED["vllm"]
    assert list(environments.ENGINES) == [f"vllm-0.{n}" for n in range(oldest, newest + 1)]


@pytest.mark.parametrize("kind", ["mixed", "hybrid"])
def test_healthy_traffic_is_checked_with_no_gap_and_silent(kind, runner):
    model, shared = models.tiny(kind), prompt(1, 64)
    jobs = [
        Job("first", shared + prompt(2, 20), 6),
        Job("other", prompt(3, 40), 6, wait=1),
        Job("hit", shared + prompt(4, 5), 4, wait=4),
    ]
    run = trial(lambda: driver.run(driver.start(model, **CHUNKED), jobs), "strict", runner.env)
    stateful = ["state.continuity"] if kind == "hybrid" else []
    assert_silent(run.report, (*GENERATING, *stateful))
    assert particular(run.report) == []
    assert answers(run.value) == right(model, jobs)
    assert run.value["hit"].cached_tokens == 64 or kind == "hybrid"


def test_a_fault_of_the_scheduler_is_contained(runner):
    model = models.tiny("llama")

    def scenario():
        scheduler.skipped_chunk()
        results = driver.run(driver.start(model, **CHUNKED), PAIR)
        assert faults.fired["skipped_chunk"]
        return results

    run = trial(scenario, "contain", runner.env)
    assert run.violations[0]["invariant"] == "kv.written"
    assert {(*v["requests"], v["action"]) for v in run.violations} == {("victim", "recomputed")}
    assert answers(run.value) == right(model, PAIR)


def test_a_fault_of_the_second_of_two_workers_is_contained(runner):
    model, options = models.tiny("llama"), {"tensor_parallel_size": 2, **CHUNKED}
    env = {
        "LAB_FAULT": "lab.faults.worker:foreign_prompt",
        "LAB_FAULT_RANK": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
    run = trial(
        lambda: driver.run(driver.start(model, **options), PAIR), "contain", env | runner.env
    )
    assert [(v["invariant"], v["requests"], v["ranks"], v["action"]) for v in run.violations] == [
        ("step.inputs", ["victim"], [1], "recomputed")
    ]
    assert run.report["checks"]["collective.sequence"]
    assert answers(run.value) == right(model, PAIR)


def test_every_fix_is_applied_or_finds_its_defect_absent(runner):
    run = trial(defects.priority_preemption, "1", {"INFERSAN_FIXES": "auto", **runner.env})
    assert_silent(run.report)
    assert run.value.tokens == run.value.later.tokens == run.value.oracle
    fixes = run.report["fixes"]
    assert "preemption-cache" in [fix["name"] for fix in fixes if fix["applied"]]
    failures = "could not probe", "switched off", "the defect is present"
    assert [fix for fix in fixes if fix["reason"].startswith(failures)] == []
