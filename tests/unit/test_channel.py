"""A real recorder and its real checker process, with made-up events in place of an engine."""

import contextlib
import enum
import fcntl
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
import types
import typing
from array import array
from collections import abc
from pathlib import Path

import msgspec
import numpy as np
import pytest

from infersan import events
from infersan.dashboards.metrics import health, series
from infersan.events import (
    BatchUpdate,
    Event,
    NewRequest,
    Origin,
    Poll,
    Prepared,
    Ran,
    Schedule,
    Slot,
    StepHeader,
    WorkerSchedule,
    transfers,
)
from infersan.events import channel as shared
from infersan.events.channel import RING_BYTES, USUAL_BYTES
from infersan.events.process import Gaps
from infersan.events.reports import RankReport
from infersan.instrument.links import WorkerLink
from infersan.instrument.watchdog import Watchdog
from infersan.records import Admitted
from infersan.trace.follower import Follower
from infersan.trace.reader import read
from tests.unit import server as servers
from tests.unit.damage import command
from tests.unit.server import WAIT, Server, checker_of, freeze, status, until
from tests.unit.test_ledger_restart import admit

ROOT = Path(__file__).parents[2]
SLACK = 1.0  # seconds that a busy host may add to a bound
MODES = "report", "contain", "strict"


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **settings):
            recorder = servers.start(tmp_path, *arguments, **settings)
            stack.callback(recorder.close)
            return recorder

        yield start


