"""Defects that unmodified vLLM has, and near misses of them that must stay silent."""

import functools

import pytest

from infersan.records import Admitted
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import scheduler
from lab.scenarios import defects
from lab.scenarios import stock_defects as stock
from lab.scenarios.defects import prompt
from lab.trial import trial

DEFECTS = [
    (defects.priority_preemption, "kv.written", "preemption-cache"),
    (defects.lora_reload, "kv.identity", "lora-reload"),
    (defects.embedding_mask, "kv.identity", "embedding-mask"),
]


@pytest.fixture(params=DEFECTS, ids=lambda defect: defect[2])
def defect(request):
    return request.param


def test_a_stock_defect_is_named_at_the_step_that_reads_the_bad_data(defect, runner):
    scenario, rule, fix = defect
    run = trial(scenario, "1", runner.env)
    assert run.value.tokens != run.value.oracle
    first = run.violations[0]
    victims = ["victim", "later"] if run.value.later else ["victim"]
    assert (first["invariant"], first["requests"], first["fix"]) == (rule, victims, fix)
    assert first["tokens_escaped"] == defects.ANSWER * len(victims)
    admissions = [r for r in run.records if isinstance(r, Admitted) and r.request == "victim"]
    assert first["step"] == max(admission.step for admission in admissions)
    if run.value.later:
        assert len(run.violations) == 1


def test_a_stock_defect_is_healed(defect, runner):
    run = trial(defect[0], "contain", runner.env)
    assert run.value.tokens == run.value.oracle
    assert [(v["action"], v["tokens_escaped"]) for v in run.violations] == [("recomputed", 0)]
    if run.value.later:
        assert run.value.later.tokens == run.value.oracle
        assert run.value.later.cached_tokens > 0


@pytest.mark.parametrize(
    "scenario", [defects.lora_reload, defects.embedding_mask], ids=["weights", "mask"]
)
def test_a_hit_with_the_same_inputs_is_silent(scenario):
    run = trial(functools.partial(scenario, True), "1")
    assert run.value.cached_tokens > 0
    assert run.report["checks"]["kv.identity"] > 0
    assert run.violations == []


def test_a_hit_across_cache_salts_is_caught_although_the_tokens_are_right():
    def scenario():
        llm = driver.start(models.tiny("llama"))

        def ask(name, salt):
            salted = {"prompt_token_ids": prompt(1, 70), "cache_salt": salt}
            return driver.run(llm, [Job(name, salted, 2)])[name].cached_tokens

        clean = [ask("a", "secret-1"), ask("b", "secret-1"), ask("c", "secret-2")]
        scheduler.dropped_salt()
        return [*clean, ask("d", "secret-3"), ask("victim", "secret-4")]

    run = trial(scenario, "1")
    assert run.value == [0, 64, 0, 0, 64]
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [
        ("kv.identity", ["victim"])
    ]
    assert "secret" not in str(run.report)


def test_a_cache_kept_over_a_weight_update_is_one_hazard_and_is_left_alone():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        driver.run(llm, [Job("before", prompt(1, 70), 2)])
        llm.collective_rpc("reload_weights")
        return [driver.run(llm, [Job(n, prompt(1, 70), 2)])[n].cached_tokens for n in "ab"]

    run = trial(scenario, "contain")
    assert run.value == [64, 64]
    assert [(v["invariant"], v["severity"], v["action"]) for v in run.violations] == [
        ("kv.identity", "hazard", "reported")
    ]


@pytest.mark.parametrize("name", ["chained-copy", "whole-prompt", "reused-id", "vacated-row"])
def test_a_defect_is_named_without_its_fix_and_gone_with_it(name):
    """tests/slow has the others."""
    defect = stock.DEFECTS[name]
    if not defect.present:
        pytest.skip("this release does not have the defect")
    broken = trial(defect.play, "1", defect.env)
    mended = trial(defect.play, "1", {**defect.env, "INFERSAN_FIXES": defect.fix})

    tokens, right = broken.value
    assert tokens != right
    first = broken.violations[0]
    assert (first["invariant"], first["fix"]) == (defect.rule, defect.fix)
    assert (first["requests"], mended.value, mended.violations) == (["victim"], (right, right), [])
    assert mended.interventions == {defect.fix: 1}


@pytest.mark.skipif(VLLM > (0, 30), reason="later releases clear the row")
def test_an_allowed_token_mask_left_in_a_vacated_row_is_contained():
    run = trial(stock.vacated_row, "contain", stock.DEFECTS["vacated-row"].env)
    tokens, right = run.value
    # The retry may land in the same row, and then the request fails.
    assert tokens == ([] if run.violations[-1]["action"] == "failed" else right)
