import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from infersan.events import calls
from infersan.events.collectives import Group
from infersan.records import DEFERRED, Admitted, FixState, Gap, InternalError, Step
from infersan.trace import NullWriter, journal
from infersan.trace.reader import TraceError, read
from tests.unit.damage import command
from tests.unit.traces import INFO, SMALL, record_run, start, step, violation


def steps(run):
    """Those in the file itself."""
    records = run.processes[0].records(recent=True)
    return [record.step for record in records if isinstance(record, Step)]


def test_a_fix_counts_as_deferred_only_while_no_process_has_probed_it(tmp_path):
    unused, used = (FixState(name, False, f"{DEFERRED} a module") for name in ("unused", "used"))
    writer, applied = start(tmp_path), FixState("used", True, "")
    for state in (unused, used, applied):
        writer.keep(state)
    (run,) = read(tmp_path)
    assert run.fixes == [unused, applied]


@pytest.mark.parametrize("closed", [False, True])
def test_what_is_written_is_read_back(tmp_path, closed):
    writer = start(tmp_path)
    ring = [Admitted(0, 1, 1, "low", 5, 0), step(1, rows=3)]
    gap, error, fix = Gap("kv.written", "why"), InternalError(1, "a", "b"), FixState("f", True, "")
    for record in ring:
        writer.write(record)
    for record in (violation(), gap, error, fix):
        writer.keep(record)
    writer.counts[writer.counter("steps")] += 3
    if closed:
        writer.close()

    (run,) = read(tmp_path)
    assert (run.id, run.live, run.processes[0].info) == ("run", not closed, INFO)
    assert list(run.records()) == ring
    assert (run.violations, run.gaps, run.errors, run.fixes) == (
        [violation()],
        [gap],
        [error],
        [fix],
    )
    assert (run.counters["steps"], run.problems) == (3, [])


def test_the_ring_keeps_the_newest_records_in_order(tmp_path):
    writer = start(tmp_path)
    for number in range(5000):
        writer.write(step(number, rows=1 + number * 7 % 300))
    writer.close()
    (run,) = read(tmp_path)
    kept = steps(run)
    assert 10 < len(kept) < 5000
    assert kept == list(range(kept[0], 5000))
    assert run.problems == []


def test_records_that_cannot_be_stored_are_dropped_and_counted(tmp_path):
    writer = start(tmp_path)
    for record in (step(1), step(2, rows=50_000), Admitted(0, 1, 1, "\ud800", 1, 0), step(3)):
        writer.write(record)
    (run,) = read(tmp_path)
    assert (steps(run), run.counters["lost/records"]) == ([1, 3], 2)


