"""What `infersan report` makes of runs that were not fully checked, old, or still counting."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from infersan import ids
from infersan.checker.heartbeat import Heartbeat
from infersan.cli import main
from infersan.cli.times import moment
from infersan.dashboards.text import as_json, describe
from infersan.instrument.recorder import Recorder
from infersan.records import Duty, Gap, InternalError
from infersan.settings import Mode, Settings
from infersan.trace import health
from infersan.trace.reader import read
from lab.watch import watching
from tests.unit.traces import record_run, start, violation

DUTY = Duty("device.slots", "steps", 4)


@pytest.fixture
def report(tmp_path, capsys):
    def report(*flags):
        code = main(["report", str(tmp_path), "--json", *flags])
        return code, json.loads(capsys.readouterr().out or "{}")

    return report


@pytest.fixture
def recorder(tmp_path):
    settings = Settings(Mode.REPORT, tmp_path, skip=frozenset(["kv.identity"]), max_bytes=1 << 20)
    recorder = Recorder(settings, "run", {}, logging.getLogger("test"))
    recorder.add("checks/kv.written")
    assert recorder.sync()
    yield recorder
    recorder.close()


@pytest.mark.parametrize(
    ("kept", "code"),
    [
        ([InternalError(1, "the rule kv.identity", "KeyError at a.py:1")], 3),
        ([Gap("kv.identity", "no hook", missed=True)], 3),
        ([Gap("kv.identity", "this mode")], 0),
        ([DUTY], 3),
        ([DUTY, Gap("device.slots", "this mode")], 0),
        ([Duty("device.slots", "steps", 11)], 0),
        ([Duty("kv.written", "steps", 4), Duty("graph.batch", "paths/full", 2)], 0),
        ([Duty("weights.restored")], 0),
    ],
)
def test_only_what_was_meant_to_run_fails_a_run(tmp_path, report, kept, code):
    record_run(tmp_path, *kept, run="first")
    record_run(tmp_path, run="second", counters={"steps": 9, "checks/device.slots": 9})
    assert report()[0] == code
    assert report("--run", "second")[0] == report("--run", "latest")[0] == 0
    assert report("--run", "first")[0] == code
    assert report("--run", "third")[0] == 3


def test_a_missing_hook_is_a_failure_only_for_a_rule_that_is_needed(recorder, report):
    recorder.unhooked(["transfer.order", "kv.identity", "step.inputs"], "it was renamed")
    recorder.expect(["kv.identity", "kv.written"])
    code, found = report()
    assert (code, "Coverage has 3 gaps." in found["verdict"]) == (0, True)
    recorder.expect(["step.inputs"])
    code, found = report()
    assert (code, found["runs"][0]["missed"]) == (3, ["step.inputs"])
    assert len(found["not_covered"]) == 3


@pytest.mark.parametrize(
    ("act", "code"),
    [
        ("m.not_covered(['kv.written'], 'a mode')", 0),
        ("m.missed(['containment'], 'its self-test failed')", 1),
        ("m.expect(['kv.written'], 'steps', 1); m.add('steps'); time.sleep(50); os._exit(0)", 1),
    ],
)
def test_strict_stops_for_a_failure_and_not_for_a_gap(tmp_path, act, code):
    program = (
        "import logging, os, time; from infersan import settings;"
        "from infersan.instrument.recorder import Recorder;"
        f"m = Recorder(settings.read(), 'run', {{}}, logging.getLogger()); m.open('worker'); {act}"
    )
    env = os.environ | {"INFERSAN": "strict", "INFERSAN_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, cwd=Path(__file__).parents[2])
    assert done.returncode == code


def test_an_old_run_neither_vouches_for_a_new_server_nor_condemns_it(tmp_path, report):
    record_run(tmp_path, run="clean")
    record_run(tmp_path, violation(time=time.time_ns()), run="bad")
    began = str(time.time())
    code, found = report("--since", began)
    assert (code, found["runs"], found["newest_run"]["id"]) == (3, [], "bad")
    assert "The newest run started" in found["verdict"]
    record_run(tmp_path, run="new")
    assert [report(flag, began)[0] for flag in ("--since", "--until")] == [0, 1]
    assert report("--since", "10m")[0] == 1
    assert report("--since", "soon")[0] == report("--since", "1m", "--until", "2m")[0] == 2


def test_a_long_run_counts_for_the_work_and_the_violations_in_the_span(tmp_path, report):
    writer, now = start(tmp_path), time.time_ns()
    for name, value in {"checks/kv.written": 1, "violations": 1, health.PROGRESS: now}.items():
        writer.counts[writer.counter(name)] = value
    writer.keep(violation("early", time=now))
    since = str(now // 10**9 + 60)
    assert report("--since", since)[0] == 3
    writer.counts[writer.counter(health.PROGRESS)] = later = now + 120 * 10**9
    assert report("--since", since)[0] == 0
    writer.keep(violation("late", time=later))
    assert [each["id"] for each in report("--since", since)[1]["violations"]] == ["late"]


def test_times_are_taken_as_people_type_them():
    noon = datetime(2026, 1, 31, 12, tzinfo=timezone.utc).timestamp()
    for text in (
        *("2026-01-31T12:00:00Z", "2026-01-31 12:00 UTC", "2026-01-31T14:00:00+0200"),
        *(f"{noon:.0f}", f"@{noon:.0f}", f" '{noon:.0f}000' ", f"{noon:.0f}000000000"),
    ):
        assert moment("--since", text) == noon * 1e9
    for text in ("90m", "1h30m", "1.5 hours ago", "now-90m", "5400S"):
        before = time.time()
        assert before - 1 < moment("--since", text) / 1e9 + 5400 < time.time() + 1
    day = moment("--until", "2026-01-31", is_end=True) - moment("--since", "2026-01-31")
    assert round(day / 1e9) == 86400


def test_a_count_that_is_not_final_is_never_stated_as_one():
    counting = violation(counting=True, tokens_escaped=1)
    assert (as_json(counting)["tokens_escaped"], as_json(counting)["tokens_escaped_so_far"]) == (
        None,
        1,
    )
    assert "at least 1 suspect token" in describe(counting)
    assert as_json(violation(counting=True, action="failed"))["tokens_escaped"] == 0


def test_long_ids_stay_apart_and_do_not_push_out_the_diagnosis():
    one, other = (ids.shorten("x" * 30_000 + end) for end in "a\ud800")
    assert one != other and one[:64] == "x" * 64 and ids.shorten(one) == one
    names = [f"{i}" * ids.LONGEST for i in range(3)]
    message = ", ".join(f'"{name}"' for name in names) + " read a freed block"
    assert "read a freed block" in describe(violation(requests=names, message=message))


def test_a_pause_of_the_whole_machine_is_no_stall(tmp_path):
    pulse = Heartbeat(writer := start(tmp_path), 3, engine=0)
    with watching(tmp_path) as watch:
        pulse.beat(1, busy=True)
        assert watch.health() == (200, "ok")
        watch.process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        watch.process.send_signal(signal.SIGCONT)
        assert watch.health() == (200, "ok")
        assert read(tmp_path)[0].live and writer
        watch.wait_for("frozen")  # since this engine does not wake


def test_a_clock_that_is_set_back_does_not_prolong_a_stall(tmp_path, monkeypatch):
    pulse = Heartbeat(writer := start(tmp_path), 120, engine=0)
    writer.counts[writer.counter(health.STALL)] = time.time_ns()
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() - 3600 * 10**9)
    for mark, state in ((0, "stalled"), (1, "ok")):
        pulse.beat(mark, busy=True)
        assert health.of_run(read(tmp_path)[0])[0].state == state
