"""Defects that unmodified vLLM has, and near misses of them that must stay silent."""

import functools

import pytest

from infersan.records import Admitted
from lab import driver, models, oracle, scenarios, standin
from lab.driver import Job
from lab.faults import scheduler
from lab.scenarios import prompt
from lab.standin.oracle import answer
from lab.trial import trial
from lab.versions import VLLM

DEFECTS = [
    (scenarios.priority_preemption, "kv.written", "preemption-cache"),
    (scenarios.lora_reload, "kv.identity", "lora-reload"),
    (scenarios.embedding_mask, "kv.identity", "embedding-mask"),
]


@pytest.fixture(params=DEFECTS, ids=lambda defect: defect[2])
def defect(request):
    return request.param


def test_a_stock_defect_is_named_at_the_step_that_reads_the_bad_data(defect, runner):
    scenario, rule, fix = defect
    run = trial(scenario, "1", runner.env)
    assert run.value.tokens != run.value.oracle
    first = run.violations[0]
    assert (first["invariant"], first["requests"], first["fix"]) == (rule, ["victim"], fix)
    assert first["tokens_escaped"] == scenarios.ANSWER
    admissions = [r for r in run.records if isinstance(r, Admitted) and r.request == "victim"]
    assert first["step"] == max(admission.step for admission in admissions)
    if run.value.later:
        assert [v["requests"] for v in run.violations] == [["victim"], ["later"]]


def test_a_stock_defect_is_healed(defect, runner):
    run = trial(defect[0], "contain", runner.env)
    assert run.value.tokens == run.value.oracle
    assert [(v["action"], v["tokens_escaped"]) for v in run.violations] == [("recomputed", 0)]
    if run.value.later:
        assert run.value.later.tokens == run.value.oracle
        assert run.value.later.cached_tokens > 0


@pytest.mark.parametrize(
    "scenario", [scenarios.lora_reload, scenarios.embedding_mask], ids=["weights", "mask"]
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


@pytest.mark.skipif(VLLM > (0, 30), reason="later releases clear the row")
@pytest.mark.parametrize("mode", ["1", "contain"])
def test_an_allowed_token_mask_left_in_a_vacated_row_is_caught(mode):
    def scenario():
        model = models.tiny("llama")
        jobs = [
            Job("short", prompt(1, 10), 2),
            Job("picky", prompt(2, 10), 8, params={"allowed_token_ids": [5, 6]}),
            Job("victim", prompt(3, 10), 12, wait=5),  # takes the row that "picky" moved out of
        ]
        result = driver.run(driver.start(model), jobs)["victim"]
        return result, oracle.greedy(model, prompt(3, 10), 12)

    run = trial(scenario, mode, {"VLLM_USE_V2_MODEL_RUNNER": "0"})
    result, right = run.value
    assert (run.violations[0]["invariant"], run.violations[0]["requests"]) == (
        "step.inputs",
        ["victim"],
    )
    if mode == "1":
        assert result.tokens[0] in (5, 6) and result.tokens != right
    else:  # the retry may land in the same row, and then the request fails
        assert result.tokens == ([] if result.finish_reason == "error" else right)


TEXT = list(range(100, 160))


def simulated(*groups, **options):
    setup = standin.Setup(
        *groups, blocks=40, max_length=64, token_budget=256, max_sequences=4, **options
    )
    return setup, standin.Engine(setup, standin.PhysicalModel(setup))


def drained(engine):
    tokens = {}
    while engine.busy:
        for output in engine.step():
            tokens.setdefault(output.request_id, []).extend(output.new_token_ids)
    return tokens


def chained_copy():
    """Two partial hits in one step: the second copies the block that the first is copying into."""
    setup, engine = simulated((standin.Group("full"), standin.Group("mamba")), hash_block_size=4)
    engine.add(engine.request("first", TEXT[:9], 1))
    drained(engine)
    for name in ("neighbour", "victim"):
        engine.add(engine.request(name, TEXT[:38], 4))
    return drained(engine)["victim"] == answer(setup, TEXT[:38], 4)


def reused_id():
    """A request takes the id of one that was aborted with a step in flight."""
    setup, engine = simulated()
    engine.add(engine.request("victim", TEXT[:20], 8))
    engine.step()
    engine.step()
    engine.core.abort_requests(["victim"])
    engine.add(engine.request("victim", TEXT[30:50], 4))
    return drained(engine)["victim"] == answer(setup, TEXT[30:50], 4)


@pytest.mark.parametrize(
    ("scenario", "rule"), [(chained_copy, "kv.written"), (reused_id, "step.inputs")]
)
def test_a_defect_of_the_scheduler_is_named_with_a_stand_in_model(scenario, rule):
    run = trial(scenario, "1")
    assert run.value is False
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [(rule, ["victim"])]