@contextlib.contextmanager
def program(*arguments, **env):
    line = [sys.executable, "-m", "tests.unit.server", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=ROOT, env=os.environ | env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def hear(process):
    return types.SimpleNamespace(**json.loads(process.stdout.readline()))


def the_run(folder):
    (run,) = read(folder)
    assert not run.errors
    return run


def reasons(run):
    return [gap.reason for gap in run.gaps if gap.invariant == "checker" and gap.missed]


def decode(name, start):
    return Schedule([name], [start], [None], {name: 1}, {}, None)


def example(kind, text):
    """A value of this type, with every field filled."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return example(arguments[0], text)
    if origin is typing.Literal:
        return arguments[-1]
    if origin is tuple:
        return tuple(example(each, text) for each in arguments if each is not ...)
    if origin in (dict, abc.Mapping):
        return {example(arguments[0], text): example(arguments[1], text)}
    if origin in (set, frozenset):
        return origin([example(arguments[0], text)])
    if origin:
        return [example(arguments[0], text)]
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct | tuple):
        hints = typing.get_type_hints(kind)
        names = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", ())
        return kind(**{name: example(hints[name], text) for name in names})
    plain = {int: 2**40, float: 0.5, bool: True, str: text, bytes: b"\0\xff", typing.Any: [1]}
    return array("i", [-1, 7]) if kind is array else plain[kind]


def through_the_ring(event):
    try:
        return DECODE(shared.encode((1, 2, 3, event)), False)[3]
    except UnicodeEncodeError:
        return DECODE(shared.pickled((1, 2, 3, event)), True)[3]


DECODE = shared.decoder()
KINDS = Event.__subclasses__()


def test_every_event_has_a_name_of_its_own_and_is_known_to_the_decoder():
    assert len({kind.__struct_config__.tag for kind in KINDS}) == len(KINDS) > 40
    assert not [kind for kind in KINDS if kind.__subclasses__()]
    assert all(kind.__module__.startswith(events.__name__) for kind in KINDS)


@pytest.mark.parametrize("text", ["é", "\ud800"], ids=["text", "surrogate"])
def test_every_event_arrives_as_it_was_sent(text):
    for kind in KINDS:
        assert through_the_ring(event := example(kind, text)) == event


@pytest.mark.parametrize("text", ["é", "\ud800"], ids=["text", "surrogate"])
def test_the_engines_own_types_arrive_as_plain_data(text):
    """Or the checker would have to import the engine."""
    reason = enum.IntEnum("Reason", ["STOP"]).STOP
    sent = events.Delivered(np.int64(4), [(text, [5], reason)])
    assert repr(through_the_ring(sent)) == repr(events.Delivered(4, [(text, [5], 1)]))
    sent = events.collectives.Fingerprint(text, "", 0.0, np.eye(2, dtype="float32"))
    sampled = events.reports.Sampled(1, [], [], [RankReport(0, sketches=[sent])])
    result = through_the_ring(sampled).reports[0].sketches[0].result
    assert result.dtype == "float32" and result.tolist() == [[1, 0], [0, 1]]


def test_the_ring_wraps_at_every_distance_from_its_end_and_loses_nothing(start, tmp_path):
    server, draw = Server(recorder := start(wait=5, max_bytes=1 << 20)), random.Random(0)
    worker, channel, sent = WorkerLink(recorder, 0, 0, []), recorder.channel, 0

    def send(padding):
        nonlocal sent
        before, sent = channel.written, sent + 1
        worker.send(Ran("warmup", "eager", 1, 1, 1, 1, "x" * padding))
        return channel.written - before - padding

    for spare in range(-1, 7):
        assert recorder.sync()
        while (left := USUAL_BYTES - channel.written % RING_BYTES) > 3 << 20:
            overhead = send(draw.randrange(1 << 19, 1 << 21) | 1)
            send(draw.randrange(300))
            server.serve(1)
            assert sent % 16 or recorder.sync()
        assert recorder.sync()
        send(left - overhead - spare)
        send(1 << 16)
        server.serve(1)
    assert recorder.sync()
    counters = (run := the_run(tmp_path)).counters
    assert channel.written > 8 * RING_BYTES and counters["runs/warmup"] == sent
    assert counters["checks/kv.written"] > server.steps and run.violations == reasons(run) == []


def test_a_backlog_may_fill_the_ring_to_its_real_end(start, tmp_path):
    recorder, piece = start(wait=30), "x" * (RING_BYTES // 3 - 100)
    worker = WorkerLink(recorder, 0, 0, [])
    for _ in range(5):
        worker.send(Gaps([], piece, False))
        assert recorder.sync()
    assert recorder.channel.written > RING_BYTES and reasons(the_run(tmp_path)) == []


def test_an_event_larger_than_the_ring_costs_a_gap_that_says_so(start, tmp_path):
    server = Server(recorder := start())
    server.serve(20)
    server.step(admit("huge", range(RING_BYTES // 4), 0, []), [[]])
    assert recorder.sync()
    server.serve(100)
    victim = server.free_a_block_in_use()
    run = the_run(tmp_path)
    assert [each.requests for each in run.violations] == [[victim]]
    assert ["too large" in reason for reason in reasons(run)] == [True]
    admitted = [record.sequence for record in run.records() if isinstance(record, Admitted)]
    assert len(set(admitted)) == len(admitted)  # the viewer names the rows of both by these


def test_a_request_whose_id_has_a_lone_surrogate_is_checked_and_contained(start, tmp_path):
    server, name = Server(recorder := start("contain", wait=10)), "a\ud800"
    assert recorder.sync()
    server.step(admit(name, range(5), 4, [1, 2]), [[9]])
    assert server.done == [("recompute", name)]
    run = the_run(tmp_path)
    assert [(v.invariant, v.action) for v in run.violations] == [("kv.written", "recomputed")]
    assert run.is_fully_checked and command("report", tmp_path)[0] == 1


def test_a_checker_starts_in_a_process_that_has_many_files_open(start, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with contextlib.ExitStack() as stack:
        for _ in range(1024):
            stack.enter_context(Path(os.devnull).open())
        recorder = start()
    assert recorder.sync()
    time.sleep(0.2)
    assert recorder.sync() and recorder.channel.restarts == 0


@pytest.fixture(scope="module")
def battered(tmp_path_factory):
    """By mode. They run side by side, since they mostly wait."""
    with contextlib.ExitStack() as stack:
        folders = {mode: tmp_path_factory.mktemp(mode) for mode in MODES}
        yield {m: (f, stack.enter_context(program("mishaps", f, m))) for m, f in folders.items()}


@pytest.mark.parametrize("mode", MODES)
def test_a_checker_that_is_killed_frozen_or_starved_costs_only_coverage(battered, mode):
    folder, process = battered[mode]
    for _ in range(3):
        seen = hear(process)
        assert seen.new != seen.old and not status(seen.old)
        # Each of a step's two gates may wait for 2 ms beyond the budget.
        bound = (WAIT + 0.1 * seen.seconds + 0.004 * len(seen.times)) * (mode != "report")
        assert sum(seen.times) < bound + SLACK / 2 and max(seen.times) < WAIT + SLACK / 2
    run = the_run(folder)
    causes = zip(("died", "stopped answering", "too far behind"), reasons(run), strict=True)
    assert all(cause in reason for cause, reason in causes)
    assert all(each.counters["checks/kv.written"] for each in run.processes[1:])
    code, said = command("report", folder)[:2]
    assert code == 3 and "a checker was replaced 3 times" in said and not run.violations
    (summary,) = json.loads(command("report", folder, "--json")[1])["runs"]
    assert [len(each["earlier_files"]) for each in summary["processes"]] == [3]
    assert series.sample(Follower(folder))["infersan_checker_restarts"] == [({}, 3)]

    print(file=process.stdin, flush=True)
    assert process.wait(30) == (mode == "strict")
    (violation,) = the_run(folder).violations
    assert violation.invariant == "kv.ownership"
    if mode != "strict":
        assert violation.requests == [hear(process).victim]
        assert ("mend_pool" in hear(process).done) == (mode == "contain")


@pytest.mark.parametrize(("sent", "action"), [([9], "fail"), ([], "recompute")])
def test_a_finding_that_misses_its_gate_is_contained_at_a_later_one(start, tmp_path, sent, action):
    server = Server(recorder := start("contain", wait=0.5))
    freeze(pid := checker_of(recorder))
    schedule = admit("a", range(7), 4, [1, 2])
    schedule.counts["a"] -= not sent  # then it is a chunk of the prompt
    server.step(schedule, [sent])
    os.kill(pid, signal.SIGCONT)
    assert recorder.sync()
    (before,) = the_run(tmp_path).violations
    assert (before.action, server.done) == ("reported", [])
    until(lambda: server.link.pass_gate() or server.done)
    assert recorder.sync()
    (after,) = the_run(tmp_path).violations
    assert server.done == [(action, "a")] and after.action.startswith(action)
    assert (after.id, after.tokens_escaped) == (before.id, len(sent))
    assert after.revision > before.revision
    assert series.sample(Follower(tmp_path))["infersan_late_findings"] == [({}, 1)]


def test_the_hooks_are_mailed_a_load_that_a_rank_will_never_report(start):
    server = Server(recorder := start())
    source = recorder.declare(transfers.NewConnector(server.link.source, 2, 2))
    inputs = transfers.Inputs(Origin("a", None, None), array("i", range(9)))
    for event in (
        transfers.Match("a", inputs, 0, 8, True, "Store", "", None, False),
        transfers.Allocated(transfers.LoadOrder("a", True, ([1, 2],), 7, [1, 2]), 0, 8),
        transfers.TransfersEnded(["a"], [], True),
    ):
        recorder.channel.send(source, event)
    assert recorder.sync()
    assert recorder.channel.take(server.link.source) == [transfers.Unreported(7)]


def holding(*blocks):
    return {0: Slot([array("i", blocks)], {})}


class Replica:
    """A scheduler and a worker, each with a checker of its own. Request "a" has its prompt."""

    def __init__(self, core, worker):
        self.server, self.worker = Server(core), WorkerLink(worker, 0, 0, [])
        self.prefix = self.server.link.identity.replica
        self.server.step(admit("a", range(2), 0, [1, 2]), [[9]])
        header = StepHeader(self.server.link.identity, 1, {"a": "a"})
        new = [NewRequest("a", 0, ([1, 2],), {})]
        self.worker.send(WorkerSchedule(header, [], [], [], new, {"a": 2}, {}, []))

    def prepare(self, step, *, length):
        header = StepHeader(self.server.link.identity, step)
        self.worker.send(WorkerSchedule(header, ["a"], [step], [None], [], {"a": 1}, {}, []))
        self.worker.send(
            Prepared(["a"], [step], [1], [length], [0], holding(1, 2), [(4, 1)], False)
        )

    def reports(self):
        return [RankReport(0, until(lambda: self.worker.findings(self.worker.channel.written)))]

    def violation(self, folder):
        (found,) = (v for v in the_run(folder).violations if v.id.startswith(self.prefix))
        return found


@pytest.mark.parametrize("mode", ["report", "contain"])
def test_a_workers_finding_is_the_same_violation_whenever_it_comes(start, tmp_path, mode):
    core, worker, found = start(mode, wait=10), start(mode, wait=10), {}
    assert core.sync() and worker.sync()
    for when in ("on time", "late", "after its request"):
        replica = Replica(core, worker)
        replica.prepare(2, length=7)
        reports = replica.reports()
        replica.server.step(decode("a", 2), [[9]], reports if when == "on time" else None)
        if when == "late":
            replica.server.step(decode("a", 3), [[9]], reports)
        elif when != "on time":
            update = BatchUpdate(["a"], (), [], {})
            replica.server.step(Schedule([], [], [], {}, {}, None, update), [], reports)
        found[when] = violation = replica.violation(tmp_path)
        facts = violation.id.removeprefix(replica.prefix), violation.step, violation.requests
        assert facts == ("-2-step.inputs", 2, ["a"]) and violation.revision > 0
    actions = ["recomputed", "failed", "reported"] if mode == "contain" else ["reported"] * 3
    assert [each.action for each in found.values()] == actions
    assert found["after its request"].tokens_escaped == 1
    assert the_run(tmp_path).counters["violations"] == 3


def test_a_workers_finding_that_no_output_carries_is_still_announced(start, caplog):
    replica = Replica(start(), worker := start())
    replica.prepare(2, length=7)
    assert worker.sync()
    # The next step's finding is made after the first is taken, and before the checker hears so.
    send, replica.worker.send = replica.worker.send, (held := []).append
    replica.reports()
    replica.worker.send = send
    new = [NewRequest("b", 0, ([3],), {})]
    header = StepHeader(replica.server.link.identity, 3, {"b": "b"})
    send(WorkerSchedule(header, [], [], [], new, {"b": 2}, {}, []))
    send(Prepared(["b"], [0], [2], [7], [0], holding(3), [(4, 1)], False))
    send(*held)
    worker.close()
    assert ("(step 2" in caplog.text, caplog.text.count("(step 3")) == (False, 1)


ENDINGS = "exits", "killed", "forked and killed", "frozen and killed", "slow and killed"


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folders = {how: tmp_path_factory.mktemp("ended") for how in ENDINGS}
        yield {h: (f, stack.enter_context(program("ending", f, h))) for h, f in folders.items()}


@pytest.mark.parametrize("how", ENDINGS)
def test_a_checker_ends_with_its_process_and_leaves_a_closed_trace(ended, how):
    folder, process = ended[how]
    seen = hear(process)
    try:
        assert process.wait(30) == (-signal.SIGKILL if "killed" in how else 0)
        until(lambda: not status(seen.checker), 8)
    finally:
        if status(seen.checker):
            os.kill(seen.checker, signal.SIGKILL)
    assert bool(status(seen.child)) == ("forked" in how)
    (file,) = (run := the_run(folder)).processes
    assert file.ended and not file.live and file.path.stat().st_size < 1 << 20
    assert (run.is_fully_checked, run.problems) == ("slow" not in how, [])
    if "slow" in how:
        assert "a checker fell behind or was killed" in command("report", folder)[1]
    else:
        assert max(getattr(record, "step", 0) for record in run.records()) == 50


def test_a_checker_that_is_killed_with_its_engine_leaves_a_gap(tmp_path):
    with program("ending", tmp_path, "frozen and killed together") as process:
        seen = hear(process)
        assert process.wait(30) == -signal.SIGKILL
    until(lambda: not status(seen.checker) and not the_run(tmp_path).live)
    assert ["never closed its trace" in reason for reason in reasons(the_run(tmp_path))] == [True]
    code, said = command("report", tmp_path)[:2]
    assert code == 3 and "was killed, so the last moments were not checked" in said


def test_a_checker_that_is_given_up_leaves_a_gap_even_if_none_follows(start, tmp_path):
    pid = checker_of(recorder := start())
    recorder.channel._spawn = lambda: os.close(-1)  # an OSError, as when no process can be made
    recorder.channel.replace("it had fallen too far behind")
    until(lambda: not status(pid))
    assert reasons(the_run(tmp_path)) == ["it was given up, and no other has taken its place"]


def test_a_trace_that_is_closed_under_its_reader_has_no_gap(start, tmp_path):
    checker_of(recorder := start())
    follower = Follower(tmp_path)
    assert follower.look()[0][0].live  # it now holds the file that closing replaces
    recorder.close()
    until(lambda: not follower.look()[0][0].live)
    assert follower.look()[0][0].is_fully_checked


def test_a_checker_that_dies_just_before_its_process_leaves_a_gap(start, tmp_path):
    server = Server(recorder := start())
    freeze(pid := checker_of(recorder))
    server.serve(5)
    recorder.channel._is_closed = True  # the first thing that closing does
    os.kill(pid, signal.SIGKILL)
    recorder.close()
    until(lambda: reasons(the_run(tmp_path)), 10)


def test_a_checker_that_missed_a_gate_is_waited_for_at_the_end(start, tmp_path):
    server = Server(recorder := start("contain", wait=0.001))
    freeze(pid := checker_of(recorder))
    server.serve(300)
    server.free_a_block_in_use()
    with subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -CONT {pid}"]):
        assert recorder.sync()
    assert len(read(tmp_path, patience=0)[0].violations) == 1


class Idle:
    """A scheduler's queues."""

    thread, workers = 0, ()
    has_work = bool
    census = tuple

    def poll(self, elapsed, limit):
        return Poll(elapsed, limit, 0, 0, 0, {}, inside_step=False, has_room=True)


def test_an_idle_checker_sleeps_and_its_death_is_not_the_servers(start, tmp_path):
    server = Server(recorder := start("contain"))
    watchdog = Watchdog(recorder, server.link, Idle())
    pid, follower = checker_of(recorder), Follower(tmp_path)

    def verdict():
        return health.judge(follower.look()[0]).status

    def seconds():
        return sum(map(int, status(pid)[11:13])) / os.sysconf("SC_CLK_TCK")

    time.sleep(0.2)
    before = seconds()
    time.sleep(1)
    assert seconds() - before <= 0.02
    os.kill(pid, signal.SIGKILL)
    while not (recorder.channel.restarts and recorder.channel.is_up):
        assert verdict() == "ok"
        time.sleep(0.02)
    assert verdict() == "ok"
    recorder.close()
    watchdog.stop()
    assert verdict() == "down"


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 0), os.unlink])
def test_a_trace_that_is_truncated_or_deleted_harms_neither_process(start, tmp_path, harm):
    server = Server(recorder := start())
    pid = checker_of(recorder)
    server.serve(50)
    harm(the_run(tmp_path).processes[0].path)
    server.serve(50)
    victim = server.free_a_block_in_use()
    assert recorder.sync() and status(pid) and recorder.channel.restarts == 0
    run = the_run(tmp_path)
    assert [each.requests for each in run.violations] == [[victim]]
    assert [gap.invariant for gap in run.gaps] == ["trace"]


