"""`kv.content` with recurrent state, offloading, two ranks, and no further step."""

from functools import partial

import pytest

import infersan
from lab import models
from lab.connectors import store
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import content as faults
from lab.features import assert_silent
from lab.scenarios import content, stores
from lab.scenarios.content import ANSWER, QUESTION
from lab.scenarios.defects import prompt
from lab.scenarios.memory import blank_cache
from lab.trial import trial


def found(run):
    return [(each["invariant"], each["requests"], each["action"]) for each in run.violations]


def test_every_wrong_token_of_a_running_request_is_counted_as_escaped():
    """When the block's turn comes depends on the clock."""
    run = trial(partial(content.while_running, faults.overwrite), "contain")
    escaped, sent = run.violations[0]["tokens_escaped"], run.value["tokens"]["victim"]
    assert found(run) == [("kv.content", ["victim"], "failed" if escaped else "recomputed")]
    assert run.value["reasons"] == {
        "victim": "error" if escaped else "length",
        "bystander": "length",
    }
    assert sent[: len(sent) - escaped] == run.value["oracle"]["victim"][: len(sent) - escaped]


def test_an_engine_that_stores_nothing_sends_no_token_under_contain(runner):
    run = trial(partial(content.never_stored, ""), "contain", runner.env)
    assert (run.value["tokens"], run.value["reasons"]) == ({"victim": []}, {"victim": "error"})
    assert {each["invariant"] for each in run.violations} == {"kv.content"}


def test_a_prompt_shorter_than_a_block_shows_that_nothing_is_stored():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        llm.collective_rpc(faults.stop_storing)
        driver.run(llm, [Job("victim", prompt(1, 9), 4)])
        infersan.check(llm)

    run = trial(scenario, "1")
    assert found(run) == [("kv.content", ["victim"], "reported")]
    assert run.violations[0]["tokens_escaped"] == 4


def test_a_block_that_decoding_filled_is_checked_too():
    def scenario():
        faults.install(faults.flip_bit, position=70, column=1)
        driver.run(driver.start(models.tiny("llama")), [Job("victim", prompt(1, 40), 40)])

    assert found(trial(scenario, "1")) == [("kv.content", ["victim"], "reported")]


def test_one_rank_of_two_is_named():
    scenario = partial(content.while_cached, faults.overwrite, tensor_parallel_size=2)
    run = trial(scenario, "contain", {"LAB_FAULT_RANK": "1"})
    assert run.value["tokens"] == run.value["oracle"]
    assert found(run) == [("kv.content", ["victim"], "recomputed")]
    assert run.violations[0]["ranks"] == [1]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_hit", [False, True], ids=["no-further-step", "then-hit"])
def test_a_complete_round_finds_damage_in_an_idle_engine(ranks, is_hit):
    def scenario():
        faults.install()
        llm = driver.start(models.tiny("llama"), tensor_parallel_size=ranks)
        right = driver.run(llm, [Job("writer", QUESTION, ANSWER)])["writer"]
        infersan.check(llm)
        llm.collective_rpc(faults.strike, args=(faults.overwrite, "writer"))
        infersan.check(llm)
        later = driver.run(llm, [Job("later", QUESTION, ANSWER)])["later"] if is_hit else right
        llm.llm_engine.engine_core.shutdown()
        return later.tokens == right.tokens

    run = trial(scenario, "contain")
    (violation,) = run.violations
    assert run.value and violation["invariant"] == "kv.content"
    assert "writer" not in violation["requests"] and not violation["tokens_escaped"]


def test_a_cache_that_is_cleared_after_a_reset_is_silent():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        for name in "first", "second":
            driver.run(llm, [Job(name, QUESTION, ANSWER)])
            assert llm.reset_prefix_cache()
            llm.collective_rpc(blank_cache)
            infersan.check(llm)

    assert_silent(trial(scenario, "strict").report, ("kv.content",))


def test_a_damaged_recurrent_checkpoint_is_contained_when_it_is_hit():
    def scenario():
        from vllm.v1.core.kv_cache_utils import get_group_id

        llm = driver.start(models.tiny("hybrid"))
        right = driver.run(llm, [Job("writer", prompt(1, 200), ANSWER)])["writer"]
        cache = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
        managers = cache.coordinator.single_type_managers
        for block in (each for each in cache.block_pool.blocks if each.block_hash):
            if "Mamba" in type(managers[get_group_id(block.block_hash)]).__name__:
                llm.collective_rpc(faults.blank, args=(block.block_id,))
        return driver.run(llm, [Job("victim", prompt(1, 200), ANSWER)])["victim"], right

    run = trial(scenario, "contain")
    assert found(run) == [("kv.content", ["victim"], "recomputed")]
    assert run.value[0].tokens == run.value[1].tokens


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_block_that_comes_back_damaged_is_named_and_not_loaded_again(mode):
    run = trial(partial(content.damaged_in_store, "SimpleCPUOffloadConnector"), mode)
    assert "came back from an offload" in run.violations[0]["message"]
    if mode == "contain":
        assert found(run) == [("kv.content", ["victim"], "recomputed")]
        assert run.value["tokens"] == run.value["oracle"]
        assert run.value["exercised"] == {"loads": 1}
    else:
        assert found(run) == [("kv.content", [name], "reported") for name in ("victim", "next")]


def test_an_evicted_block_does_not_return_from_a_store_that_infersan_does_not_know():
    def scenario():
        faults.install(faults.overwrite, len(QUESTION) + 2)
        llm = driver.start(models.tiny("llama"), kv_transfer_config=store.config())
        right = driver.run(llm, [Job("stock", QUESTION, ANSWER)])["stock"].tokens
        driver.run(llm, [Job("victim", QUESTION, ANSWER)])
        for layers in store.kept.values():  # as if it had saved the damage
            layers[0] = layers[0] * 0
        stores.forget(llm)
        return driver.run(llm, [Job("next", QUESTION, ANSWER)])["next"].tokens == right

    run = trial(scenario, "contain")
    assert run.value
    assert [each[:2] for each in found(run)] == [("kv.content", ["victim"])]


def test_a_cache_that_is_cleared_after_a_reset_is_silent_without_a_further_step():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        driver.run(llm, [Job("short", prompt(1, 9), 4)])
        assert llm.reset_prefix_cache()
        llm.collective_rpc(blank_cache)
        return infersan.check(llm)

    assert trial(scenario, "1").value == []
