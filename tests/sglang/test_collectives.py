"""Collectives of real SGLang on two ranks over gloo: the culprit is named, and nobody else."""

import re
import time
from collections import Counter

from infersan.records import Collective
from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang.server import TP, serve

LIMIT = 2
SLACK = 3  # for a loaded machine, on top of the promised two seconds
ON = {
    "INFERSAN": "1",
    "INFERSAN_STALL_SECONDS": str(LIMIT),
    "LAB_FAULT": "lab.sglang.faults.collectives:install",
}
TOKENS = prompt(1, 100)


def is_right(server, name, tokens=TOKENS):
    return server.generate(name, tokens, 6).tokens == server.right(tokens, 6)


def delay(server, name, violation):
    struck = re.search(rf"{name} at (\d+)", server.log.read_text())
    return (violation["time"] - int(struck[1])) / 1e9


def calls_of_steps(server):
    records = (record for run in read(server.trace) for record in run.records())
    calls = (record for record in records if isinstance(record, Collective))
    return Counter((c.rank, c.step, c.phase, c.op) for c in calls if c.group == "tp:0")


def test_traffic_and_idleness_are_silent_and_leave_the_steps_on_record(tmp_path):
    with serve(tmp_path, TP, env={**ON, "INFERSAN_DEEP": "1"}) as server:
        assert is_right(server, "first")
        time.sleep(LIMIT + 2)
        assert is_right(server, "second", prompt(2, 40))
        report, calls = server.report(), calls_of_steps(server)
    assert (report["violations"], report["internal_errors"]) == ([], 0)
    for rule in ("sequence", "stall", "agreement"):
        assert report["checks"][f"collective.{rule}"]
    for rank in (0, 1):  # the embedding's, and two in each of two layers
        assert calls[rank, 1, "prefill", "all_reduce"] == 5
        assert calls[rank, 2, "decode", "all_gather"] == 1


def test_a_wait_for_a_rank_in_deep_gemms_compiler_is_no_stall_and_one_for_a_slow_rank_is(tmp_path):
    with serve(tmp_path, TP, env={**ON, "LAB_FAULT_SECONDS": str(LIMIT + 3)}) as server:
        assert is_right(server, "victim-cold_gemm")
        assert "cold_gemm" in server.log.read_text() and server.report()["violations"] == []
        assert is_right(server, "victim-slow", prompt(2, 40))
        found = {violation["invariant"] for violation in server.report()["violations"]}
    assert found == {"step.progress", "collective.stall"}


def test_a_skipped_all_reduce_names_the_rank_and_the_request(tmp_path):
    name = "victim-skipped-decoding"
    with serve(tmp_path, TP, env=ON) as server:
        assert is_right(server, "before")  # of two ranks, history tells which is right
        with server.sent(name, prompt(2, 100), 6):
            divergence = server.first("collective.sequence")
            stall = server.first("collective.stall")
    assert "skipped" in stall["message"]
    for violation in (divergence, stall):
        assert (violation["ranks"], violation["requests"]) == ([1], [name])
        assert delay(server, name, violation) < LIMIT + 2 + SLACK


def test_a_mis_sized_all_reduce_is_named_though_gloo_ends_a_rank_over_it(tmp_path):
    name = "victim-mis_sized"
    with serve(tmp_path, TP, env=ON) as server:
        assert is_right(server, "before")
        with server.sent(name, prompt(2, 100), 6):
            violation = server.first("collective.sequence")
    assert (violation["ranks"], violation["requests"]) == ([1], [name])
    assert "100" in violation["expected"] and "101" in violation["actual"]
    assert delay(server, name, violation) < LIMIT + 2 + SLACK


def test_a_partial_sum_is_recomputed_and_leaves_nothing_in_the_cache(tmp_path):
    name = "victim-partial_sum"
    with serve(tmp_path, TP, env={**ON, "INFERSAN": "contain", "INFERSAN_DEEP": "1"}) as server:
        assert server.generate(name, TOKENS, 8).tokens == server.right(TOKENS, 8)
        assert is_right(server, "same-prompt")
        assert is_right(server, "other", prompt(2, 40))
        [violation], calls = server.report()["violations"], calls_of_steps(server)
    assert violation["invariant"] == "collective.agreement"
    assert (violation["ranks"], violation["requests"]) == ([1], [name])
    assert (violation["action"], violation["tokens_escaped"]) == ("recomputed", 0)
    last = [max(step for its, step, *_ in calls if its == rank) for rank in (0, 1)]
    assert last[0] == last[1]
