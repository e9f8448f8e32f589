"""What outlives the rings, within the budget, and who reads it."""

import json
import os
import random
import shutil
from types import SimpleNamespace

import pytest

from infersan.records import Admitted, Request, Step, Victim
from infersan.trace import archive
from infersan.trace.reader import read
from tests.unit.damage import command
from tests.unit.traces import SMALL, start, violation


def serve(writer, steps, first=0):
    """Steps that hardly compress, and a request for every tenth."""
    rng = random.Random(first)
    for n in range(first, first + steps):
        starts = [rng.getrandbits(32) for _ in range(100)]
        writer.write(Step(0, n, n, "decode", [*range(100)], starts, [1] * 100))
        if n % 10 == 0:
            writer.write(Request(0, rng.randbytes(16).hex(), n, n, n, n, 9, 0))


def held(path):
    (run,) = read(path)
    steps, requests = [r.step for r in run.records()], [r.first_step for r in run.requests()]
    return steps, requests, run.problems


def size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("closed", [False, True])
def test_summaries_outlive_steps_and_both_are_unbroken_within_the_budget(tmp_path, closed):
    writer = start(tmp_path)
    for first in range(0, 3000, 100):
        serve(writer, 100, first)
        assert size(tmp_path) <= SMALL
    if closed:
        writer.close()
    steps, requests, problems = held(tmp_path)
    assert 0 < steps[0] < 2000 and steps == list(range(steps[0], 3000))
    assert (requests, problems) == (list(range(0, 3000, 10)), [])


def test_victims_outlive_the_steps_and_are_exported(tmp_path):
    writer, names = start(tmp_path), [f"r{n}" for n in range(300)]
    for n, name in enumerate(names):
        writer.write(Victim(0, 10 * n, n, "v1", name))
        serve(writer, 10, 10 * n)
    writer.close()
    assert held(tmp_path)[0][0] > 0 and archive.segments(writer.path, "requests")
    assert [victim.request for victim in read(tmp_path)[0].victims()[0]] == names
    for extent in ("requests", "all"):
        out = tmp_path / f"{extent}.jsonl"
        assert command("export", tmp_path, "--records", extent, "-o", out)[0] == 0
        lines = map(json.loads, out.read_text().splitlines())
        assert [line["request"] for line in lines if line["kind"] == "victim"] == names


def test_the_history_grows_with_the_budget(tmp_path):
    for factor in (1, 2):
        serve(start(tmp_path / str(factor), max_bytes=factor * SMALL), 4000)
    assert 4000 > len(held(tmp_path / "2")[0]) > 1.8 * len(held(tmp_path / "1")[0])


def test_a_flood_of_requests_leaves_the_steps_their_share(tmp_path):
    writer, rng = start(tmp_path), random.Random(0)
    serve(writer, 1000)
    for n in range(8000):
        writer.write(Request(0, rng.randbytes(100).hex(), n, n, n, n, 9, 0))
    steps, requests, _ = held(tmp_path)
    assert 300 < len(steps) < 1000 and requests == list(range(requests[0], 8000))


def test_history_pushes_out_older_history_and_clean_runs_but_never_a_violation(tmp_path):
    for name in ("evidence", *(f"clean-{n}" for n in range(20))):
        old = start(tmp_path, name)
        serve(old, 100)
        if name == "evidence":
            old.keep(violation())
        old.close()
    writer = start(tmp_path, "new")
    serve(writer, 2000)
    late = start(tmp_path, "late")  # a starting process gets its whole file from a full folder
    assert late.path.stat().st_size > 60_000 and size(tmp_path) <= SMALL
    runs = {run.id: run for run in read(tmp_path)}
    assert runs["evidence"].violations and "clean-0" not in runs and "clean-19" in runs
    assert not runs["evidence"].processes[0].has_older_steps
    assert len(held(writer.path)[0]) > 500


def test_history_leaves_half_of_the_disk_whatever_the_budget(tmp_path, monkeypatch):
    writer = start(tmp_path)
    disk = lambda _: SimpleNamespace(total=1, free=400_000 - size(tmp_path))  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", disk)
    serve(writer, 1000)
    assert 150_000 < size(tmp_path) < 300_000


def test_a_missing_or_truncated_segment_is_owned_up_to(tmp_path):
    writer = start(tmp_path)
    serve(writer, 210)
    segments = archive.segments(writer.path, "steps")
    segments[2].unlink()
    os.truncate(segments[-1], 0)
    serve(writer, 10, 210)
    steps, _, problems = held(tmp_path)
    assert (steps[0], steps[-1]) == (0, 219) and len(steps) < 220
    assert "archived steps are missing" in problems[0]
    assert "truncated away: 1" in command("report", tmp_path)[1]


def test_export_has_all_or_a_part_and_the_viewer_says_what_it_leaves_out(tmp_path):
    traces, out = tmp_path / "traces", tmp_path / "out.jsonl"
    writer = start(traces)
    writer.write(Admitted(0, 0, 0, "oldest", 9, 0))
    serve(writer, 100)

    def exported(*words):
        assert command("export", traces, "-o", out, *words)[0] == 0
        lines = [json.loads(line) for line in out.read_text().splitlines()]
        return [[each for each in lines if each["kind"] == kind] for kind in ("step", "request")]

    steps, requests = exported()
    assert (len(steps), steps[-1]["requests"][0], len(requests)) == (100, "oldest", 10)
    assert (requests[1]["first_step"], requests[1]["prompt"]) == (10, 9)
    assert exported("--records", "requests") == [[], requests]
    assert 0 < len(exported("--records", "recent")[0]) < 50
    page = tmp_path / "out.json"
    assert "Older steps are left out" in command("export", traces, "-o", page)[1]
    assert command("export", traces, "-o", page, "--records", "requests")[0] == 2
    assert "export` has the older steps" in command("view", traces, "-o", tmp_path / "v.html")[1]
