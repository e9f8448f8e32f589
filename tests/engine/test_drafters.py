"""The block table that the V1 runner hands to a drafter."""

import pytest

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.models import drafters
from lab.scenarios.defects import prompt
from lab.scenarios.recurrent_state import expected
from lab.trial import trial

pytestmark = pytest.mark.skipif(VLLM >= (0, 34), reason="it has no V1 runner")
V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}


def drafted(folder, mode, kind="hybrid", *, fixes=""):
    def scenario():
        model, job = models.tiny(kind), Job("victim", prompt(1, 40), 6)
        right, speculation = expected(model, job), drafters.draft_model(folder, 2)
        llm = driver.start(model, speculative_config=speculation)
        result = driver.run(llm, [job])["victim"]
        core = llm.llm_engine.engine_core.engine_core
        drafter = core.model_executor.driver_worker.model_runner.drafter
        return result, right, "propose" in vars(drafter)

    return trial(scenario, mode, V1 | {"INFERSAN_FIXES": fixes})


@pytest.mark.parametrize("kind", ["hybrid", "mixed"])
def test_a_draft_model_that_overwrites_another_groups_cache_is_named(tmp_path, kind):
    run = drafted(tmp_path, "1", kind)
    result, right, _ = run.value
    assert result.tokens != right
    (violation,) = run.violations
    assert (violation["invariant"], violation["requests"]) == ("step.inputs", ["victim"])
    assert violation["severity"] == "corruption" and "drafter" in violation["message"]
    assert violation["fix"] == "drafter-table"


def test_under_contain_its_request_fails_before_any_token(tmp_path):
    run = drafted(tmp_path, "contain")
    result, _, _ = run.value
    assert (result.tokens, result.finish_reason) == ([], "error")
    assert [violation["action"] for violation in run.violations] == ["failed"]


@pytest.mark.parametrize(
    ("kind", "fixes"), [("hybrid", "drafter-table"), ("mixed", "drafter-table"), ("llama", "")]
)
def test_a_drafter_with_its_own_table_is_silent_and_left_unhooked(tmp_path, kind, fixes):
    run = drafted(tmp_path, "contain", kind, fixes=fixes)
    result, right, is_hooked = run.value
    assert (result.tokens, run.violations, is_hooked) == (right, [], False)
    assert run.interventions == ({fixes: 1} if fixes else {})
