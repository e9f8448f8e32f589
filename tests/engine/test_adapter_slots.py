"""step.inputs on the LoRA slot that each row's kernels are sent to."""

from lab.engines.versions import VLLM
from lab.faults import adapters
from lab.gaps import particular
from lab.scenarios.adapter_traffic import rotated_slots
from lab.trial import trial

# Through 0.32 vLLM's CPU kernel gives a row with no adapter the last slot's, with or without us.
BASE_IS_RIGHT = VLLM > (0, 32)


def stale():
    adapters.stale_routing()
    return rotated_slots()


def are_right(answers):
    return [result.tokens == right for result, right in answers]


def test_rows_routed_to_a_rotated_slot_are_named_and_the_base_model_is_not(runner):
    run = trial(stale, "1", runner.env)
    assert are_right(run.value) == [BASE_IS_RIGHT, False, False]
    (violation,) = run.violations
    assert (violation["invariant"], violation["requests"]) == (
        "step.inputs",
        ["victim-1", "victim-2"],
    )
    assert violation["expected"] == "adapter 1"
    assert violation["actual"].endswith("which holds adapter 2")


def test_rows_routed_to_a_rotated_slot_are_recomputed(runner):
    run = trial(stale, "contain", runner.env)
    assert are_right(run.value) == [BASE_IS_RIGHT, True, True]
    assert [(v["action"], v["tokens_escaped"]) for v in run.violations] == [("recomputed", 0)]


def test_slots_that_rotate_under_fresh_routing_are_silent(runner):
    run = trial(rotated_slots, "strict", runner.env)
    assert are_right(run.value) == [BASE_IS_RIGHT, True, True]
    assert (run.violations, particular(run.report)) == ([], [])
