"""A load with other bytes than its prefix had, through a connector unknown to infersan."""

import time

import pytest
import torch

from lab import models
from lab.connectors import store
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import runners
from lab.models import oracle
from lab.scenarios import audits, reloads, stores
from lab.scenarios.reloads import ANSWER, QUESTION
from lab.trial import trial

V2 = runners()[0].env


def start(**options):
    config = store.config()
    return driver.start(models.tiny("llama"), kv_transfer_config=config, **reloads.SMALL, **options)


@torch.inference_mode()
def scale(factor):
    """The question's third block, in its last layer."""
    [*store.kept.values()][2][-1].mul_(factor)


def found(run):
    return [(each["invariant"], each["requests"]) for each in run.violations]


@pytest.mark.parametrize(
    "options", [{}, {"max_num_batched_tokens": 48}, {"enable_prefix_caching": False}], ids=str
)
def test_a_damaged_block_is_named_and_not_loaded_again(options):
    answers = ("victim", ANSWER), ("next", ANSWER)
    run = trial(lambda: reloads.run(start(**options), lambda: scale(-1), answers), "contain", V2)
    right = oracle.greedy(models.tiny("llama"), QUESTION, ANSWER)
    assert found(run) == [("model.replay", ["victim"])]
    assert run.violations[0]["message"].endswith("transfer, changed-load")
    assert run.value["before"].tokens == run.value["next"].tokens == right
    assert run.value["victim"].tokens != right


def test_a_busy_engine_needs_no_pause_to_name_it():
    def scenario():
        llm = start()
        driver.run(llm, [Job("stock", QUESTION, 2)])
        stores.forget(llm)
        scale(-1)
        auditor = audits.auditor_of(llm)
        auditor.budget.credit, auditor.is_choosing = -0.5, False
        driver.run(llm, [Job("victim", QUESTION, ANSWER)])
        deadline = time.monotonic() + 30
        while auditor.has_work and time.monotonic() < deadline:
            driver.run(llm, [Job("other", models.prompt(time.monotonic(), 20), 40)])

    assert found(trial(scenario, "1", V2)) == [("model.replay", ["victim"])]


def test_a_store_that_always_differs_by_rounding_gets_only_so_many_audits():
    def scenario():
        llm = start()
        driver.run(llm, [Job("stock", QUESTION, 2)])
        stores.forget(llm)
        scale(1 + 2**-22)
        auditor = audits.auditor_of(llm)
        for n in range(12):
            stores.forget(llm)
            auditor.budget.credit, auditor.is_choosing = -0.5, False
            driver.run(llm, [Job(f"reader-{n}", QUESTION, ANSWER)])
            reloads.check(llm)

    run = trial(scenario, "contain", V2)
    assert run.violations == []
    assert 0 < run.report["audits"]["clean"] < 12 and run.report["audits"]["tokens"]["changed-load"]
