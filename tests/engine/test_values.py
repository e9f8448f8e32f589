"""`device.inputs` and `sampler.choice` in a real engine. Faults share one, to save its start."""

from dataclasses import replace
from unittest import mock

import pytest

from infersan.instrument.values import choices
from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import values
from lab.gpu.device import CROWD
from lab.gpu.values import TOP_ONE, ungrammatical
from lab.models import oracle
from lab.scenarios import sampling
from lab.trial import trial

V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
newest = pytest.mark.skipif(VLLM < (0, 36), reason="the later release covers this")
SHORT = 7  # every fault has struck by then
FAULTS = {
    values.foreign_prompt_token: ("device.inputs", "its own token at position 98"),
    values.foreign_input_token: ("device.inputs", "its own token at position 104"),
    values.gathered_table: ("device.inputs", 'which request "neighbour'),
    values.backend_table: ("device.inputs", "at entry 1 of group 0"),
    values.backend_length: ("device.inputs", "65 tokens"),
    values.foreign_logits: ("device.inputs", 'row of request "neighbour'),
    values.misgathered_state: ("device.inputs", 'row of request "neighbour'),
    values.foreign_sample: ("sampler.choice", "the one at rank"),
    values.zero_noise: ("sampler.choice", "the one at rank"),
    values.raced_copy: ("sampler.choice", "another in the worker's output"),
}
HOT = {"temperature": 1.5, "seed": 1}
ONLY = {"allowed_token_ids": sampling.LETTERS}
SPECULATING = {"speculative_config": driver.ngram(3)}
A = sampling.LETTERS[0]
SKIPPED = [
    ("top-k", HOT | {"top_k": 3}, "within its top-k"),
    ("top-k", HOT | {"top_p": 0.1}, "within its top-p"),
    ("min-p", HOT | {"min_p": 0.7}, "within its min-p"),
    ("bias", {"logit_bias": {A: 50}}, "the likeliest token"),
    ("bias", HOT | ONLY, "no mask excludes"),
    ("penalties", ONLY | {"frequency_penalty": 2}, "the likeliest token"),
    ("penalties", {"logit_bias": {A: 50, A + 1: 40}, "repetition_penalty": 2}, "the likeliest"),
    ("bad words", {"logit_bias": {A: 50}, "bad_words": ["aa"]}, "none of its bad words"),
    ("budget", {"thinking_token_budget": 2}, "its budget is spent"),
]


def crowd(suffix):
    """Each has its own salt, so that it computes its whole prompt."""
    return [
        Job(f"{job.name}-{suffix}", {"prompt_token_ids": job.prompt, "cache_salt": suffix}, SHORT)
        for job in CROWD
    ]


def by_request(result):
    return {request: each for each in result.violations for request in each["requests"]}


@newest
def test_each_wrong_value_is_named_once_and_no_wrong_token_leaves():
    def scenario():
        llm, tokens = driver.start(models.tiny("llama")), []
        for fault in FAULTS:
            fault()
            jobs = [replace(job, params=TOP_ONE) for job in crowd(fault.__name__)]
            tokens.append([each.tokens for each in driver.run(llm, jobs).values()])
            assert faults.fired[fault.__name__]
        return tokens

    result = trial(scenario, "contain")
    right = [oracle.greedy(models.tiny("llama"), job.prompt, SHORT) for job in CROWD]
    assert result.value == [right] * len(FAULTS)
    assert [v["requests"] for v in result.violations] == [[f"victim-{f.__name__}"] for f in FAULTS]
    for violation, (rule, words) in zip(result.violations, FAULTS.values(), strict=True):
        assert (violation["invariant"], violation["action"]) == (rule, "recomputed")
        assert words in violation["expected"] + violation["actual"]


def test_a_setting_that_the_sampler_skips_is_named_and_is_silent_when_applied():
    def scenario():
        llm = driver.start(models.tiny("llama"), **sampling.ENGINE)
        text = [*models.prompt(1, 9), sampling.OPENING]
        driver.run(llm, [Job(f"sound-{n}", text, 6, params=s[1]) for n, s in enumerate(SKIPPED)])
        for n, (stage, params, _) in enumerate(SKIPPED):
            with values.skipping(stage):
                driver.run(llm, [Job(f"victim-{n}", text, 6, params=params)])
        pair = [Job("victim", text, 3, params=sampling.grammar()), Job("neighbour", text, 3)]
        with values.grammar_on_neighbour():
            driver.run(llm, pair)

    found = by_request(trial(scenario, "1", V2))
    assert {*found} == {"victim", "neighbour", *(f"victim-{n}" for n in range(len(SKIPPED)))}
    assert {each["invariant"] for each in found.values()} == {"sampler.choice"}
    for n, (_, _, words) in enumerate(SKIPPED):
        assert words in found[f"victim-{n}"]["expected"]


