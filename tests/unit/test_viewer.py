"""`infersan view` and the data that it packs. The page itself is in test_viewer_page.py."""

import stat

import numpy as np
import pytest

from infersan.cli import main
from infersan.dashboards import viewer
from infersan.dashboards.viewer.alignment import DIFFERS, MISSING, SAME, UNKNOWN, align
from infersan.dashboards.viewer.axis import Axis
from infersan.dashboards.viewer.gather import Member
from tests.unit.traces import record_run, violation

KINDS = [
    ("all_reduce", "float32", (4, 8), "decode", 1),
    ("all_reduce", "float32", (5, 8), "decode", 1),
    ("graph", "", (), "decode", 2),
    ("all_to_all", "float32", (4, 8), "decode", 1),
    ("all_to_all", "float32", (9, 8), "decode", 1),
]


def test_the_page_is_private_and_has_a_default_name(tmp_path, monkeypatch, capsys):
    record_run(tmp_path / "traces", violation())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERSAN_DIR", str(tmp_path / "traces"))
    assert main(["view"]) == 0
    assert stat.S_IMODE((tmp_path / "infersan.html").stat().st_mode) == 0o600
    assert capsys.readouterr().out == f"Wrote {tmp_path}/infersan.html: 1 run, 1 violation\n"


def test_a_trace_is_never_overwritten(tmp_path, capsys):
    trace = record_run(tmp_path)
    before = trace.read_bytes()
    assert main(["view", str(tmp_path), "-o", str(trace)]) == 2
    assert "trace" in capsys.readouterr().err
    assert trace.read_bytes() == before


def test_a_missing_path_is_named(tmp_path, capsys):
    assert main(["view", str(tmp_path / "absent"), "-o", str(tmp_path / "page.html")]) == 2
    assert "absent" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_too_much_is_refused_and_the_old_page_stays(tmp_path, capsys):
    with record_run(tmp_path / "traces").open("ab") as file:
        file.truncate(viewer.MAX_BYTES + 1)
    page = tmp_path / "page.html"
    page.write_text("old")
    assert main(["view", str(tmp_path / "traces"), "-o", str(page)]) == 2
    assert "limit is 1,024 MiB" in capsys.readouterr().err
    assert page.read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"traces", "page.html"}


def states(*ranks, name="dp:0", settled=True):
    """Each rank is `{sequence: kind}`, or None if its file is absent. Clocks are far apart."""
    members = {}
    for rank, made in enumerate(ranks):
        for sequence, kind in (made or {}).items():
            row = sequence, 10**9 * rank + sequence, 1 + rank, 0, kind
            members.setdefault(rank, Member()).calls.add(row)
    aligned = align(name, range(len(ranks)), members, KINDS, settled=settled)
    return [cells["state"].tolist() for cells in aligned.ranks.values()]


def test_the_rank_outside_the_majority_differs():
    assert states({1: 0}, {1: 1}, {1: 0}) == [[SAME], [DIFFERS], [SAME]]
    assert states({1: 0}, {1: 1}) == [[DIFFERS], [DIFFERS]]


def test_a_call_is_missing_only_past_the_end_of_a_settled_rank():
    whole = {1: 0, 2: 0, 3: 0}
    assert states(whole, {2: 0}, None)[1:] == [[UNKNOWN, SAME, MISSING], [UNKNOWN] * 3]
    assert states(whole, {2: 0}, settled=False)[1] == [UNKNOWN, SAME, UNKNOWN]


def test_what_ranks_may_do_differently_is_not_marked():
    assert states({1: 0, 2: 0}, {2: 2}) == [[SAME, SAME], [UNKNOWN, SAME]]
    assert states({1: 3}, {1: 4}) == [[SAME], [SAME]]


def test_tensor_parallel_ranks_must_also_be_in_one_step():
    assert states({1: 0}, {1: 0}) == [[SAME], [SAME]]
    assert states({1: 0}, {1: 0}, name="tp:0") == [[DIFFERS], [DIFFERS]]


@pytest.mark.parametrize("skew", [-(10**9), 10**9])
def test_a_rank_goes_in_its_steps_column_whatever_its_clock_says(skew):
    scheduler = {"step": np.array([1, 2, 3]), "time": np.array([10, 20, 30])}
    rank = {"step": np.array([2, 3, 4]), "time": np.array([21, 31, 41]) + skew}
    axis = Axis({0: [scheduler, rank]}, [])
    assert axis.place(0, rank["step"], rank["time"]).tolist() == [1, 2, 3]
