"""Faults in a shared prefix at the size of a large deployment, on the real scheduler."""

import pytest

from lab.faults import scheduler
from lab.scenarios import crowds
from lab.scenarios.crowds import Crowd
from lab.trial import trial

WIDE, LONG = (2048, 2048, 24), (256, 16384, 100)  # requests, prefix, answer


def clean(size, prefix, tokens):
    return prefix + size * (8 + tokens - 1)


@pytest.mark.parametrize(
    ("shape", "moments"), [(WIDE, [6]), (LONG, [20, 60])], ids=["wide", "long"]
)
@pytest.mark.parametrize(
    ("fault", "connector"),
    [
        (crowds.freed, False),
        (crowds.overwritten, False),
        (crowds.overwritten, True),
        (crowds.not_finite, False),
    ],
)
def test_no_request_fails_and_the_work_stays_small(shape, moments, fault, connector):
    def scenario():
        if connector:
            crowds.with_store()
        return Crowd(*shape).serve(dict.fromkeys(moments, fault))

    run = trial(scenario, "contain")
    print(run.value, clean(*shape))
    assert (run.value.failed, len(run.violations)) == (0, len(moments))
    assert run.value.computed < 3 * clean(*shape)


def test_a_wrong_hit_by_every_request_is_one_fault():
    def scenario():
        scheduler.colliding_hashes()
        crowd = Crowd(*WIDE, token_budget=32768)
        crowd.prompts["r0"][1] += 1
        return crowd.serve()

    run = trial(scenario, "contain")
    print(run.value, clean(*WIDE))
    assert (run.value.failed, run.report["violations_seen"]) == (0, WIDE[0] - 1)
    assert run.value.computed < 3 * clean(*WIDE)
