"""output.text, in an offline engine and in vLLM's front end under random tokens."""

import os

import pytest
from vllm.sampling_params import RequestOutputKind

from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import front_end
from lab.scenarios import texts
from lab.scenarios.defects import prompt
from lab.trial import trial

DELTA = {"output_kind": RequestOutputKind.DELTA}
# The fault, how its victim is answered, and where that goes wrong.
FAULTS = [
    (front_end.delta_sliced_twice, DELTA, "character 1"),
    (front_end.foreign_text, {"output_kind": RequestOutputKind.FINAL_ONLY}, "character 2"),
    (front_end.changed_token, {}, "token 2"),
    (front_end.lost_output, DELTA, "token 2"),
]


def test_each_fault_names_its_victim_and_spares_the_others():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        for number, (fault, params, _) in enumerate(FAULTS):
            fault()
            jobs = [
                Job(f"other-{number}", prompt(1, 20), 8, params=params),
                Job(f"victim-{number}", prompt(5, 20), 8, params=params),
                Job(f"left-{number}", prompt(3, 20), 8, abort_after=4, params=params),
            ]
            driver.run(llm, jobs)
        return sum(faults.fired.values()), os.getpid()

    run = trial(scenario, "contain")
    assert run.value[0] == len(FAULTS)
    assert [
        (each["invariant"], each["requests"], each["message"].split(", from ")[1], each["action"])
        for each in run.violations
    ] == [("output.text", [f"victim-{n}"], its[2], "reported") for n, its in enumerate(FAULTS)]
    assert run.report["checks"]["output.text"] == 3 * len(FAULTS)
    assert [each["pid"] for each in run.report["runs"][0]["processes"]] == [run.value[1]]


@pytest.mark.parametrize("family", ["byte-fallback", "byte-level"])
def test_random_tokens_and_settings_are_silent(family):
    run = trial(lambda: texts.play(texts.built(family), seed=1, count=300), "1")
    assert not run.violations
    assert run.report["checks"]["output.text"] == run.value


def test_an_answer_that_is_given_before_the_checker_has_started_is_checked():
    run = trial(lambda: texts.play(texts.built("byte-level"), seed=1, count=1), "1")
    assert run.report["checks"]["output.text"] == run.value
