"""state.continuity on real recurrent layers: defects of stock vLLM, faults, and healthy traffic."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import pytest

from infersan.records import Admitted
from lab import faults, models
from lab.engines import driver
from lab.engines.versions import VLLM
from lab.faults import recurrent
from lab.gaps import particular
from lab.scenarios import gated_layers, stock_defects
from lab.scenarios import recurrent_state as traffic
from lab.trial import trial


@dataclasses.dataclass(frozen=True)
class Case:
    scenario: Callable
    kind: str
    words: str
    fault: Callable | None = None  # None for a defect of the unmodified engine
    speculates: bool = False
    where: Callable = lambda runner: True
    fix: str = ""
    may_fail: bool = False  # the same schedule comes back, and the defect with it

    def play(self):
        if self.fault:
            self.fault()
        outcome = self.scenario(self.kind)
        assert not self.fault or faults.fired[self.fault.__name__]
        return outcome


FRESH = {"words": "last holder", "fix": "fresh-request-prefill"}
UNDONE = {**FRESH, "fault": recurrent.fresh_row_as_decode}
CASES = {
    "budget-mamba2": Case(traffic.one_token_budget, "mamba2", **UNDONE),
    "budget-mamba1": Case(
        traffic.one_token_budget, "mamba1", where=lambda _: VLLM < (0, 35), **UNDONE
    ),
    "budget-shortconv": Case(traffic.one_token_budget, "shortconv", **UNDONE),
    "short-prompt": Case(
        traffic.short_prompt,
        "hybrid",
        fault=recurrent.short_prompt_as_decode,
        speculates=True,
        may_fail=True,
        **FRESH,
    ),
    "column": Case(
        traffic.partial_acceptance, "hybrid", "wrong one", recurrent.wrong_state_column, True
    ),
    "slot": Case(traffic.two_decodes, "mamba2", "not its own", recurrent.foreign_state_slot),
    "lost": Case(traffic.chunked_prompt, "mamba2", "loses", recurrent.lost_initial_state),
    "checkpoint": Case(
        traffic.shared_checkpoint, "mamba2", "restores", recurrent.misaligned_checkpoint
    ),
    "same-step": Case(
        functools.partial(traffic.inner_checkpoint, wait=0),
        "mamba2",
        "restores",
        recurrent.same_step_checkpoint,
    ),
    "early-checkpoint": Case(
        functools.partial(traffic.inner_checkpoint, wait=1),  # admitted before the worker answers
        "mamba2",
        "restores",
        recurrent.early_checkpoint,
        where=lambda _: VLLM >= (0, 35),
    ),
    "stray-checkpoint": Case(
        traffic.inner_checkpoint,
        "mamba2",
        "saves a checkpoint in a block that it was not given",
        recurrent.stray_checkpoint,
        where=lambda _: VLLM >= (0, 35),
    ),
    "copy": Case(traffic.inner_checkpoint, "mamba2", "not copied", recurrent.wrong_copy_source),
    "boundary": Case(
        traffic.follow_up,
        "mamba2",
        "restores",
        recurrent.unsaved_boundary,
        speculates=True,
        where=lambda runner: runner.name == "v2",
    ),
    "stock-padding": Case(
        traffic.padded_prompt, "hybrid", "folded", speculates=True, fix="draft-padding"
    ),
    "stock-gdn": Case(
        gated_layers.fresh_row, "gdn", where=lambda _: VLLM == (0, 30), may_fail=True, **FRESH
    ),
    "stock-linear": Case(gated_layers.fresh_row, "linear", may_fail=True, **FRESH),
    "stock-no-drafts": Case(
        gated_layers.drafts_run_out,
        "gdn",
        "wrong one",
        speculates=True,
        where=lambda runner: runner.name == "v1" and VLLM < (0, 32),
        fix="state-column",
    ),
}


@pytest.fixture(params=CASES)
def case(request, runner):
    case = CASES[request.param]
    if (case.speculates and not runner.has_ngram) or not case.where(runner):
        pytest.skip("not on this runner")
    return case


def test_a_broken_state_gives_wrong_tokens_and_is_named(case, runner):
    run = trial(case.play, "1", runner.env)
    assert run.value.tokens != run.value.oracle
    first = next(v for v in run.violations if "victim" in v["requests"])
    assert (first["invariant"], first["fix"]) == ("state.continuity", case.fix)
    assert case.words in first["message"]


def test_the_same_traffic_without_the_fault_is_silent(case, runner):
    if case.fault is None:
        pytest.skip("the control of a stock defect is its fix")
    if case in (CASES["stray-checkpoint"], CASES["copy"]):
        pytest.skip("the control of early-checkpoint has the same hit")
    run = trial(functools.partial(case.scenario, case.kind), "strict", runner.env)
    assert run.value.tokens == run.value.oracle
    assert run.report["checks"]["state.continuity"] > 0


def test_a_broken_state_is_contained(case, runner):
    run = trial(case.play, "contain", runner.env)
    victim = run.value
    if case.may_fail and victim.finish_reason == "error":
        assert (victim.tokens, run.violations[-1]["action"]) == ([], "failed")
    else:
        assert (victim.tokens, victim.finish_reason) == (victim.oracle, "length")
        assert {violation["action"] for violation in run.violations} == {"recomputed"}


@pytest.mark.parametrize(
    ("kind", "speculates"),
    [
        ("mamba2", False),
        ("mamba1", False),
        ("linear", False),
        ("gdn", False),
        ("hybrid", True),
        ("shortconv", True),
        ("gdn", True),
    ],
)
def test_cached_chunked_and_preempted_traffic_is_right_and_silent(kind, speculates, runner):
    if (speculates and not runner.has_ngram) or (kind == "mamba1" and VLLM >= (0, 35)):
        pytest.skip("not on this runner")
    first = traffic.guessable("first", 1, 140, 8)
    follower = dataclasses.replace(first, name="follower", wait=4)
    jobs = [first, traffic.guessable("short", 2, 25, 12), follower]

    def scenario():
        model = models.tiny(kind)
        right = {job.name: traffic.expected(model, job) for job in jobs}
        options = traffic.SPECULATION if speculates else {}
        llm = driver.start(model, max_num_batched_tokens=136, **options)
        engine, steps = llm.llm_engine, itertools.count()
        step = engine.step

        def preempting_step():
            if next(steps) == 6:
                llm.reset_prefix_cache(reset_running_requests=True)
            return step()

        engine.step = preempting_step
        results = driver.run(llm, jobs)
        return {name: result.tokens for name, result in results.items()}, right

    run = trial(scenario, "strict", runner.env)
    tokens, right = run.value
    assert tokens == right
    assert particular(run.report) == []
    assert run.report["checks"]["state.continuity"] > 0
    assert (run.report["checks"]["spec.rollback"] > 0) == speculates
    admissions = [record for record in run.records if isinstance(record, Admitted)]
    assert any(admission.cached for admission in admissions), "no state was restored"
    assert len(admissions) > len(jobs), "nothing was preempted"


@pytest.mark.skipif(VLLM < (0, 35), reason="earlier releases deliver the step in flight")
@pytest.mark.parametrize(
    ("runs_ahead", "mode", "right"),
    [(False, "1", True), (True, "1", False), (True, "contain", True)],
)
def test_a_session_whose_state_ran_ahead_of_its_stop_is_caught(runs_ahead, mode, right):
    run = trial(functools.partial(stock_defects.second_turn, "mamba2", runs_ahead), mode)
    tokens, expected = run.value
    assert (tokens == expected) == right
    assert [v["invariant"] for v in run.violations] == ["state.continuity"] * runs_ahead
