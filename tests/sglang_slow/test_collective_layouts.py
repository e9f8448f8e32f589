"""SGLang's collectives in other layouts, over other transports, and between steps."""

import json
import os
import signal
import time
import urllib.request
from pathlib import Path

import pytest

from infersan.records import Collective
from infersan.trace.reader import read
from lab.engines.processes import free_port
from lab.models import prompt
from lab.sglang.server import TP, serve
from lab.waiting import eventually

LIMIT = 2
_FAULTS = "lab.sglang.faults.collectives"
ON = {
    "INFERSAN": "1",
    "INFERSAN_STALL_SECONDS": str(LIMIT),
    "LAB_FAULT": f"{_FAULTS}:install,{_FAULTS}:paddable",
    "LAB_FAULT_SECONDS": str(LIMIT + 3),
}
DEEP = {**ON, "INFERSAN_DEEP": "1"}
KV_FAULT = {
    "LAB_FAULT": "lab.sglang.faults.kv:install",
    "LAB_FAULT_RANK": "1",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0",
}
PP = "--pp-size=2"
# SGLang's Llama has no data-parallel attention. Its weights fit Qwen3, which has no oracle.
DP_ATTENTION = (
    "--attn-dp-size=2",
    '--json-model-override-args={"architectures": ["Qwen3ForCausalLM"]}',
)
LAYOUTS = {
    "no_overlap": (TP, "--disable-overlap-schedule"),
    "sleeping": (TP, "--sleep-on-idle"),
    "pp": (PP,),
    "pp_and_tp": (PP, TP),
}


def is_right(server, name, seed=1, **fields):
    tokens = prompt(seed, 50 + seed)
    return server.generate(name, tokens, 6, **fields).tokens == server.right(tokens, 6)


def of_collectives(server):
    report = server.report()
    assert report["internal_errors"] == 0
    return [each for each in report["violations"] if each["invariant"].startswith("collective")]


def calls(server):
    records = (record for run in read(server.trace) for record in run.records())
    return [record for record in records if isinstance(record, Collective)]


def pid_of(server, role):
    processes = (process for run in read(server.trace) for process in run.processes)
    return next(each.info["pid"] for each in processes if each.info["role"] == role)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_traffic_idleness_and_shutdown_are_silent(layout, tmp_path):
    prompts = {f"r{n}": prompt(n, 20 + 17 * n) for n in range(5)}
    with serve(tmp_path, *LAYOUTS[layout], env=DEEP) as server:
        for name, answer in server.together(prompts, 8).items():
            assert answer.tokens == server.right(prompts[name], 8)
        time.sleep(LIMIT + 2)
        assert is_right(server, "alone")
        server.process.terminate()
        server.process.join(60)
    report = server.report()
    assert (report["violations"], report["internal_errors"]) == ([], 0)
    assert {call.rank for call in calls(server)} >= {0, 1}


def test_a_rank_that_is_late_to_start_to_flush_or_to_compile_is_no_stall(tmp_path):
    env = {**ON, "LAB_FAULT": f"{_FAULTS}:install,{_FAULTS}:unhurried"}
    with serve(tmp_path, TP, env=env) as server:
        assert server.call("/flush_cache", {})[0] == 200
        assert eventually(lambda: "unhurried flush_cache" in server.log.read_text())
        time.sleep(LIMIT + 3)
        assert is_right(server, "victim-compiling")
        assert of_collectives(server) == []
    assert server.log.read_text().count("lab fault struck") == 3


