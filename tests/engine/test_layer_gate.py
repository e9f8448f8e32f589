"""The per-layer gate of `transfer.order`, and the `layer-gate` fix, under a layer-wise loader."""

from functools import partial
from unittest import mock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.attention import Attention

from infersan.fixes.gating import access_hooks, reads
from lab import models
from lab.connectors.layerwise_loader import config as loader
from lab.engines import driver
from lab.engines.versions import VLLM
from lab.scenarios import layerwise
from lab.scenarios.defects import prompt
from lab.scenarios.layerwise import answer_from_prefix, break_waits, load_prefix
from lab.trial import trial

DEEP = {"INFERSAN_DEEP": "1"}
FIXED = {"INFERSAN_FIXES": "layer-gate"}
MAIN = [f"model.layers.{n}.self_attn.attn" for n in range(3)]
INDEX = [f"model.layers.{n}.self_attn.indexer.k_cache" for n in range(3)]


def named(run):
    return [(found["invariant"], *found["requests"]) for found in run.violations]


def assert_right_and_silent(run):
    assert run.value.tokens == run.value.computed
    assert run.violations == []
    assert run.report["checks"]["transfer.order"]


def test_an_ungated_indexer_gives_wrong_tokens_and_is_named(runner):
    run = trial(partial(load_prefix, "indexed"), "1", runner.env)
    assert run.value.tokens != run.value.computed
    assert run.value.waits == [MAIN]
    assert named(run) == [("transfer.order", "victim")]
    (found,) = run.violations
    assert (found["severity"], found["fix"]) == ("corruption", "layer-gate")
    assert INDEX[0] in found["message"] and "lab_indexer" in found["details"][0]


def test_a_race_that_was_won_fires_on_every_step_and_changes_no_token():
    def scenario():
        llm = layerwise.start("indexed", loader(wins_race=True))
        return [answer_from_prefix(llm, name) for name in ("first", "second")]

    run = trial(scenario, "1")
    assert all(outcome.tokens == outcome.computed for outcome in run.value)
    assert named(run) == [("transfer.order", "first"), ("transfer.order", "second")]


def test_an_indexer_that_waits_and_a_layer_that_shares_a_cache_are_silent(runner):
    shares = VLLM >= (0, 35)  # 0.30 cannot start a model that shares among caches of two sizes
    scenario = partial(load_prefix, "indexed", indexer={"gated": True, "shares": shares})
    assert_right_and_silent(trial(scenario, "1", runner.env))


def test_a_drafter_that_waits_once_for_each_draft_is_silent():
    drafter = {"method": "draft_model", "model": models.tiny("llama"), "num_speculative_tokens": 2}
    run = trial(partial(load_prefix, "llama", speculative_config=drafter), "1")
    assert_right_and_silent(run)
    assert run.report["checks"]["spec.rollback"]


@pytest.mark.parametrize("kind", ["indexed", "hybrid"])
def test_contain_recomputes_before_a_token_leaves(kind):
    run = trial(partial(load_prefix, kind), "contain")
    assert run.value.tokens == run.value.computed
    assert [(found["action"], found["tokens_escaped"]) for found in run.violations] == [
        ("recomputed", 0)
    ]


def test_a_recurrent_layer_gives_wrong_tokens_and_is_named():
    run = trial(partial(load_prefix, "hybrid"), "1")
    assert run.value.tokens != run.value.computed
    assert named(run) == [("transfer.order", "victim")]
    assert "layers.0" in run.violations[0]["message"]


@pytest.mark.parametrize(
    ("kind", "name", "waits"),
    [
        ("indexed", "NamedLoader", [n for pair in zip(MAIN, INDEX, strict=True) for n in pair]),
        ("indexed", "CountingLoader", MAIN),
        ("hybrid", "CountingLoader", ["model.layers.0.mixer", MAIN[1]]),
    ],
)
def test_the_fix_waits_once_for_each_layer_in_order(kind, name, waits, runner):
    run = trial(partial(load_prefix, kind, loader(name)), "1", runner.env | FIXED)
    assert_right_and_silent(run)
    assert run.value.waits == [waits]
    assert run.interventions == {"layer-gate": 1}
    assert [fix["applied"] for fix in run.report["fixes"]] == [True]


def load_a_state(name="EagerLoader"):
    """Whether the answer from a loaded prefix is the computed one, with prefix caching on."""
    llm = layerwise.start("hybrid", loader(name), enable_prefix_caching=True)
    question = prompt(0, layerwise.PREFIX + 1)
    computed = layerwise.ask(llm, "computed", question)
    llm.reset_prefix_cache()
    layerwise.ask(llm, "saved", question[:-1], 1, save="prefix")
    llm.reset_prefix_cache()
    modules = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    with torch.inference_mode():  # or a slot that is used again may still hold the state
        for state in modules["model.layers.0.mixer"].kv_cache:
            state.zero_()
    return computed == layerwise.ask(llm, "victim", question, load="prefix")


def test_a_state_that_is_copied_before_its_load_starts_is_recomputed_under_deep(runner):
    run = trial(load_a_state, "contain", DEEP | runner.env)
    assert (run.value, named(run)) == (True, [("transfer.order", "victim")])
    assert "copied to its running slot" in run.violations[0]["message"]


def test_a_connector_that_fills_the_running_slot_itself_is_silent():
    run = trial(partial(load_a_state, "ThoroughLoader"), "1", DEEP)
    assert (run.value, run.violations) == (True, [])


