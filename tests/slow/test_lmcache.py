"""The LMCache package under vLLM's `LMCacheConnectorV1`, on a host that has only loopback."""

from functools import partial

import pytest

from lab import models
from lab.engines import environments, hosts
from lab.engines.versions import VLLM, runners
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios import lmcache_traffic as traffic
from lab.scenarios.lmcache_traffic import ANSWER, LOADED, QUESTION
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


@pytest.mark.parametrize("mode", ["1", "contain"])
@pytest.mark.parametrize("loads", MODES)
def test_healthy_traffic_is_right_and_silent(runner, loads, mode):
    run = trial(partial(traffic.mixed, MODES[loads]), mode, runner.env)
    assert run.violations == []
    assert min(run.value["moved"]["stored"], run.value["moved"]["loaded"]) > 1000
    assert run.report["checks"]["transfer.order"] and run.report["checks"]["kv.content"]
    for job in traffic.mixed_jobs():
        if job.abort_after is None:
            right = oracle.greedy(models.tiny("llama"), job.prompt, job.tokens)
            assert run.value["results"][job.name].tokens == right, job.name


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
