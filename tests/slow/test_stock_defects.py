"""Every defect of `lab.scenarios.stock_defects`: without a fix, with its own, and with all."""

import time

import pytest

from infersan.records import DEFERRED
from lab.engines.versions import VLLM
from lab.scenarios import traffic
from lab.scenarios.stock_defects import DEFECTS
from lab.standin import client
from lab.trial import trial


@pytest.fixture(params=DEFECTS)
def defect(request):
    if not DEFECTS[request.param].present:
        pytest.skip("this release does not have the defect")
    return DEFECTS[request.param]


def test_the_answer_is_wrong_and_the_first_violation_names_the_fix(defect):
    run = trial(defect.play, "1", defect.env)
    tokens, right = run.value
    assert tokens != right
    named = [(v["invariant"], v["fix"]) for v in run.violations if "victim" in v["requests"]]
    assert named[:1] == ([(defect.rule, defect.fix)] if defect.rule else [])


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "auto"])
def test_the_answer_is_right_and_silent_with_the_fix(defect, alone):
    run = trial(defect.play, "1", {**defect.env, "INFERSAN_FIXES": defect.fix if alone else "auto"})
    tokens, right = run.value
    assert (tokens, run.violations) == (right, [])
    # `lora-reload`, which comes first, mends that defect too.
    mending = "lora-reload" if defect.fix == "salt-tag" and not alone else defect.fix
    assert run.interventions.get(mending) or not alone
    assert mending not in [f["name"] for f in run.report["fixes"] if not f["applied"]]
    assert [fix for fix in run.report["fixes"] if not fix["applied"] and not is_idle(fix)] == []


@pytest.mark.skipif(VLLM < (0, 36), reason="its prefills save no recurrent checkpoints")
def test_a_request_that_never_fits_in_a_pool_that_vllm_accepts_is_a_stall():
    def scenario():
        setup = traffic.random_setup(11182, contended=False)
        played = client.Client(setup, 11182, 8, tuple(client.DEFECTS))
        with pytest.raises(TimeoutError):
            played.run()
        deadline = time.monotonic() + 6
        while time.monotonic() < deadline:
            assert not played._step()

    (stall,) = trial(
        scenario, "1", {"INFERSAN_FIXES": "auto", "INFERSAN_STALL_SECONDS": "2"}
    ).violations
    assert "preempted again and again" in stall["message"]


def is_idle(fix):
    """The defect is absent, or is in code that this engine never imported."""
    reason = fix["reason"]
    return fix["name"] == "batch-invariance" or "absent" in reason or reason.startswith(DEFERRED)