def crowded(monkeypatch):
    """Two rows of edits, as if the vocabulary were huge."""
    monkeypatch.setattr(choices, "_EDITS_BYTES", 2 * 8 * models.VOCABULARY)


@newest
@pytest.mark.parametrize("options", [{"async_scheduling": True}, SPECULATING])
def test_requests_with_penalties_take_turns_and_only_their_turns_count(options, monkeypatch):
    crowded(monkeypatch)
    names, tokens = [f"request-{n}" for n in range(6)], 40
    # Each choice depends on the exact count of every token before it.
    params = ONLY | {"frequency_penalty": 2, "repetition_penalty": 1.1}

    def jobs(kind):
        text = [*models.prompt(1, 9), *sampling.LETTERS * 2]
        return [Job(f"{kind}-{name}", text, tokens, params=params) for name in names]

    def scenario():
        llm = driver.start(models.tiny("llama"), **options)
        driver.run(llm, jobs("sound"))
        with values.skipping("penalties"):
            driver.run(llm, jobs("victim"))

    result = trial(scenario, "1")
    assert {each["invariant"] for each in result.violations} == {"sampler.choice"}
    named = {request for each in result.violations for request in each["requests"]}
    assert {request for request in named if "victim" not in request} == set()
    if options is not SPECULATING:  # with drafts a request may end before the third turn
        assert named == {f"victim-{name}" for name in names}
        assert result.report["checks"]["sampler.choice"] == 2 * 2 * tokens
    assert any("between turns" in gap["reason"] for gap in result.report["not_covered"])


def test_masks_and_biases_are_judged_for_requests_that_have_no_turn(monkeypatch):
    crowded(monkeypatch)
    masks = [
        ("bias", {"logit_bias": {A: 50}}),
        ("bias", HOT | {"logit_bias": {A + 1: 50, A + 2: 49}, "top_k": 2}),
        ("bias", HOT | ONLY),
        ("bias", HOT | ONLY | {"bad_words": ["ab"], "frequency_penalty": 1}),
        ("bad words", {"logit_bias": {A: 50}, "bad_words": ["aa"]}),
    ]

    def scenario():
        llm, text = driver.start(models.tiny("llama"), **sampling.ENGINE), models.prompt(1, 9)
        with mock.patch.object(choices, "_TURN_STEPS", 1000):
            holding = {"presence_penalty": 1e-9}
            holders = [Job(f"holder-{n}", text, 4, params=holding) for n in range(2)]
            sound = [Job(f"sound-{n}", text, 4, params=its) for n, (_, its) in enumerate(masks)]
            driver.run(llm, [*holders, *sound, Job("json", text, 4, params=sampling.grammar())])
            for n, (stage, params) in enumerate(masks):
                with values.skipping(stage):
                    driver.run(llm, [*holders, Job(f"victim-{n}", text, 4, params=params)])

    found = by_request(trial(scenario, "1", V2))
    assert {*found} == {f"victim-{n}" for n in range(len(masks))}
    assert {each["invariant"] for each in found.values()} == {"sampler.choice"}


@newest
def test_a_token_outside_the_grammar_does_not_leave():
    result = trial(lambda: ungrammatical({}), "contain")
    (violation,) = result.violations
    assert (violation["invariant"], violation["requests"]) == ("sampler.choice", ["victim"])
    assert (violation["action"], violation["tokens_escaped"]) == ("failed", 0)
    assert result.value["tokens"] == result.value["oracle"]


@newest
def test_random_settings_are_silent_under_speculation_and_a_wrongly_accepted_draft_is_not():
    def scenario():
        options = sampling.ENGINE | SPECULATING
        llm = driver.start(models.tiny("llama"), **options)
        results = driver.run(llm, sampling.jobs(0, 16, 8, models.VOCABULARY, 0.8, drafts=True))
        values.accepted_anyway()
        driver.run(llm, [Job("victim", [*range(1, 256), 1], 8)])
        return sum(len(each.tokens) for each in results.values())

    result = trial(scenario, "1")
    assert [(v["invariant"], v["requests"]) for v in result.violations] == [
        ("sampler.choice", ["victim"])
    ]
    assert result.report["checks"]["sampler.choice"] >= result.value


@newest
def test_a_dead_model_is_named_but_not_a_prompt_of_zero_embeddings():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        model = llm.llm_engine.model_executor.driver_worker.worker.get_model()
        next(its for name, its in model.named_parameters() if "embed" in name).data[0] = 0
        assert driver.run(llm, [Job("padding", [0, 0, 0], 2)])["padding"].tokens == [0, 0]
        values.dead_weight(model)
        driver.run(llm, [Job("victim", models.prompt(1, 9), 2)])

    result = trial(scenario, "1", {"INFERSAN_SKIP": "weights.content"})  # it would name the cause
    (violation,) = result.violations
    assert (violation["invariant"], violation["requests"]) == ("device.finite", ["victim"])
    assert "are all equal" in violation["message"]
