"""Metrics and health, as another process derives them from trace files."""

import json
import shutil
import socket
import time

import pytest

from infersan import catalog
from infersan.checker.heartbeat import Heartbeat
from infersan.cli import main
from infersan.dashboards.metrics import health, series
from infersan.records import Gap
from infersan.trace import Writer
from infersan.trace.follower import Follower
from infersan.trace.health import HEARTBEAT, STALL
from infersan.trace.pauses import PAUSES
from infersan.trace.process import CAUGHT_UP
from lab.watch import get, scrape, watching
from tests.unit.traces import SMALL, record_run, start, violation


def add(writer, name, number=1):
    writer.counts[writer.counter(name)] += number


def status(follower):
    return health.judge(follower.look()[0]).status


def value(follower, name, **labels):
    (found,) = (v for its, v in series.sample(follower)[f"infersan_{name}"] if its == labels)
    return found


def test_every_counter_starts_at_zero_before_the_folder_exists(tmp_path):
    samples = series.sample(Follower(tmp_path / "later"))
    assert {labels["rule"] for labels, _ in samples["infersan_violations"]} == {*catalog.RULES}
    for metric in series.METRICS:
        if metric.kind == "counter":
            assert {number for _, number in samples[metric.name]} == {0}


def test_processes_are_summed_and_a_violation_counts_once_however_it_was_recorded(tmp_path):
    follower, core, worker = Follower(tmp_path), start(tmp_path), start(tmp_path)
    labels = {"rule": "kv.written", "severity": "corruption"}
    add(core, "checks/kv.written", 2)
    add(worker, "checks/kv.written", 3)
    worker.keep(violation())
    assert value(follower, "violations", **labels) == 1
    add(core, "violations/kv.written/corruption")
    add(core, "actions/failed")
    core.keep(violation(revision=1, action="failed", tokens_escaped=4))
    core.keep(Gap("graph.batch", "why"))
    assert value(follower, "checks", rule="kv.written") == 5
    assert value(follower, "violations", **labels) == 1
    assert value(follower, "containments", action="failed") == 1
    assert value(follower, "tokens_escaped") == 4
    assert value(follower, "not_covered", rule="graph.batch") == 1
    add(core, "violations/kv.written/corruption", 9)  # for which the trace had no room
    assert value(follower, "violations", **labels) == 10


def test_counters_never_fall_when_a_run_ends_or_is_deleted(tmp_path):
    follower, writer = Follower(tmp_path), start(tmp_path)
    add(writer, "steps", 7)
    assert (value(follower, "steps"), value(follower, "processes")) == (7, 1)
    add(writer, "steps")
    writer.close()
    assert (value(follower, "steps"), value(follower, "processes")) == (8, 0)
    shutil.rmtree(tmp_path / "run")
    assert value(follower, "steps") == value(follower, "steps") == 8


def test_runs_that_ended_earlier_count_only_when_asked_for(tmp_path):
    record_run(tmp_path, violation())
    (tmp_path / "junk.infersan").write_bytes(b"not a trace")
    assert value(Follower(tmp_path), "steps") == 0
    assert value(Follower(tmp_path, past=True), "steps") == 10


@pytest.mark.parametrize("recovery", [{"mark": 2, "busy": True}, {"mark": 1, "busy": False}])
def test_a_stall_lasts_until_a_step_ends_or_no_work_is_left(tmp_path, recovery):
    follower, writer = Follower(tmp_path), start(tmp_path)
    pulse = Heartbeat(writer, 120, engine=0)
    pulse.beat(1, busy=True)
    assert status(follower) == "ok"
    writer.counts[writer.counter(STALL)] = time.time_ns()
    pulse.beat(1, busy=True)
    assert (status(follower), value(follower, "stalled")) == ("stalled", 1)
    pulse.beat(**recovery)
    assert (status(follower), value(follower, "stalled")) == ("ok", 0)


def test_silence_is_a_frozen_process_unless_its_watchdog_was_stopped(tmp_path):
    follower, writer = Follower(tmp_path), start(tmp_path)
    pulse = Heartbeat(writer, 120, engine=0)
    # A day ago: seconds in which this machine was paused do not count as silence.
    writer.counts[writer.counter(HEARTBEAT)] -= 86400 * 10**9
    assert status(follower) == "frozen"
    pulse.stop()
    assert status(follower) == "ok"