def test_a_state_that_is_copied_before_its_load_starts_is_otherwise_reported_as_not_covered():
    run = trial(load_a_state, "1")
    assert not run.value
    assert any("copies before a synchronous" in gap["reason"] for gap in run.report["not_covered"])


def test_an_error_in_the_fix_switches_it_off_and_that_step_still_waits():
    def scenario():
        llm = layerwise.start("indexed")
        with mock.patch.object(access_hooks, "on", side_effect=ZeroDivisionError):
            return answer_from_prefix(llm)

    run = trial(scenario, "1", FIXED | {"INFERSAN_SKIP": "transfer.order"})
    assert run.value.tokens == run.value.computed
    assert "ZeroDivisionError" in run.report["fixes"][-1]["reason"]


def peek(layer, *args, **kwargs):
    layer.kv_cache[:, 0].sum()
    return Attention.forward(layer, *args, **kwargs)


def careless_llama():
    """One engine meets each fault in turn; the request that loads is named for the fault."""
    llm, outcomes = layerwise.start("llama"), {}
    outcomes["stock"] = answer_from_prefix(llm, "stock")
    for how in ("lost", "late", "previous"):
        with break_waits(how):
            outcomes[how] = answer_from_prefix(llm, how)
    modules = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    attention = [module for module in modules.values() if isinstance(module, Attention)]
    with mock.patch.object(attention[1], "forward", partial(peek, attention[1])):
        outcomes["peek"] = answer_from_prefix(llm, "peek")
    outcomes["stock again"] = answer_from_prefix(llm, "stock again")
    assert all(type(module.kv_cache) is torch.Tensor for module in attention)
    return {name for name, outcome in outcomes.items() if outcome.tokens != outcome.computed}


def test_stock_attention_is_silent_and_any_other_reader_ahead_of_its_wait_is_named(runner):
    run = trial(careless_llama, "1", runner.env)
    assert run.value == {"lost", "late", "previous"}
    assert named(run) == [("transfer.order", name) for name in ("lost", "late", "previous", "peek")]
    assert "sum in peek" in run.violations[-1]["details"][0]


def test_the_fix_covers_readers_that_it_has_no_name_for():
    run = trial(careless_llama, "1", FIXED)
    assert (run.value, run.violations) == (set(), [])


def test_example_connector_has_nothing_to_wait_for(tmp_path):
    def scenario():
        example = KVTransferConfig(
            kv_connector="ExampleConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"shared_storage_path": str(tmp_path)},
        )
        llm = driver.start(
            models.tiny("llama"), kv_transfer_config=example, enable_prefix_caching=False
        )
        with break_waits("lost"):
            return [driver.run(llm, [driver.Job(n, prompt(0, 70), 4)])[n] for n in "ab"]

    run = trial(scenario, "1")
    computed, loaded = run.value
    assert (loaded.tokens, loaded.cached_tokens) == (computed.tokens, 64)
    assert run.violations == []


@pytest.mark.parametrize(("loads", "fires"), [("NamedLoader", True), ("EagerLoader", False)])
def test_inside_a_multi_connector_only_the_member_that_loads_counts(loads, fires):
    # The first member that has the prefix is the one that loads it.
    names = [loads, *({"NamedLoader", "EagerLoader"} - {loads})]
    members = [
        {
            "kv_connector": n,
            "kv_role": "kv_both",
            "kv_connector_module_path": "lab.connectors.layerwise_loader",
        }
        for n in names
    ]
    multi = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": members},
    )
    run = trial(partial(load_prefix, "indexed", multi), "1")
    assert (run.value.tokens != run.value.computed) == fires
    assert named(run) == [("transfer.order", "victim")] * fires


@pytest.mark.parametrize(
    ("use", "is_read"),
    [
        (lambda layer: (layer.kv_cache.shape, layer.kv_cache.data_ptr()), False),
        (lambda layer: layer.kv_cache.view(-1)[2:].unbind(0), False),
        (lambda layer: layer.kv_cache.new_empty(1).to(layer.kv_cache), False),
        (lambda layer: layer.kv_cache[1].__setitem__(torch.tensor([0]), 1.0), False),
        (lambda layer: layer.kv_cache.index_copy_(0, torch.tensor([0]), torch.ones(1, 2)), False),
        (lambda layer: layer.kv_cache.T[torch.tensor([0])], True),
        (lambda layer: torch.empty(2).copy_(layer.kv_cache[0]), True),
        (lambda layer: torch.cat([torch.ones(2), layer.kv_cache[0]]), True),
        (lambda layer: torch.add(torch.ones(2), other=layer.kv_cache), True),
        (lambda layer: layer.kv_cache[0].add_(1), True),
        (lambda layer: layer.kv_cache.tolist(), True),
        (lambda layer: layer.kept_view.clone(), True),
    ],
)
def test_reads_are_told_from_writes_and_views(use, is_read):
    layer, accesses = torch.nn.Module(), []
    layer.kv_cache = cache = torch.zeros(2, 2)
    layer.kept_view = cache[0]
    listener = access_hooks.Listener(after=lambda seen: accesses.append(reads.judge(seen)))
    access_hooks.on(layer).add(listener)
    use(layer)
    access_hooks.on(layer).remove(listener)
    assert [access.kind for access in accesses if access] == ["read"] * is_read
    assert layer.kv_cache is cache
