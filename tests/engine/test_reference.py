"""`model.reference` beside a real engine."""

import pytest

import infersan
from lab import models
from lab.engines import driver
from lab.faults import model as faults
from lab.scenarios.audits import ANSWER, crowd, served, status
from lab.trial import trial

ON = {"VLLM_USE_V2_MODEL_RUNNER": "1", "INFERSAN_REFERENCE": "auto"}


def gaps(run):
    return [g["reason"] for g in run.report["not_covered"] if g["invariant"] == "model.reference"]


@pytest.mark.by_release
def test_a_weight_that_is_loaded_wrongly_is_named_and_fails_the_health_route():
    def scenario():
        faults.misread_weight()
        served(driver.start(models.tiny("llama")), crowd())
        return status()

    run = trial(scenario, "contain", ON)
    [violation] = run.violations
    assert (violation["invariant"], run.value) == ("model.reference", "damaged")
    assert violation["details"][0].startswith("the first module that departs is layers.1.mlp.down")
    assert run.report["audits"]["clean"] == 4  # so no replay could have told


def test_a_healthy_engine_agrees():
    run = trial(lambda: served(driver.start(models.tiny("llama")), crowd()), "strict", ON)
    assert (run.violations, gaps(run)) == ([], [])
    assert run.report["checks"]["model.reference"] == 4 * ANSWER


def test_an_update_that_is_not_on_disk_is_not_covered():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        model = llm.llm_engine.model_executor.driver_worker.worker.get_model()
        model.get_parameter("model.layers.1.mlp.down_proj.weight").data.mul_(1.5)
        served(llm, crowd())
        return infersan.check(llm), status()

    run = trial(scenario, "contain", ON)
    assert run.value == ([], "ok")
    assert gaps(run) == ["the weights have been updated since they were loaded"]
