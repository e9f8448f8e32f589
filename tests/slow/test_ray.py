"""Under Ray's executors the flag reaches the workers, and what they find comes back."""

import json

import pytest

from infersan.trace.reader import read
from lab import models
from lab.engines import hosts, parallel, ray_cluster
from lab.engines.server import serve
from lab.engines.versions import VLLM
from lab.features import assert_silent
from lab.scenarios.defects import prompt
from lab.scenarios.layerwise import PREFIX

pytestmark = pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle())

QUEUES = {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "1"} if VLLM <= (0, 32) else {}
GRAPH = {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0", "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm"}
FAULT = {"LAB_FAULT": "lab.faults.worker:foreign_prompt"}
# The fault is in the last chunk of the prompt. Of a pipeline, only the first stage reads tokens.
SETUPS = {
    "queues-tp": (QUEUES, parallel.TP, 1),
    "graph-tp": (GRAPH | {"VLLM_USE_V2_MODEL_RUNNER": "1"}, parallel.TP, 1),
    "graph-pp": (GRAPH | {"VLLM_USE_V2_MODEL_RUNNER": "0"}, parallel.PP, 0),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_fault_in_an_actor_is_named_with_its_rank_and_contained(setup, tmp_path):
    executor, layout, rank = SETUPS[setup]
    if executor is not QUEUES and VLLM > (0, 32):
        pytest.skip("this release has no executor on Ray's compiled graphs")
    model, question = models.tiny("llama"), prompt(12, 100)
    flags = "--distributed-executor-backend=ray", layout, "--max-num-batched-tokens=32"
    on = {"INFERSAN": "contain", "INFERSAN_DIR": str(tmp_path / "trace"), **executor}
    with (
        ray_cluster.cluster(tmp_path / "ray.log", FAULT | {"LAB_FAULT_RANK": f"{rank}"}) as joining,
        serve(model, *flags, env=joining | on) as server,
    ):
        engine = parallel.Engine(server, tmp_path, model)
        assert engine.wrong_answers() == []
        assert_silent(engine.report())
        assert engine.report()["checks"]["collective.sequence"] > 0 or layout == parallel.PP
        assert engine.complete("victim", question, 8).tokens == engine.right(question, 8)
        report = engine.report()

    assert report["internal_errors"] == 0
    (violation,) = report["violations"]
    assert (violation["invariant"], violation["ranks"]) == ("step.inputs", [rank])
    assert violation["requests"] == ["cmpl-victim-0"]
    assert (violation["action"], violation["tokens_escaped"]) == ("recomputed", 0)
    (run,) = read(engine.trace)
    roles = sorted((each.info["role"], each.info["mode"]) for each in run.processes)
    assert roles == [(role, "contain") for role in ("engine core", "front end", "worker", "worker")]
    # A Ray worker could have written it to the shared folder; only the scheduler logs it.
    lines = [line for line in server.log.read_text().splitlines() if "step.inputs: request" in line]
    assert [line for line in lines if "EngineCore" in line and "Ray" not in line] == lines != []


@pytest.mark.skipif(VLLM > (0, 32), reason="this release has no executor on Ray's compiled graphs")
@pytest.mark.parametrize("fix", ["", "layer-gate"])
def test_the_layer_gate_holds_in_a_compiled_graph(fix, tmp_path):
    model, question = models.tiny("hybrid"), prompt(0, PREFIX + 4)
    loader = {
        "kv_connector": "NamedLoader",
        "kv_connector_module_path": "lab.connectors.layerwise_loader",
    }
    flags = [
        *("--distributed-executor-backend=ray", "--no-enable-prefix-caching"),
        f"--kv-transfer-config={json.dumps(loader | {'kv_role': 'kv_both'})}",
    ]
    on = {"INFERSAN": "1", "INFERSAN_FIXES": fix, "INFERSAN_DIR": str(tmp_path / "trace"), **GRAPH}
    with (
        ray_cluster.cluster(tmp_path / "ray.log", {}) as joining,
        serve(model, *flags, env=joining | on) as server,
    ):
        engine = parallel.Engine(server, tmp_path, model)
        engine.complete("saved", question[:PREFIX], 1, kv_transfer_params={"save": "prefix"})
        got = engine.complete("victim", question, 8, kv_transfer_params={"load": "prefix"})
        report = engine.report()

    assert (got.status, got.tokens == engine.right(question, 8)) == (200, bool(fix))
    assert [found["invariant"] for found in report["violations"]] == ["transfer.order"] * (not fix)
    assert report["checks"]["transfer.order"] and not report["internal_errors"]