# Whichever process touches the folder then opens a pipe that nobody writes.
HANG = """
import os, sys
def hang(event, arguments):
    if event in ("open", "os.mkdir", "os.scandir") and str(arguments[0]).startswith({folder!r}):
        with open({pids!r}, "a") as file:
            print(os.getpid(), file=file)
        open({pipe!r})
sys.addaudithook(hang)
"""


def test_a_folder_that_hangs_or_is_locked_delays_a_process_only_within_bounds(start, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (folder := tmp_path / "hung" / "run").mkdir(parents=True)
    names = {"folder": str(folder.parent), "pids": str(tmp_path / "pids"), "pipe": str(pipe)}
    (tmp_path / "sitecustomize.py").write_text(HANG.format(**names))
    with program("hung", folder.parent, 1, PYTHONPATH=str(tmp_path)) as process:
        seen, began = hear(process), time.monotonic()
        assert not seen.is_answered and seen.start_up < 1 + SLACK and seen.serving < WAIT + SLACK
        # One wait for the folder, and one for the checker's end.
        assert process.wait(30) == 0 and time.monotonic() - began < 1 + 2 + SLACK
    pids = (tmp_path / "pids").read_text().split()

    # Meanwhile: the folder's lock holds a checker up for longer than a running one may be silent.
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(tmp_path, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        recorder = start("contain")
        assert recorder.sync() and recorder.channel.restarts == 0
    assert len(set(pids)) == 2
    until(lambda: not any(map(status, pids)), 8)
