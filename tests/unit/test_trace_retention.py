from concurrent.futures import ThreadPoolExecutor

import pytest

from infersan.trace.reader import read
from tests.unit.traces import SMALL, start, violation


def crash(directory, run, *kept):
    """Leaves a full-size file that nobody holds, as a killed process does."""
    writer = start(directory, run)
    for record in kept:
        writer.keep(record)
    contents = writer.path.read_bytes()
    writer.close()
    writer.path.write_bytes(contents)


def size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.infersan"))


def test_a_crash_loop_stays_under_the_budget_and_spares_violations(tmp_path):
    crash(tmp_path, "evidence", violation())
    for number in range(60):
        crash(tmp_path, f"run-{number}")
        assert size(tmp_path) <= SMALL
    evidence, *rest = (run.id for run in read(tmp_path))
    assert evidence == "evidence"
    assert len(rest) > 10
    assert rest == [f"run-{number}" for number in range(60 - len(rest), 60)]


def test_the_oldest_violations_go_when_nothing_else_can(tmp_path):
    for number in range(40):
        crash(tmp_path, f"run-{number}", violation())
    ids = [run.id for run in read(tmp_path)]
    assert "run-0" not in ids
    assert ids[-1] == "run-39"
    assert size(tmp_path) <= SMALL


def test_a_run_with_one_live_process_is_kept_whole(tmp_path):
    crash(tmp_path, "server")
    survivor = start(tmp_path, "server")
    for number in range(40):
        crash(tmp_path, f"run-{number}")
    assert len(read(survivor.path.parent)[0].processes) == 2


def test_what_is_not_ours_is_never_deleted(tmp_path):
    traces = tmp_path / "traces"
    crash(traces, "old")
    crash(tmp_path, "elsewhere")
    (traces / "link").symlink_to(tmp_path / "elsewhere")
    (traces / "empty").mkdir()
    files = [traces / "old" / "notes.txt", traces / "old" / "saved.infersan", traces / "big.bin"]
    for file in files:
        file.write_bytes(bytes(2 * SMALL))
    for number in range(40):
        crash(traces, f"run-{number}")
    assert sorted((traces / "old").iterdir()) == files[:2]
    assert files[2].exists()
    assert (traces / "empty").exists()
    assert read(tmp_path / "elsewhere")


def test_live_runs_get_smaller_rings_and_at_last_none(tmp_path):
    budget = 16 * SMALL
    with ThreadPoolExecutor(6) as pool:
        writers = list(pool.map(lambda n: start(tmp_path, f"run-{n}", budget), range(18)))
    sizes = [writer.path.stat().st_size for writer in writers]
    assert min(sizes) < max(sizes) / 4
    with pytest.raises(OSError, match="INFERSAN_MAX_DISK"):
        writers.extend(start(tmp_path, "late", budget) for _ in range(10))
    assert size(tmp_path) <= budget


@pytest.mark.parametrize(
    "lesser", [{"severity": "hazard"}, {"severity": "stall"}, {"action": "recomputed"}]
)
def test_lesser_violations_never_push_out_a_corruption(tmp_path, lesser):
    crash(tmp_path, "evidence", violation())
    for number in range(40):
        crash(tmp_path, f"run-{number}", violation(**lesser))
    ids = [run.id for run in read(tmp_path)]
    assert ids[0] == "evidence" and "run-0" not in ids
