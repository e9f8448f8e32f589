"""vLLM's `SimpleCPUOffloadConnector`, over the lab's stand-in for CUDA streams."""

import pytest

from lab import models
from lab.engines import driver, streams
from lab.engines.driver import Job
from lab.faults import patch
from lab.faults.source import rewrite
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.scenarios.stores import forget
from lab.trial import trial

DEEP = {"INFERSAN_DEEP": "1"}
PROMPT = prompt(1, 200)
SMALL = {"num_gpu_blocks_override": 24, "max_model_len": 320, "max_num_batched_tokens": 96}


def reloaded(fault=lambda: None, between=lambda llm: None):
    """Whether a prompt that comes back from the store is answered right."""
    model = models.tiny("llama")
    right = oracle.greedy(model, PROMPT, 4)
    streams.install()
    fault()
    llm = driver.start(model, kv_transfer_config=streams.config(), **SMALL)
    driver.run(llm, [Job("stock", PROMPT, 2)])
    forget(llm)
    between(llm)
    return driver.run(llm, [Job("victim", PROMPT, 4)])["victim"].tokens == right


def unordered_save():
    unordered = "wait_event=self._store_compute_done", "wait_event=None"
    rewrite(f"{streams.OFFLOAD}.worker:SimpleCPUOffloadWorker.wait_for_save", unordered)


def nudge(model):
    for weights in model.parameters():
        weights.data.mul_(1 + 2**-20)


def is_uncovered(run):
    return any(gap["invariant"] == "transfer.content" for gap in run.report["not_covered"])


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_save_that_overtakes_its_step_is_named_when_it_is_loaded(mode):
    run = trial(lambda: reloaded(fault=unordered_save), mode, DEEP)
    assert run.value == (mode == "contain")
    found = [(v["invariant"], v["requests"]) for v in run.violations]
    assert found == [("transfer.content", ["victim"])]


def test_without_deep_nothing_is_summed_and_the_gap_is_listed():
    run = trial(reloaded, "1")
    assert run.value and is_uncovered(run)
    assert not run.report["checks"].get("transfer.content")


def test_sound_loads_are_compared_and_silent():
    run = trial(reloaded, "contain", DEEP)
    assert (run.value, run.violations, run.report["checks"]["transfer.content"]) == (True, [], 1)
    assert not is_uncovered(run)


@pytest.mark.parametrize("replaces", [False, True], ids=["first-copy-kept", "slots-reused"])
def test_a_prefix_that_is_computed_twice_to_other_bits_is_silent(replaces):
    saves = []

    def count_saves():
        @patch(f"{streams.OFFLOAD}.copy_backend:DmaCopyBackend.launch_copy")
        def _(launch, _, args, kwargs):
            saves.extend(args[1] if kwargs["is_store"] else ())
            return launch(*args, **kwargs)

    def again(llm):
        llm.apply_model(nudge)
        core = llm.llm_engine.engine_core.engine_core
        if replaces:
            assert llm.reset_prefix_cache(reset_connector=True)
        manager = core.scheduler.connector.scheduler_manager
        manager.get_num_new_matched_tokens = lambda *_: (0, False)
        before = len(saves)
        driver.run(llm, [Job("again", PROMPT, 2)])
        del manager.get_num_new_matched_tokens
        forget(llm)
        assert (len(saves) > before) == replaces

    run = trial(lambda: reloaded(fault=count_saves, between=again), "contain", DEEP)
    assert (run.value, run.violations, run.report["checks"]["transfer.content"]) == (True, [], 1)
