"""The scheduler's and the runner's hooks, on the real server."""

import contextlib
import json
import re

import pytest

from infersan.ids import shorten
from infersan.records import Admitted, Forward, Step
from infersan.trace.reader import read
from lab.gaps import particular
from lab.models import prompt
from lab.sglang.server import TP, ServerFailed, reply, serve
from lab.waiting import eventually
from lab.watch import scrape

FAULTS = {
    "LAB_FAULT": "lab.sglang.faults.kv:install",
    # SGLang's own count of free slots would end the server at its next idle moment.
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0",
}
TIGHT = "--chunked-prefill-size=32", "--max-total-tokens=384"
SHARED = prompt(0, 48)
CROWD = {f"crowd-{i}": SHARED + prompt(i // 2 + 1, 1 + 6 * (i // 2)) for i in range(10)}


def violations(server):
    report = server.report()
    assert report["internal_errors"] == 0, server.log.read_text()[-3000:]
    return report["violations"]


@pytest.mark.parametrize(
    "flags",
    [(), ("--page-size=16", "--enable-mixed-chunk"), ("--disable-overlap-schedule",)],
    ids=["overlap", "pages-mixed", "serial"],
)
def test_shared_chunked_and_retracted_traffic_is_right_and_silent(tmp_path, flags):
    env = {"INFERSAN": "strict", "LAB_FAULT": "lab.sglang.faults.kv:spy_on_reads"}
    env["SGLANG_INIT_NEW_TOKEN_RATIO"] = "0.01"
    with serve(tmp_path, *TIGHT, *flags, env=env) as server:
        with contextlib.ExitStack() as stack:
            # SGLang reserves every token of a request that ignores the end of sequence.
            free = {"sampling_params": {"ignore_eos": False}}
            sent = {n: stack.enter_context(server.sent(n, CROWD[n], 90, **free)) for n in CROWD}
            replies = {name: reply(connection) for name, connection in sent.items()}
        with server.sent("aborted", SHARED, 200):
            server.generate("salted", SHARED, 2, cache_salt="x")
            server.abort("aborted")
        server.generate("unsampled", SHARED, 0)
        assert eventually(lambda: server.call("/flush_cache", {})[0] == 200)
        assert server.generate("after", SHARED, 3).tokens == server.right(SHARED, 3)
        for name in ("crowd-0", "crowd-9"):
            tokens = replies[name].tokens
            assert tokens == server.right(CROWD[name], len(tokens))
        assert violations(server) == []
        report = server.report()
    assert any(reply.cached for reply in replies.values())
    assert report["paths"]["preemption"] == sum(r.retractions for r in replies.values()) > 0
    assert particular(report) == []
    rules = "kv.written", "kv.identity", "kv.ownership", "device.slots", "device.finite"
    assert all(report["checks"][rule] for rule in rules)
    reads = set(re.findall(r"READ (\S+)", server.log.read_text()))
    # The kernels' twins in plain torch do not run on a GPU, and the rest of these only at start-up.
    excused = "step_check_", "checksum_reference.py", "loading.py"
    # The first is a tensor that SGLang keeps on the host, and the others are copies that have come.
    assert {read for read in reads if not read.startswith(excused)} == {
        "launches.py:launch:tolist",
        "host_copies.py:open:numpy",
        "weight_sums.py:read:numpy",
    }


@pytest.fixture(scope="module")
def contained(tmp_path_factory):
    env = {"INFERSAN": "contain", **FAULTS}
    with serve(tmp_path_factory.mktemp("contained"), "--enable-metrics", env=env) as server:
        yield server


CASES = {
    "foreign_hit": "kv.identity",
    "shifted_hit": "kv.written",
    "rewritten_row": "kv.identity",
    "stale_position": "device.slots",
    "stray_write": "device.slots",
    "nan_in_cache": "device.finite",
    "altered_token": "step.inputs",
    "early_free": "kv.ownership",
}


def strike(server, fault, n=12):
    """The victim's prompt, and the neighbour's, are cached first."""
    own, other = prompt(len(fault), 60), prompt(99, 60)
    server.generate(f"warm-{fault}", own, 1)
    server.generate(f"neighbour-{fault}", other, 1)
    return own, other, server.generate(f"victim-{fault}", own, n)


@pytest.mark.parametrize(("fault", "rule"), CASES.items())
def test_a_fault_is_named_and_its_request_is_recomputed(contained, fault, rule):
    before, bystander = len(violations(contained)), prompt(50, 40)
    contained.generate("bystander", bystander, 1)
    own, other, victim = strike(contained, fault)
    action = "failed" if fault == "altered_token" else "recomputed"
    if action == "failed":  # SGLang's own copy of its tokens is wrong
        assert victim.status == 500 and "infersan" in victim.error
    else:
        assert (victim.tokens, victim.error) == (contained.right(own, 12), None)
    for tokens in own, other:
        assert contained.generate("later", tokens, 4).tokens == contained.right(tokens, 4)
    assert contained.generate("bystander", bystander, 1).cached == 39
    (found,) = violations(contained)[before:]
    assert (found["invariant"], found["requests"]) == (rule, [f"victim-{fault}"])
    assert (found["action"], found["tokens_escaped"]) == (action, 0)
    alike = sum(each["action"] == action for each in violations(contained))
    assert scrape(contained.url)[f"containments_total{{{action}}}"] == alike


def streamed(server, name, tokens, n):
    with server.sent(name, tokens, n, stream=True, return_logprob=True) as stream:
        lines = stream.getresponse().read().decode().splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("n", [2, 12], ids=["in-its-last-step", "early"])
def test_a_recomputed_stream_has_each_token_and_logprob_once(contained, n):
    own, name = prompt(6 * n, 60), f"victim-stale_position-stream-{n}"
    chunks, right = streamed(contained, name, own, n), contained.right(own, n)
    assert all(chunk["output_ids"] == right[: len(chunk["output_ids"])] for chunk in chunks)
    assert [each[1] for each in chunks[-1]["meta_info"]["output_token_logprobs"]] == right
    assert violations(contained)[-1]["requests"] == [name]


def test_a_failed_stream_gets_its_sound_tokens_and_then_an_error(contained):
    own = prompt(7, 60)
    chunks = streamed(contained, "victim-altered_token-stream", own, 12)
    assert chunks[-1]["meta_info"]["finish_reason"]["status_code"] == 500
    assert chunks[-1]["output_ids"] == contained.right(own, 1)
    assert len(chunks[-1]["meta_info"]["output_token_logprobs"]) <= 1


def test_a_request_whose_id_begins_with_the_victims_is_spared(contained):
    own, name = prompt(8, 60), "victim-altered_token-short"
    with contained.sent(f"{name}-immune", own, 60) as longer:
        assert contained.generate(name, prompt(9, 60), 12).status == 500
        assert reply(longer).tokens == contained.right(own, 60)


def test_without_containment_the_wrong_tokens_are_counted_and_steps_are_recorded(tmp_path):
    env = {"INFERSAN": "1", "INFERSAN_STALL_SECONDS": "1", **FAULTS}
    with serve(tmp_path, env=env) as server:
        own, _, victim = strike(server, "foreign_hit")
        assert victim.status == 200 and victim.tokens != server.right(own, 12)
        assert eventually(lambda: violations(server)[0]["tokens_escaped"] == 12)
        with server.sent("victim-stuck_step", own, 5):
            assert server.first("step.progress")["requests"] == ["victim-stuck_step"]
    (run,) = read(server.trace)
    records = list(run.records())
    assert next(r for r in records if isinstance(r, Admitted)).request == "warm-foreign_hit"
    step, forward = (next(r for r in records if isinstance(r, kind)) for kind in (Step, Forward))
    assert (step.step, step.phase, step.counts) == (1, "prefill", [60])
    assert (forward.step, forward.path, forward.tokens) == (1, "eager", 60)


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_step_that_its_device_never_ends_is_a_stall(tmp_path, mode):
    env = {"INFERSAN": mode, "INFERSAN_STALL_SECONDS": "1", **FAULTS}
    with serve(tmp_path, env=env) as server, server.sent("victim-stuck_device", SHARED, 5):
        found = server.first("step.progress", 15)
    assert found["requests"] == ["victim-stuck_device"] and "has not ended" in found["message"]


def test_a_request_that_an_idle_scheduler_never_admits_is_a_stall(tmp_path):
    env = {"INFERSAN": "1", "INFERSAN_STALL_SECONDS": "1", **FAULTS}
    with serve(tmp_path, env=env) as server, server.sent("never_admitted", SHARED, 5):
        assert server.first("step.progress")["requests"] == ["never_admitted"]


@pytest.mark.long
def test_a_checker_that_is_killed_under_load_costs_only_coverage(tmp_path):
    with serve(tmp_path, *TIGHT[:1], env={"INFERSAN": "contain", **FAULTS}) as server:
        names = "crowd-0", "crowd-3", "crowd-9"
        with contextlib.ExitStack() as stack:
            sent = {n: stack.enter_context(server.sent(n, CROWD[n], 400)) for n in names}
            assert eventually(lambda: server.report()["checks"].get("device.finite", 0) > 30)
            server.kill_checker()
            replies = {name: reply(connection) for name, connection in sent.items()}
        for name in names:
            assert replies[name].tokens[:60] == server.right(CROWD[name], 60)
            assert (len(replies[name].tokens), replies[name].error) == (400, None)
        later = server.generate("later", CROWD["crowd-9"], 4)
        assert later.cached and later.tokens == server.right(CROWD["crowd-9"], 4)
        assert violations(server) == []
        own, _, victim = strike(server, "foreign_hit")
        assert victim.tokens == server.right(own, 12)
        (found,) = violations(server)
        report = server.report()
    assert (found["invariant"], found["requests"]) == ("kv.identity", ["victim-foreign_hit"])
    assert (found["action"], found["tokens_escaped"]) == ("recomputed", 0)
    assert [gap["invariant"] for gap in particular(report)] == ["checker"]
    (run,) = read(server.trace)
    _, successor = (p for p in run.processes if p.info["role"] == "engine core")
    assert successor.counters["steps"] > 50  # most of them of the requests that were running


@pytest.mark.parametrize("ranks", [[1], [0, 1]], ids=["one-rank", "both"])
def test_ranks_recompute_a_request_alike_and_name_it_once(tmp_path, ranks):
    env = {"INFERSAN": "contain", **FAULTS, **({"LAB_FAULT_RANK": "1"} if ranks == [1] else {})}
    with serve(tmp_path, TP, env=env) as server:
        own, other = prompt(1, 60), prompt(2, 60)
        server.generate("warm", own, 1)
        server.generate("neighbour", other, 1)
        assert server.generate("victim-foreign_hit", own, 12).tokens == server.right(own, 12)
        assert server.generate("later", own, 4).tokens == server.right(own, 4)
        assert eventually(lambda: server.log.read_text().count("kv.identity: request"))
        assert eventually(lambda: violations(server)[0]["ranks"] == ranks)
        server.kill_checker()  # whose successor must not be given the same finding again
        again = server.generate("victim-foreign_hit", other, 100)
        assert (again.error, len(again.tokens)) == (None, 100)
        (found,) = violations(server)
    assert (found["requests"], found["action"]) == (["victim-foreign_hit"], "recomputed")
    assert found["tokens_escaped"] == 0
    assert server.log.read_text().count("kv.identity: request") == 1


def test_an_order_reaches_every_pipeline_stage(tmp_path):
    with serve(tmp_path, "--pp-size=2", env={"INFERSAN": "contain", **FAULTS}) as server:
        own = prompt(1, 60)
        with server.sent("victim-nan_in_cache", own, 400) as victim:
            assert victim.getresponse().status == 500
        later = server.generate("later", own, 4)
        assert (later.tokens, later.cached) == (server.right(own, 4), 0)
        assert [found["invariant"] for found in violations(server)] == ["device.finite"]


def test_a_wrong_value_stops_start_up_though_sglang_swallows_a_plugins_errors(tmp_path):
    with pytest.raises(ServerFailed, match="did you mean contain"):
        serve(tmp_path, env={"INFERSAN": "contian"}).__enter__()


def test_long_ids_are_shortened_and_the_start_up_line_names_the_rules_that_check(tmp_path):
    name = "x" * 30_000
    with serve(tmp_path, env={"INFERSAN": "strict"}) as server:
        for suffix in "ab":
            assert server.generate(name + suffix, SHARED, 12).tokens == server.right(SHARED, 12)
        assert eventually(lambda: server.report()["checks"].get("model.replay"), 30)  # once idle
        report = server.report()
        server.process.terminate()
        assert eventually(lambda: not server.report()["runs"][0]["live"], 60)
    (run,) = read(server.trace)
    admitted = {record.request for record in run.records() if isinstance(record, Admitted)}
    assert admitted >= {shorten(name + "a"), shorten(name + "b")}
    named = re.search("checking (.*); trace", server.log.read_text())[1].split(", ")
    assert sorted(named) == [rule for rule, checks in report["checks"].items() if checks]
    assert run.is_fully_checked and all(process.ended for process in run.processes)


def test_a_rule_that_raises_ends_a_strict_server(tmp_path):
    env = {"INFERSAN": "strict", "LAB_FAULT": "lab.faults.mishaps:broken_identity"}
    with serve(tmp_path, env=env) as server:
        server.generate("first", SHARED, 2)
        with server.sent("hit", SHARED, 2):
            assert eventually(lambda: server.process.exitcode, 90)
    assert "kv.identity" in server.report()["runs"][0]["missed"]