def test_a_weight_update_is_silent(tmp_path):
    with serve(tmp_path, TP, "--admin-api-key=lab", env=ON) as server:
        assert is_right(server, "before")
        update = urllib.request.Request(
            f"{server.url}/update_weights_from_disk",
            json.dumps({"model_path": server.model}).encode(),
            {"Content-Type": "application/json", "Authorization": "Bearer lab"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(update) as answer:
            assert json.load(answer)["success"]
        assert is_right(server, "after")
        time.sleep(1)
        assert of_collectives(server) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_leaves_a_step_early_is_blamed_and_not_the_one_it_waits_for(rank, tmp_path):
    name = "victim-left_early-decoding"
    with serve(tmp_path, TP, env={**DEEP, "LAB_FAULT_RANK": str(rank)}) as server:
        with server.sent(name, prompt(1, 50), 6):
            server.first("collective.stall")
            time.sleep(2)
        [stall] = of_collectives(server)
    assert (stall["ranks"], stall["requests"]) == ([rank], [name])
    assert "skipped it, and is idle" in stall["message"]


@pytest.mark.parametrize(("fault", "place"), [("slow", "_dawdle"), ("lingering", "lingering")])
def test_a_slow_rank_is_named_once_with_its_stack_and_serving_goes_on(fault, place, tmp_path):
    with serve(tmp_path, TP, env=ON) as server:
        assert is_right(server, f"victim-{fault}")
        [stall] = of_collectives(server)
    assert (stall["ranks"], stall["requests"]) == ([1], [f"victim-{fault}"])
    assert "slow" in stall["message"]
    assert place in "\n".join(stall["details"])


@pytest.mark.parametrize(("rank", "role"), [(0, "engine core"), (1, "worker")])
def test_a_rank_that_freezes_in_an_idle_server_is_named(rank, role, tmp_path):
    with serve(tmp_path, TP, env=ON) as server:
        assert is_right(server, "long-finished")
        time.sleep(1)
        os.kill(pid_of(server, role), signal.SIGSTOP)
        stall = server.first("collective.stall")
    assert (stall["ranks"], stall["requests"]) == ([rank], [])
    assert "frozen" in stall["message"]


def test_a_killed_rank_is_named_without_waiting_for_the_limit(tmp_path):
    name = "victim-killed-decoding"
    with serve(tmp_path, TP, env={**ON, "INFERSAN_STALL_SECONDS": "600"}) as server:
        assert is_right(server, "before")
        with server.sent(name, prompt(2, 50), 6):
            stall = server.first("collective.stall", 15)
    assert (stall["ranks"], stall["requests"]) == ([1], [name])
    assert "dead" in stall["message"]


def test_a_mismatch_that_gloo_carries_fails_the_request_late(tmp_path):
    name = "victim-transposed"
    with serve(tmp_path, TP, env={**ON, "INFERSAN": "contain"}) as server:
        assert is_right(server, "before")
        assert server.generate(name, prompt(2, 52), 450).error
        assert is_right(server, "same-prompt", 2)
        [violation] = of_collectives(server)
    assert (violation["invariant"], violation["ranks"]) == ("collective.sequence", [1])
    assert (violation["requests"], violation["action"]) == ([name], "failed")


def test_a_partial_sum_in_a_later_stage_fails_its_request(tmp_path):
    name, env = "victim-partial_sum", {**DEEP, "INFERSAN": "contain", "LAB_FAULT_RANK": "3"}
    with serve(tmp_path, PP, TP, env=env) as server:
        answer = server.generate(name, prompt(1, 50), 60)
        [violation] = of_collectives(server)
    assert (violation["invariant"], violation["ranks"]) == ("collective.agreement", [3])
    assert violation["requests"] == [name]
    assert answer.error


@pytest.mark.parametrize("ranks", [2, 4])
def test_replicas_that_run_different_batches_are_silent_until_one_is_slow(ranks, tmp_path):
    env = {**DEEP, "LAB_FAULT_RANK": str(ranks - 1)}
    with serve(tmp_path, f"--tp-size={ranks}", *DP_ATTENTION, env=env) as server:
        assert not server.generate("alone", prompt(1, 30), 3, routed_dp_rank=0).error
        answers = server.together({f"r{n}": prompt(n, 20 + 17 * n) for n in range(3)}, 4)
        assert [len(answer.tokens) for answer in answers.values()] == [4] * 3
        time.sleep(LIMIT + 2)
        assert of_collectives(server) == []
        assert not server.generate("victim-slow", prompt(9, 30), 2, routed_dp_rank=1).error
        [stall] = of_collectives(server)
    assert stall["ranks"] == [ranks - 1]
    assert "dummy" in {call.phase for call in calls(server)}
    assert bool(server.report()["checks"].get("collective.agreement")) == (ranks == 4)


def test_calls_through_shared_memory_are_seen_once_and_a_skipped_one_is_named(tmp_path):
    env = {**ON, "LAB_FAULT": f"{_FAULTS}:install,lab.sglang.transports:shared_memory"}
    with serve(tmp_path, TP, env=env) as server:
        assert is_right(server, "before")
        first = [c.op for c in calls(server) if (c.rank, c.step, c.group) == (0, 1, "tp:0")]
        with server.sent("victim-skipped", prompt(2, 50), 6):
            violation = server.first("collective.sequence")
    assert first == ["all_reduce"] * 5 + ["all_gather"]
    assert violation["ranks"] == [1]


def test_pynccl_is_seen_once_and_a_replay_stands_for_what_start_up_captured(tmp_path):
    env = {**ON, "LAB_FAULT": "lab.sglang.transports:nccl_and_a_graph"}
    with serve(tmp_path, TP, env=env) as server:
        assert is_right(server, "request")
        time.sleep(LIMIT + 1)
        assert of_collectives(server) == []
        own = [c for c in calls(server) if (c.rank, c.step, c.group) == (0, 1, "tp:0")]
    own.sort(key=lambda call: call.time)
    assert (own[0].op, own[0].calls) == ("graph", 3)
    assert [call.op for call in own if call.shape[-1:] in ([7], [42])] == [
        *("all_reduce", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"),
        *("all_gatherv", "reduce_scatterv", "send"),
    ]


def test_a_queued_call_that_a_rank_left_out_is_a_stall_though_both_loops_turn(tmp_path):
    env = {**ON, "LAB_FAULT": "lab.sglang.transports:nccl_and_a_graph"}
    env["INFERSAN_AUDIT"] = "0"  # a replay would wait for a real device, but passes the stand-in
    with serve(tmp_path, TP, "--disable-overlap-schedule", env=env) as server:
        assert len(server.generate("victim", prompt(1, 50), 1).tokens) == 1
        server.first("collective.stall", 15)
        time.sleep(2)
        [stall] = of_collectives(server)
    assert (stall["ranks"], stall["requests"]) == ([1], ["victim"])


def test_the_hooks_compile_whole_and_once_and_a_compiled_call_is_seen_once(tmp_path):
    parts = "lab.sglang.transports:shared_memory,lab.sglang.transports:compiled"
    with serve(tmp_path, TP, env={**ON, "INFERSAN_DEEP": "0.5", "LAB_FAULT": parts}) as server:
        assert is_right(server, "request")
        assert of_collectives(server) == []
        steps = [c.step for c in calls(server) if c.rank == 0 and c.shape == [3, 7]]
    assert steps[:6] == [1, 2, 3, 4, 5, 6]


def strike_rank_one(server, length):
    own = prompt(1, 60)
    server.generate("warm", own, 1)
    server.generate("neighbour", prompt(2, 60), 1)
    return server.sent("victim-foreign_hit", own, length)


def test_a_rank_announces_what_the_first_ranks_checker_does_not_take(tmp_path):
    env = {**KV_FAULT, "INFERSAN": "1", "INFERSAN_WAIT_SECONDS": "60"}  # so it is not replaced
    with serve(tmp_path, TP, env=env) as server:
        [run] = read(server.trace)
        [checker] = [p.info["checker"] for p in run.processes if p.info["role"] == "engine core"]
        os.kill(checker, signal.SIGSTOP)
        with strike_rank_one(server, 4):
            assert eventually(lambda: "kv.identity: request" in server.log.read_text(), 15)
        assert "State:\tT" in Path(f"/proc/{checker}/status").read_text()
        server.kill_checker()
        time.sleep(2)  # in which its successor is mailed the finding
        [found] = server.report()["violations"]
    assert (found["ranks"], found["requests"]) == ([1], ["victim-foreign_hit"])
    assert server.log.read_text().count("kv.identity: request") == 1


def test_a_finding_of_a_node_that_shares_no_folder_is_contained_and_announced_once(tmp_path):
    flags = TP, "--nnodes=2", f"--dist-init-addr=127.0.0.1:{free_port()}"
    flags += (f"--nccl-port={free_port()}",)
    env = {**KV_FAULT, "INFERSAN": "contain", "LAB_STORE": str(tmp_path / "store")}
    with (
        serve(tmp_path / "other", *flags, "--node-rank=1", env=env, wait=False) as other,
        serve(tmp_path, *flags, env=env) as server,
    ):
        with strike_rank_one(server, 40) as victim:
            assert victim.getresponse().status == 200
        time.sleep(6)  # after which the other node would announce it
        [found] = server.report()["violations"]
    assert (found["ranks"], found["action"]) == ([1], "recomputed")
    logs = [each.log.read_text().count("kv.identity: request") for each in (server, other)]
    assert logs == [1, 0]


@pytest.mark.parametrize("deep", ["1", "0"])
def test_a_node_that_was_started_apart_joins_the_first_nodes_run(deep, tmp_path):
    flags = TP, "--nnodes=2", f"--dist-init-addr=127.0.0.1:{free_port()}"
    flags += (f"--nccl-port={free_port()}",)
    env = {**DEEP, "LAB_STORE": str(tmp_path / "store"), "INFERSAN_DIR": str(tmp_path / "trace")}
    other = {**env, "INFERSAN_DEEP": deep}
    with (
        serve(tmp_path / "other", *flags, "--node-rank=1", env=other, wait=False),
        serve(tmp_path, *flags, env=env) as server,
    ):
        assert is_right(server, "victim-slow")
        [stall], report = of_collectives(server), server.report()
    assert stall["ranks"] == [1]
    assert len(read(server.trace)) == 1
    assert bool(report["checks"].get("collective.agreement")) == (deep == "1")
    assert ("INFERSAN_DEEP is not the same" in str(report["not_covered"])) == (deep == "0")