def test_evidence_survives_sigkill_in_mid_write(tmp_path):
    code = """
import itertools, pathlib, sys
from tests.unit.damage import command
from tests.unit.traces import start, step, violation
writer = start(pathlib.Path(sys.argv[1]))
slot = writer.counter("steps")
for number in itertools.count(1):
    writer.write(step(number, rows=50))
    writer.counts[slot] += 1
    if number == 2000:
        writer.keep(violation())
        print(flush=True)
"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGSTOP)
            (hung,) = read(tmp_path)
            assert hung.live
            assert hung.violations == [violation()]
        finally:
            child.kill()
    (run,) = read(tmp_path)
    assert not run.live
    assert run.violations == [violation()]
    assert steps(run)[-1] - run.counters["steps"] in (0, 1)
    archived = [record.step for record in run.records()]
    assert archived == list(range(archived[0], steps(run)[-1] + 1))
    assert len(archived) > 10 * len(steps(run))
    assert run.problems == []


@pytest.mark.parametrize("at", [100, *range(3000, 4500, 250)])
def test_the_steps_around_a_violation_outlive_the_ring(tmp_path, at):
    writer = start(tmp_path, max_bytes=16 * SMALL)
    for number in range(10_000):
        writer.write(step(number, rows=50))
        if number == at:
            writer.keep(violation())
    kept = steps(read(tmp_path)[0])
    assert set(range(at - 64, at + 3)) <= set(kept)
    assert at + 500 not in kept
    assert kept == sorted(set(kept))


def test_history_is_preserved_across_the_wrap(tmp_path):
    for at in range(100, 700, 7):
        writer = start(tmp_path / str(at))
        for number in range(at + 1500):
            writer.write(step(number))
            if number == at:
                writer.keep(violation())
        assert set(range(at - 10, at + 1)) <= set(steps(read(tmp_path / str(at))[0]))


def test_a_flood_keeps_the_first_and_leaves_room_for_the_rest(tmp_path):
    writer = start(tmp_path)
    for number in range(5000):
        writer.keep(violation(f"v{number}", time=number))
        writer.keep(InternalError(number, "hook", "KeyError"))
    writer.keep(violation("v0", time=0, revision=1, action="recomputed"))
    writer.keep(violation("other", time=9999, invariant="step.inputs"))
    writer.keep(Gap("kv.identity", "why"))

    (run,) = read(tmp_path)
    *flood, other = run.violations
    assert [each.id for each in flood] == [f"v{number}" for number in range(len(flood))]
    assert len(flood) + run.counters["lost/violations"] == 5000
    assert (flood[0].action, other.id) == ("recomputed", "other")
    assert (len(run.gaps), len(run.errors)) == (1, 1)
    assert writer.path.stat().st_size <= SMALL // 16


def test_a_huge_violation_is_shortened_rather_than_lost(tmp_path):
    writer = start(tmp_path)
    writer.keep(violation(requests=["\ud800" + "x" * 100_000] * 100, message="m" * 100_000))
    (run,) = read(tmp_path)
    assert run.violations[0].requests[0].startswith("\\ud800xxx")
    assert run.counters["lost/details"] == 1


def test_threads_can_keep_at_once(tmp_path):
    writer = start(tmp_path, max_bytes=1024 * SMALL)

    def keep(thread):
        for number in range(200):
            writer.keep(violation(f"{thread}-{number}"))

    threads = [threading.Thread(target=keep, args=(thread,)) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(read(tmp_path)[0].violations) == 800


def test_processes_of_a_run_are_joined(tmp_path):
    record_run(tmp_path, violation(revision=1, action="failed"), Gap("a", "b"))
    record_run(tmp_path, violation(), Gap("a", "b"))
    (run,) = read(tmp_path)
    assert [each.action for each in run.violations] == ["failed"]
    assert (len(run.processes), run.counters["steps"], len(run.gaps)) == (2, 20, 1)


def test_any_level_of_the_tree_can_be_read_and_copies_count_once(tmp_path):
    file = record_run(tmp_path / "host" / "traces")
    shutil.copytree(tmp_path / "host", tmp_path / "copy")
    for path in (file, file.parent, file.parents[1], tmp_path):
        assert [(run.id, run.counters["steps"]) for run in read(path)] == [("run", 10)]
    with pytest.raises(TraceError, match="No such file"):
        read(tmp_path / "missing")


@pytest.mark.parametrize("closed", [False, True])
def test_files_are_private_and_stay_in_the_folder(tmp_path, closed):
    writer = start(tmp_path / "traces", run="../escape")
    if closed:
        writer.close()
    assert writer.path.resolve().parents[1] == tmp_path / "traces"
    paths = (writer.path, *writer.path.parents[:2])
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o700, 0o700]


@pytest.mark.parametrize("umask", [0, 0o022, 0o277, 0o777], ids=oct)
def test_no_umask_changes_the_modes(tmp_path, umask):
    before = os.umask(umask)
    try:
        live, closed = (start(tmp_path / "state" / "traces", run) for run in ("live", "closed"))
        closed.close()
        NullWriter().leave_sign(tmp_path / "state" / "traces", "untraced")
    finally:
        os.umask(before)
    modes = [(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")]
    assert sorted(modes) == [(False, 0o600)] * 3 + [(True, 0o700)] * 5
    live.close()


def test_a_full_disk_raises_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match="No space"):
        start(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_deleted_folder_does_no_harm(tmp_path):
    writer = start(tmp_path / "traces")
    shutil.rmtree(tmp_path / "traces")
    writer.write(step(1))
    writer.close()
    assert list(tmp_path.iterdir()) == []


def test_a_deleted_trace_is_put_back_once_it_holds_a_violation(tmp_path):
    writer = start(tmp_path / "traces")
    writer.write(step(1))
    shutil.rmtree(tmp_path / "traces")
    writer.keep(violation())
    (run,) = read(tmp_path)
    assert (run.violations, steps(run), run.problems) == ([violation()], [1], [])
    assert "deleted" in run.gaps[0].reason
    writer.write(step(2))
    writer.close()
    assert steps(read(tmp_path)[0]) == [1, 2]


def test_a_deleted_run_leaves_word_of_it_without_a_violation(tmp_path):
    writer = start(tmp_path)
    writer.write(step(1))
    shutil.rmtree(writer.path.parent)
    time.sleep(0.3)
    writer.counts[writer.counter("steps")] += 1
    assert "deleted while the process ran" in command("report", tmp_path)[1]


@pytest.mark.parametrize("left", [0, 5000])
def test_a_truncated_trace_kills_nobody_is_mended_and_says_so(tmp_path, left):
    writer = start(tmp_path, max_bytes=1024 * SMALL)
    slot = writer.counter("steps")
    writer.write(step(1))
    writer.keep(violation())
    os.truncate(writer.path, left)
    writer.write(step(2))
    writer.counts[slot] += 1
    time.sleep(0.3)
    writer.counts[slot] += 1  # an idle process writes only its heartbeat
    (run,) = read(tmp_path)
    assert (run.live, run.violations, steps(run), run.problems) == (True, [violation()], [1, 2], [])
    assert run.counters["steps"] == 2
    assert "truncated while the process ran" in command("report", tmp_path)[1]


def test_writes_that_the_disk_refuses_are_counted_and_made_up_for(tmp_path):
    writer = start(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # every write to a file now fails
    try:
        writer.keep(violation())
        for number in range(2000):
            writer.write(step(number))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(tmp_path)[0].violations == []
    writer.restore()
    (run,) = read(tmp_path)
    assert (run.violations, steps(run)[-1]) == ([violation()], 1999)
    assert "writes that the disk refused" in command("report", tmp_path)[1]


def test_closing_shrinks_the_file_and_later_calls_are_harmless(tmp_path):
    writer = start(tmp_path, max_bytes=1024 * SMALL)
    writer.write(step(1))
    writer.close()
    writer.write(step(2, rows=10_000))
    writer.keep(violation())
    writer.counts[writer.counter("steps")] += 1
    writer.close()
    assert writer.path.stat().st_size < 4096
    assert steps(read(tmp_path)[0]) == [1]


@pytest.mark.parametrize("closed", [False, True])
def test_a_journal_that_is_written_elsewhere_can_be_copied_in(tmp_path, closed):
    writer, memory = start(tmp_path, max_bytes=1024 * SMALL), memoryview(bytearray(SMALL))
    lane = journal.Journal(memory).lane("world", 0, Group("tp:0", (0, 1)), lockstep=True)
    for _ in range(3):
        lane.record(calls.signature("all_reduce", (4,), "float32"))
        writer.copy_journal(journal.contents(memory))
    if closed:
        writer.close()
    assert [call.sequence for call in read(tmp_path)[0].records()] == [1, 2, 3]


def test_too_many_counters_do_not_disturb_the_others(tmp_path):
    writer = start(tmp_path)
    for number in range(1000):
        writer.counts[writer.counter(f"paths/{number}")] += 1
    counters = read(tmp_path)[0].counters
    named = [number for name, number in counters.items() if name.startswith("paths/")]
    assert set(named) == {1}
    assert len(named) + counters["lost/counters"] == 1000


def test_the_null_writer_counts_in_memory():
    writer = NullWriter()
    writer.write(step(1))
    writer.keep(violation())
    writer.counts[writer.counter("steps")] += 2
    writer.close()
    assert (writer.counts[writer.counter("steps")], writer.counts[writer.counter("b")]) == (2, 0)
