"""A request that `contain` fails gets an error, and its neighbours notice nothing."""

import pytest
from vllm import SamplingParams

from lab import faults, models
from lab.engines import driver
from lab.faults import scheduler
from lab.scenarios.defects import prompt
from lab.trial import trial

NAMES = "first", "victim", "neighbour", "last"


def always_skips_a_chunk():
    """The victim fails between steps, with no output of its own to be replaced."""
    scheduler.skipped_chunk()


def swapped_on_the_way_out():
    @faults.patch(f"{scheduler.SCHEDULER}.update_from_output")
    def _(update, _, args, kwargs):
        clients = update(*args, **kwargs)
        sent = {o.request_id.split("-")[0]: o for c in clients.values() for o in c.outputs}
        if {"victim", "neighbour"} <= sent.keys() and faults.strikes("swapped"):
            sent["victim"].new_token_ids = [*sent["neighbour"].new_token_ids]
        return clients


def answers(fault, victims_logprobs):
    """Each request's tokens, top logprobs and finish reason, and how often it was ended."""

    def scenario():
        engine = driver.start(models.tiny("llama"), long_prefill_token_threshold=32).llm_engine
        if fault:
            fault()
        for seed, name in enumerate(NAMES):
            length = 150 if name == "victim" and fault is always_skips_a_chunk else 30
            logprobs = victims_logprobs if name == "victim" else 3
            params = SamplingParams(
                temperature=0, max_tokens=16, ignore_eos=True, logprobs=logprobs
            )
            engine.add_request(name, {"prompt_token_ids": prompt(seed, length)}, params)
        outputs = [output for _ in range(60) for output in step(engine)]
        ended = [output for output in outputs if output.finished]
        assert sorted(output.request_id for output in ended) == sorted(NAMES)
        return {output.request_id: summary(output.outputs[0]) for output in ended}

    return scenario


def step(engine):
    return engine.step() if engine.has_unfinished_requests() else []


def summary(completion):
    tops = [sorted(top) for top in completion.logprobs or ()]
    return list(completion.token_ids), tops, completion.finish_reason


@pytest.mark.parametrize("victims_logprobs", [3, None])
@pytest.mark.parametrize(
    "fault", [scheduler.crossed_outputs, swapped_on_the_way_out, always_skips_a_chunk]
)
def test_a_failure_leaves_everyones_tokens_and_logprobs_their_own(fault, victims_logprobs):
    times = "100" if fault is always_skips_a_chunk else "1"
    clean = trial(answers(None, victims_logprobs), "contain").value
    run = trial(answers(fault, victims_logprobs), "contain", {"LAB_FAULT_TIMES": times})
    tokens, tops, reason = run.value.pop("victim")
    right_tokens, right_tops, _ = clean.pop("victim")
    assert run.value == clean
    assert (reason, run.violations[-1]["action"]) == ("error", "failed")
    assert (tokens, tops) == (right_tokens[: len(tokens)], right_tops[: len(tokens)])