def test_a_server_is_down_without_its_engine_though_a_worker_lingers(tmp_path):
    follower = Follower(tmp_path)
    assert status(follower) == "down"
    core, worker = start(tmp_path), start(tmp_path)
    Heartbeat(core, 120, engine=0)
    Heartbeat(worker, 120)
    assert status(follower) == "ok"
    core.close()
    assert status(follower) == "down"


@pytest.mark.parametrize(
    ("checker", "silence", "expected"),
    [
        ("running", 5, "frozen"),
        ("frozen", 5, "ok"),
        ("frozen", 86400, "frozen"),
        ("dead", 5, "ok"),
        ("dead", 86400, "down"),
        ("starting", 5, "ok"),
        ("replaced", 86400, "ok"),
        ("ended with its engine", 0, "down"),
    ],
)
def test_a_silent_checker_is_no_silent_server(tmp_path, monkeypatch, checker, silence, expected):
    # On a busy host the test's own delays would count as silence, and its pauses against it.
    began = time.time_ns()
    monkeypatch.setattr(PAUSES, "awake_since", lambda moment: max(0, began - moment) / 1e9)

    def file():
        writer = Writer(tmp_path, "run", {"checker": 1, "journal": "of one process"}, SMALL)
        add(writer, CAUGHT_UP, began - silence * 10**9 * (checker == "frozen"))
        return writer

    Heartbeat(first := file(), 1, engine=0)
    first.counts[first.counter(HEARTBEAT)] = began - silence * 10**9
    if checker not in ("running", "frozen"):
        first.close()
    if checker in ("starting", "replaced", "ended with its engine"):
        second = file()
    if checker == "replaced":
        Heartbeat(second, 1, engine=0)
    elif checker == "ended with its engine":
        add(second, HEARTBEAT, 0)
        second.close()
    assert status(Follower(tmp_path)) == expected


def test_the_command_prints_each_violation_once_and_as_text(tmp_path):
    hostile = "\x1b[2J<b>\n"
    with watching(tmp_path / "traces") as watch:
        assert watch.health() == (503, "down")
        writer = start(tmp_path / "traces")
        writer.keep(violation(revision=1, requests=[hostile]))
        assert watch.health() == (200, "ok")
        assert scrape(watch.url)["violations_total{kv.written,corruption}"] == 1
        assert "<b>" not in get(f"{watch.url}/metrics")[1]
        assert 'id="kv.written"' in get(f"{watch.url}/infersan/runbook")[1]
        assert get(f"{watch.url}/elsewhere")[0] == 404
        writer.keep(violation(revision=2, requests=[hostile]))
        code, output = watch.stop()
    assert (code, output.count("kv.written")) == (0, 1)
    assert r"\x1b[2J<b>\n" in output and "\x1b" not in output


def test_the_command_prints_past_runs_as_json_lines(tmp_path):
    record_run(tmp_path, violation("a"), violation("b"))
    with watching(tmp_path, "--all", "--json") as watch:
        _, output = watch.stop()
    assert [json.loads(line)["id"] for line in output.splitlines()] == ["a", "b"]


def test_the_command_names_a_damaged_trace_once_and_prints_what_is_left(tmp_path):
    path = record_run(tmp_path, violation())
    path.write_bytes(path.read_bytes()[:-1])
    with watching(tmp_path, "--all") as watch:
        assert any("truncated" in line for line in watch.process.stderr)
        watch.process.terminate()
        assert "truncated" not in watch.process.stderr.read()
        assert "kv.written" in watch.process.stdout.read()


def test_bad_usage_names_its_cause(tmp_path, capsys):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            ([tmp_path / "file"], "Not a directory"),
            ([tmp_path, "--listen", "host:99999"], "HOST:PORT"),
            ([tmp_path, "--listen", taken.getsockname()[1]], "in use"),
        ):
            assert main(["watch", *map(str, arguments)]) == 2
            assert cause in capsys.readouterr().err
