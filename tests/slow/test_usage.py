"""A client cannot tell from its answer that it was recomputed."""

import pytest
from vllm import SamplingParams

from lab import faults, models
from lab.engines import driver
from lab.faults import device
from lab.scenarios import stores
from lab.scenarios.defects import prompt
from lab.trial import trial

SEEDED = {"temperature": 1.5, "seed": 7, "logprobs": 2, "max_tokens": 8, "ignore_eos": True}


def ask(llm, name, tokens, **params):
    engine = llm.llm_engine
    engine.add_request(name, {"prompt_token_ids": tokens}, SamplingParams(**SEEDED | params))
    while not (ended := [output for output in engine.step() if output.finished]):
        pass
    output, answer = ended[0], ended[0].outputs[0]
    scores = [*(output.prompt_logprobs or [])[1:], *answer.logprobs]
    return {
        "tokens": [*answer.token_ids],
        "cached": output.num_cached_tokens,
        "created": output.num_cache_creation_tokens,
        "ranked": [sorted(each) for each in scores],
        "logprobs": [each[token].logprob for each in scores for token in sorted(each)],
    }


def spoil_first_logits():
    steps = []

    @faults.patch("vllm.v1.core.sched.scheduler:Scheduler.schedule")
    def _(schedule, _, args, kwargs):
        steps[:] = [schedule(*args, **kwargs)]
        return steps[0]

    @faults.patch("vllm.model_executor.layers.logits_processor:LogitsProcessor.forward")
    def _(forward, _, args, kwargs):
        logits = forward(*args, **kwargs)
        if (
            steps
            and faults.named(steps[0].num_scheduled_tokens, "early")
            and faults.strikes("early")
        ):
            logits[:, 5] = float("inf")
        return logits


def assert_same(contained, clean):
    assert contained == {**clean, "logprobs": pytest.approx(clean["logprobs"], abs=1e-3)}


def test_usage_logprobs_and_seeded_tokens_are_those_of_a_run_without_the_fault(runner):
    # The fault strikes at position 104, and the first step of a longer prompt.
    cases = [
        (prompt(12, 102), {}),
        (prompt(12, 110), {}),
        (prompt(12, 102), {"prompt_logprobs": 1}),
    ]
    if runner.name == "v2":
        cases.append((prompt(12, 110), {"prompt_logprobs": 1}))

    def scenario():
        device.nan_in_cache()
        spoil_first_logits()
        llm, answers = driver.start(models.tiny("llama")), []
        for n, (tokens, params) in enumerate(cases):
            for name in "clean", "victim-early" if len(tokens) > device.POSITION else "victim":
                faults.fired.clear()
                stores.forget(llm)
                ask(llm, f"before-{len(answers)}", tokens[:65], max_tokens=1)
                answers.append(ask(llm, f"{name}-{n}", tokens, **params))
        return answers

    run = trial(scenario, "contain", runner.env)
    assert [violation["action"] for violation in run.violations] == ["recomputed"] * len(cases)
    assert run.value[0]["cached"] == 64
    for clean, contained in zip(run.value[::2], run.value[1::2], strict=True):
        assert_same(contained, clean)


@pytest.mark.parametrize("fault", ["damaged", "mispaired"])
def test_a_load_that_is_dropped_still_counts_as_cached(fault):
    def scenario():
        llm, text = stores.stocked([prompt(1, 96)]), prompt(1, 96)
        answers = []
        for name in "clean", "victim":
            offer = SamplingParams(
                max_tokens=1, extra_args={"kv_transfer_params": {"do_remote_decode": True}}
            )
            offered = prompt(2, 96) if (name, fault) == ("victim", "mispaired") else text
            (output,) = llm.generate({"prompt_token_ids": offered}, offer, use_tqdm=False)
            stores.forget(llm)
            params = {**output.kv_transfer_params, "damage": (name, fault) == ("victim", "damaged")}
            params.pop("remote_prefill_cached_tokens", None)  # which would be reported instead
            answers.append(ask(llm, name, text, extra_args={"kv_transfer_params": params}))
            stores.forget(llm)
        return answers

    run = trial(scenario, "contain", {"INFERSAN_DEEP": "1"})
    assert [(v["requests"], v["action"]) for v in run.violations] == [(["victim"], "recomputed")]
    assert run.value[0]["cached"] == 96
    assert_same(*reversed(run.value))
