"""What each mode does about a fault: retries, descendants, stalls, strict, and errors of ours."""

import os
import time

import pytest

from infersan.cli import main
from infersan.records import Admitted
from infersan.trace import health
from infersan.trace.reader import read
from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import mishaps, scheduler, worker
from lab.isolate import ChildExited, isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial
from lab.waiting import eventually

VICTIM = Job("victim", prompt(12, 100), 12)
NEIGHBOUR = Job("neighbour", prompt(11, 90), 12)


def with_fault(fault, jobs, **engine):
    def scenario():
        model = models.tiny("llama")
        right = {job.name: oracle.greedy(model, job.prompt, job.tokens) for job in jobs}
        llm = driver.start(model, **engine)
        fault()
        return driver.run(llm, jobs), right

    return scenario


def test_a_fault_that_keeps_returning_fails_its_request_and_no_other(runner):
    scenario = with_fault(
        scheduler.skipped_chunk,
        [NEIGHBOUR, Job("victim", prompt(12, 300), 12)],
        long_prefill_token_threshold=32,
    )
    run = trial(scenario, "contain", {**runner.env, "LAB_FAULT_TIMES": "100"})
    results, right = run.value
    assert (results["victim"].finish_reason, results["victim"].tokens) == ("error", [])
    assert results["neighbour"].tokens == right["neighbour"]
    written = [v for v in run.violations if v["invariant"] == "kv.written"]
    assert [violation["action"] for violation in written] == ["recomputed", "recomputed", "failed"]
    assert "came back" in written[-1]["action_detail"]


def test_requests_that_hit_a_bad_steps_blocks_before_its_verdict_are_recomputed_too(runner):
    # The heir is admitted while the step that wrote the victim's third block is still in flight.
    heir = Job("heir", VICTIM.prompt[:96] + prompt(13, 9), 12, wait=3)
    scenario = with_fault(
        worker.foreign_prompt, [NEIGHBOUR, VICTIM, heir], long_prefill_token_threshold=32
    )
    run = trial(scenario, "contain", runner.env)
    results, right = run.value
    assert results["heir"].cached_tokens == 96
    assert {name: result.tokens for name, result in results.items()} == right
    assert run.violations[0]["requests"] == ["victim", "heir"]


