"""The counting of what fixes do. Each fix's own count is asserted where the fix is tested."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from infersan.catalog import FIXES
from infersan.fixes import interventions
from infersan.trace.reader import read
from tests.unit.server import start

FIX = FIXES["id-reuse"]


@pytest.fixture
def added(monkeypatch):
    names = []
    monkeypatch.setattr(interventions, "_recorder", SimpleNamespace(is_open=True, add=names.append))
    monkeypatch.setattr(interventions, "_lasting", set())
    return names


def test_counts_reach_the_trace(added, tmp_path):
    interventions.record_with(recorder := start(tmp_path))
    request = SimpleNamespace()
    for _ in range(3):
        interventions.count(FIX)
        interventions.count(FIXES["partial-hit"], when=lambda: False)
        interventions.count(FIXES["remote-window"], per=request)
        interventions.count_once(FIXES["salt-tag"])
    recorder.close()
    counters = {k: n for k, n in read(tmp_path)[0].counters.items() if k.startswith("fixes/")}
    assert counters == {"fixes/id-reuse": 3, "fixes/remote-window": 1, "fixes/salt-tag": 1}


def test_a_probe_or_a_self_test_counts_nothing_and_uses_up_nothing(added):
    with interventions.uncounted():
        with interventions.uncounted():
            interventions.count(FIX)
        interventions.count_once(FIX)
    interventions._recorder.is_open = False
    interventions.count_once(FIX)
    assert added == []
    interventions._recorder.is_open = True
    interventions.count_once(FIX)
    assert added == ["fixes/id-reuse"]


def test_an_error_in_counting_stays_out_of_the_fix(added):
    assert not interventions.count(FIX, when=lambda: 1 / 0)
    interventions._recorder.add = None
    assert not interventions.count(FIX)


def test_the_manual_says_what_a_count_of_each_fix_is():
    page = (Path(__file__).parents[2] / "docs" / "fixes.md").read_text()
    section = page.partition("## How often a fix has acted")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([a-z-]+)`", section)) == set(FIXES)
