"""The LMCache package under vLLM's `LMCacheConnectorV1`, on a host that has only loopback."""

from functools import partial

import pytest

from infersan.instrument.vllm.transfer import connectors
from lab import models
from lab.engines import environments, hosts
from lab.engines.versions import VLLM, runners
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios import lmcache_traffic as traffic
from lab.scenarios.lmcache_traffic import LOADED
from lab.scenarios.reloads import ANSWER, QUESTION
from lab.trial import trial

pytestmark = [
    pytest.mark.skipif(VLLM > (0, 33), reason="LMCache reads a field that vLLM 0.34 removed"),
    pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle()),
]
V2 = runners()[0].env
MODES = {"whole": {}, "layer-wise": {"use_layerwise": True}}


@pytest.fixture(autouse=True)
def alone():
    environments.lmcache()
    with hosts.alone() as host, host.entered():
        yield


@pytest.fixture(scope="module")
def right():
    return oracle.greedy(models.tiny("llama"), QUESTION, ANSWER)


def found(run):
    return [(each["invariant"], each["requests"]) for each in run.violations]


def wrong(outcome):
    return [
        job.name
        for job in traffic.mixed_jobs()
        if job.abort_after is None
        and outcome["results"][job.name].tokens
        != oracle.greedy(models.tiny("llama"), job.prompt, job.tokens)
    ]


@pytest.mark.parametrize("mode", ["1", "contain"])
@pytest.mark.parametrize("loads", MODES)
def test_healthy_traffic_is_right_and_silent(runner, loads, mode):
    run = trial(partial(traffic.mixed, MODES[loads], mends=runner.name == "v1"), mode, runner.env)
    assert run.violations == []
    assert min(run.value["moved"]["stored"], run.value["moved"]["loaded"]) > 1000
    assert run.report["checks"]["kv.content"]
    assert run.report["checks"]["transfer.order"] or loads == "whole"
    assert wrong(run.value) == []


def test_a_block_table_that_lmcache_shares_with_the_v1_runner_is_named_and_contained():
    scenario, env = partial(traffic.mixed, {}), runners()[1].env
    assert wrong(isolated(scenario, env=env)) == ["job-11"]
    run = trial(scenario, "contain", env)
    assert found(run)[0] == ("step.inputs", ["job-11"])
    assert wrong(run.value) == []


@pytest.mark.parametrize("damage", [traffic.in_store, traffic.on_the_way])
@pytest.mark.parametrize("loads", MODES)
def test_a_damaged_load_is_named_outside_the_sample(loads, damage, right):
    scenario = partial(traffic.reloaded, damage, MODES[loads])
    stock = isolated(scenario, env=V2)
    assert stock["before"].cached_tokens == stock["victim"].cached_tokens == LOADED
    assert stock["before"].tokens == right != stock["victim"].tokens

    run = trial(scenario, "1", V2)
    assert found(run) == [("model.replay", ["victim"])]
    assert run.violations[0]["message"].endswith("transfer, changed-load")


def test_damage_in_one_rank_of_two_is_named():
    run = trial(partial(traffic.reloaded, traffic.in_store, {}, tensor_parallel_size=2), "1", V2)
    assert found(run) == [("model.replay", ["victim"])]


def test_the_sample_alone_misses_it(right):
    scenario = partial(traffic.reloaded, traffic.in_store, {})
    run = trial(scenario, "1", {**V2, "INFERSAN_SKIP": "kv.content"})
    assert run.value["victim"].tokens != right and run.violations == []


def test_after_an_answer_too_short_to_audit_the_next_reader_is_named():
    answers = ("brief", 1), ("victim", ANSWER)
    run = trial(partial(traffic.reloaded, traffic.in_store, {}, answers), "1", V2)
    assert found(run) == [("model.replay", ["victim"])]


def test_containment_stops_loading_the_damaged_prefix(right):
    answers = ("victim", ANSWER), ("next", ANSWER)
    run = trial(partial(traffic.reloaded, traffic.in_store, {}, answers), "contain", V2)
    assert found(run) == [("model.replay", ["victim"])]
    assert (run.value["next"].tokens, run.value["next"].cached_tokens) == (right, 0)


@pytest.mark.parametrize("change", [None, traffic.rounded])
def test_other_rounding_costs_an_audit_and_the_same_bytes_none(change, right):
    run = trial(partial(traffic.reloaded, change, {}), "contain", V2)
    assert run.violations == []
    assert (run.value["victim"].tokens, run.value["victim"].cached_tokens) == (right, LOADED)
    assert ("changed-load" in run.report["audits"]["tokens"]) == bool(change)


def test_a_store_that_another_engine_filled_is_silent(tmp_path, right):
    files, env = {"remote_url": f"fs://localhost:0{tmp_path}/"}, {**V2, "PYTHONHASHSEED": "0"}
    isolated(partial(traffic.through_files, files, fills=True, max_num_batched_tokens=40), env=env)
    run = trial(partial(traffic.through_files, files, fills=False), "contain", env)
    assert [(each.tokens, each.cached_tokens) for each in run.value] == [(right, LOADED)] * 2
    assert run.violations == [] and run.report["audits"]["tokens"]["transfer"]


@pytest.mark.parametrize("is_known", [True, False], ids=["known", "control"])
def test_a_lossy_serializer_is_a_gap_and_no_violation(is_known, tmp_path, right):
    """The control shows that CacheGen loses more than an audit allows."""
    files = {"remote_url": f"fs://localhost:0{tmp_path}/", "remote_serde": "cachegen"}

    def scenario():
        if not is_known:
            connectors.is_lossy = lambda _: False
        return traffic.through_files(files, fills=True)

    run = trial(scenario, "1", V2)
    assert run.value[1].cached_tokens == LOADED and run.value[1].tokens != right
    assert found(run) == ([] if is_known else [("model.replay", ["second"])])
    assert any("approximation" in gap["reason"] for gap in run.report["not_covered"]) == is_known
