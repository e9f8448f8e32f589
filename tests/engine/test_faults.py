"""Each fault is put into a real engine that has just served the same workload in silence."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import pytest

from infersan.trace.reader import read
from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import scheduler, worker
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial

ANSWER = 16
# The neighbour needs a new block at its seventh token, while the victim is decoding.
CROWD = (
    Job("neighbour", prompt(11, 90), ANSWER),
    Job("victim", prompt(12, 100), ANSWER, abort_after=60),  # some faults never let it end
    Job("bystander", prompt(13, 20), ANSWER),
)
# Every token has been seen before, so prompt lookup always has a draft.
DRAFTABLE = (CROWD[0], Job("victim", list(range(models.VOCABULARY)), ANSWER), CROWD[2])
CHUNKED = {"long_prefill_token_threshold": 32}
SPECULATING = {"speculative_config": driver.ngram(3), "async_scheduling": False}


def follower(tail):
    """A victim that arrives once the neighbour's prompt is cached."""
    return (CROWD[0], Job("victim", tail, ANSWER, wait=2), CROWD[2])


@dataclasses.dataclass(frozen=True)
class Case:
    fault: Callable[[], None]
    rule: str
    jobs: tuple[Job, ...] = CROWD
    model: str = "llama"
    engine: dict = dataclasses.field(default_factory=dict)
    also_named: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    fails: bool = False  # the engine's own copy of the request is wrong: recomputing cannot help


LOOKALIKE = [t if i % 32 == 0 else 7 for i, t in enumerate(CROWD[0].prompt)]
CASES = [
    Case(scheduler.skipped_chunk, "kv.written", engine=CHUNKED),
    Case(scheduler.overlong_hit, "kv.written", follower(CROWD[0].prompt[:32] + prompt(14, 60))),
    Case(scheduler.colliding_hashes, "kv.identity", follower(LOOKALIKE)),
    Case(scheduler.double_allocation, "kv.ownership", also_named=("neighbour",)),
    Case(scheduler.double_allocation, "kv.ownership", model="mixed", also_named=("neighbour",)),
    Case(scheduler.freed_while_running, "kv.ownership"),
    Case(scheduler.narrow_window, "kv.ownership", model="sliding"),
    Case(scheduler.kept_rejected_draft, "spec.rollback", DRAFTABLE, engine=SPECULATING, fails=True),
    Case(scheduler.crossed_outputs, "step.inputs", fails=True),
    Case(worker.accepted_wrong_draft, "spec.rollback", DRAFTABLE, engine=SPECULATING),
    Case(worker.foreign_block, "step.inputs", ranks=(0,)),
    Case(worker.stray_write, "step.inputs", model="mixed", ranks=(0,), also_named=("neighbour",)),
    Case(worker.stale_position, "step.inputs", engine={"async_scheduling": False}, ranks=(0,)),
    Case(worker.foreign_temperature, "step.inputs", ranks=(0,)),
    Case(worker.foreign_prompt, "step.inputs", engine=CHUNKED, ranks=(0,)),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case.fault.__name__}-{case.model}")
def case(request, runner):
    if "speculative_config" in request.param.engine and not runner.has_ngram:
        pytest.skip("this runner has no prompt-lookup drafter")
    if request.param.fault is worker.accepted_wrong_draft and runner.name == "v2":
        pytest.skip("this runner keeps drafts on the device, where the rule cannot see them")
    return request.param


def scenario(case, control=True):
    """The results of the workload with the fault in, then of a follow-up on each conversation."""
    model = models.tiny(case.model)
    right = {job.name: oracle.greedy(model, job.prompt, ANSWER + 4) for job in case.jobs}
    llm = driver.start(model, **case.engine)
    if control:
        clean = driver.run(llm, case.jobs)
        assert {name: result.tokens for name, result in clean.items()} == answers(right)
        assert not read(Path(os.environ["INFERSAN_DIR"]))[0].violations
        llm.reset_prefix_cache()
        driver.run(llm, [Job("scrub", prompt(15, 480), 1)])  # so stale KV is not right by luck
    case.fault()
    results = driver.run(llm, case.jobs)
    assert faults.fired[case.fault.__name__]
    if control:
        return right, results, {}
    again = [Job(f"again-{j.name[0]}", j.prompt + right[j.name][:ANSWER], 4) for j in case.jobs]
    return right, results, driver.run(llm, again)


def answers(right):
    return {name: tokens[:ANSWER] for name, tokens in right.items()}


def test_a_fault_corrupts_the_answer_and_is_named(case, runner):
    run = trial(functools.partial(scenario, case), "1", runner.env)
    right, results, _ = run.value
    assert results["victim"].tokens != answers(right)["victim"]
    assert results["victim"].finish_reason != "error"

    first = run.violations[0]
    assert (first["invariant"], first["severity"]) == (case.rule, "corruption")
    assert set(first["requests"]) == {"victim", *case.also_named}
    assert first["ranks"] == list(case.ranks)
    assert first["action"] == "reported"
    assert results["victim"].finish_reason == "abort" or first["tokens_escaped"] > 0
    named = {name for violation in run.violations for name in violation["requests"]}
    assert {name for name in right if results[name].tokens != answers(right)[name]} <= named
    assert "bystander" not in named


def test_a_fault_is_contained_and_leaves_the_cache_clean(case, runner):
    run = trial(functools.partial(scenario, case, control=False), "contain", runner.env)
    right, results, later = run.value
    assert run.violations[0]["invariant"] == case.rule
    healed = "repaired" if case.fault is scheduler.freed_while_running else "recomputed"
    assert ("failed" if case.fails else healed) in {v["action"] for v in run.violations}
    assert "reported" not in {violation["action"] for violation in run.violations}
    assert all(violation["tokens_escaped"] == 0 for violation in run.violations)

    expected = answers(right)
    if case.fails:
        assert results["victim"].finish_reason == "error"
        expected["victim"] = expected["victim"][: len(results["victim"].tokens)]
    assert {name: result.tokens for name, result in results.items()} == expected
    assert [later[f"again-{name[0]}"].tokens for name in right] == [
        tokens[ANSWER:] for tokens in right.values()
    ]
    if case.fault is not scheduler.colliding_hashes:  # which goes on colliding
        assert not [v for v in run.violations if any("again" in name for name in v["requests"])]
