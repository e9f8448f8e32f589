"""The manual's walkthroughs, run as they are written."""

from unittest import mock

import pytest

from lab import manual, models
from lab.engines import driver
from lab.faults import scheduler
from lab.scenarios import on_call
from lab.trial import trial


@pytest.mark.by_release
def test_from_a_page_to_a_post_mortem(tmp_path):
    on_call.close_an_incident(tmp_path)


def test_a_hurt_rollout_is_kept_out_of_training_and_updates_are_silent():
    model = models.tiny("llama")
    alice, bob = ({"prompt_token_ids": tokens} for tokens in (on_call.ALICE, on_call.BOB))

    def scenario():
        scheduler.colliding_hashes()
        llm, trained = driver.start(model), []

        def train(rollouts):
            trained.append([each.request_id for each in rollouts])
            return model

        names = {"model": model, "batches": [[alice], [alice, bob], [bob]], "train": train}
        with mock.patch("vllm.LLM", lambda _: llm):
            exec(manual.program("rl.md"), names)
        return trained

    run = trial(scenario, "1")
    assert run.value == [["0"], ["1"], ["3"]]
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [("kv.identity", ["2"])]