@pytest.mark.long
def test_a_fault_on_a_rank_that_does_not_answer_steps_is_named_and_contained():
    scenario = with_fault(lambda: None, [NEIGHBOUR, VICTIM], tensor_parallel_size=2)
    env = {
        "LAB_FAULT": "lab.faults.worker:foreign_block",
        "LAB_FAULT_RANK": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    run = trial(scenario, "contain", env)
    results, right = run.value
    assert {name: result.tokens for name, result in results.items()} == right
    assert [(v["requests"], v["ranks"], v["action"]) for v in run.violations] == [
        (["victim"], [1], "recomputed")
    ]
    assert len(run.report["runs"]) == 1


def test_a_skipped_rule_stays_quiet_and_is_reported_as_not_covered():
    scenario = with_fault(scheduler.double_allocation, [NEIGHBOUR, VICTIM])
    run = trial(scenario, "1", {"INFERSAN_SKIP": "kv"})
    assert run.violations == []
    assert {gap["invariant"] for gap in run.report["not_covered"]} == {
        "kv.written",
        "kv.identity",
        "kv.ownership",
        "kv.content",
    }


STALLS = {
    "stuck_step": (worker.stuck_step, "has not ended", {"victim", "neighbour"}),
    "never_admits": (scheduler.never_admits, "empty steps", {"victim"}),
    "lost_request": (scheduler.lost_request, "none of the scheduler's queues", {"victim"}),
    "starved_request": (scheduler.starved_request, "left out of steps", {"victim"}),
}
STALL_ENV = {"INFERSAN_STALL_SECONDS": "3", "LAB_FAULT_SECONDS": "7"}


def stalling(fault):
    def scenario():
        llm = driver.start(models.tiny("llama"))
        fault()
        engine = llm.llm_engine
        with pytest.raises(driver.StepLimitReached):
            driver.run(llm, [NEIGHBOUR, VICTIM], max_steps=10)
        end = time.monotonic() + (0 if fault is worker.stuck_step else 7)
        while time.monotonic() < end:
            engine.step()
            time.sleep(0.002)
        return faults.fired[fault.__name__]

    return scenario


@pytest.mark.parametrize("name", STALLS)
def test_a_stall_is_reported_once_and_not_contained(name):
    fault, words, requests = STALLS[name]
    run = trial(stalling(fault), "contain", STALL_ENV)
    assert run.value
    [stall] = run.violations
    assert (stall["invariant"], stall["severity"]) == ("step.progress", "stall")
    assert words in stall["message"]
    assert (set(stall["requests"]), stall["action"]) == (requests, "reported")


def test_endless_preemption_is_a_stall_though_each_step_has_work():
    def state():
        (run,) = read(os.environ["INFERSAN_DIR"])
        return health.of_run(run)[0].state

    def scenario():
        options = {"max_num_batched_tokens": 32, "scheduler_reserve_full_isl": False}
        llm = driver.start(models.tiny("llama"), enable_prefix_caching=False, **options)

        def state_after_a_step():
            llm.llm_engine.step()
            time.sleep(0.05)
            return state()

        scheduler.leaked_blocks()
        with pytest.raises(driver.StepLimitReached):
            driver.run(llm, [VICTIM], max_steps=20)
        assert eventually(lambda: state_after_a_step() == "stalled")
        assert {state_after_a_step() for _ in range(10)} == {"stalled"}
        llm.llm_engine.abort_request(["victim"])
        assert eventually(lambda: state_after_a_step() == "ok")

    run = trial(scenario, "1", {"INFERSAN_STALL_SECONDS": "2"})
    [stall] = run.violations
    assert (stall["invariant"], stall["requests"]) == ("step.progress", ["victim"])
    assert "preempted again and again" in stall["message"]


def test_an_engine_that_is_idle_or_not_being_stepped_is_not_stalled():
    def scenario():
        llm = driver.start(models.tiny("llama"), max_num_seqs=1)
        with pytest.raises(driver.StepLimitReached):  # leaves a step in flight and a queue
            driver.run(llm, [NEIGHBOUR, VICTIM], max_steps=3)
        time.sleep(5)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()

    run = trial(scenario, "1", STALL_ENV)
    assert run.violations == []
    assert run.report["checks"]["step.progress"] > 0


@pytest.mark.parametrize(
    "scenario",
    [with_fault(worker.foreign_block, [NEIGHBOUR, VICTIM]), stalling(worker.stuck_step)],
    ids=["corruption", "stall"],
)
def test_strict_ends_the_process_and_leaves_the_evidence(scenario, tmp_path):
    env = {"INFERSAN": "strict", "INFERSAN_DIR": str(tmp_path), **STALL_ENV}
    with pytest.raises(ChildExited) as stop:
        isolated(scenario, env=env)
    assert stop.value.code == 1
    assert main(["report", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("target", "lost"),
    [
        ("infersan.invariants.kv.written:_flaw", "kv.written"),
        ("infersan.invariants.shadow.ledger:Ledger.commit", "kv.ownership"),
        ("infersan.instrument.vllm.worker.sampling:wanted", "step.inputs"),
    ],
    ids=["rule", "scheduler", "worker"],
)
def test_an_error_of_ours_switches_that_part_off_and_serving_goes_on(target, lost):
    def scenario():
        (mishaps.sabotage if "instrument" in target else mishaps.sabotage_checker)(target)
        return with_fault(lambda: None, jobs)()

    jobs = [NEIGHBOUR, Job("twin", NEIGHBOUR.prompt, 4, wait=2)]
    run = trial(scenario, "contain", internal_errors=1)
    results, right = run.value
    assert {name: result.tokens for name, result in results.items()} == right
    assert lost in {gap["invariant"] for gap in run.report["not_covered"]}
    assert run.violations == []
    assert "a prompt" not in str(run.report)


@pytest.mark.skipif(VLLM < (0, 32), reason="needs prompt-lookup drafts under async scheduling")
def test_a_rollback_missed_under_async_scheduling_is_healed():
    victim = Job("victim", list(range(models.VOCABULARY)), 16)
    scenario = with_fault(scheduler.missed_rollback, [victim], speculative_config=driver.ngram(3))
    run = trial(scenario, "contain")
    results, right = run.value
    assert results["victim"].tokens == right["victim"]
    assert [(v["invariant"], v["action"]) for v in run.violations] == [
        ("spec.rollback", "recomputed")
    ]


def test_sampling_state_that_never_reaches_the_device_is_caught():
    warm = Job("victim", VICTIM.prompt, 4, params={"temperature": 2, "seed": 1})
    env = {"VLLM_USE_V2_MODEL_RUNNER": "1"} if VLLM <= (0, 33) else {}
    run = trial(with_fault(worker.unsent_sampling_state, [warm]), "1", env)
    results, greedy = run.value
    assert results["victim"].tokens == greedy["victim"]
    [violation] = run.violations
    assert "temperature on the device" in violation["message"]


def test_with_a_connector_loads_are_silent_and_a_recomputation_loads_nothing(runner, tmp_path):
    def scenario():
        model = models.tiny("llama")
        right = oracle.greedy(model, VICTIM.prompt, VICTIM.tokens)
        connector = {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
        }
        llm = driver.start(model, kv_transfer_config=connector, enable_prefix_caching=False)
        driver.run(llm, [Job("stored", VICTIM.prompt, 2)])
        loaded = driver.run(llm, [Job("loaded", VICTIM.prompt, 2)])["loaded"]
        worker.stale_position()
        return loaded.cached_tokens, driver.run(llm, [VICTIM])["victim"].tokens == right

    run = trial(scenario, "contain", runner.env)
    assert run.value == (96, True)
    assert [violation["requests"] for violation in run.violations] == [["victim"]]
    admissions = [r for r in run.records if isinstance(r, Admitted) and r.request == "victim"]
    assert [admission.cached for admission in admissions] == [96, 0]
    assert any("connector" in gap["reason"] for gap in run.report["not_covered"])
