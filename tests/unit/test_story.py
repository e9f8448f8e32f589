"""`infersan report --request`, and times as people write them."""

import json
import subprocess
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from infersan.cli import main, times
from infersan.events import Origin
from infersan.trace.reader import read
from tests.unit import test_ledger
from tests.unit.test_incidents import Flood
from tests.unit.test_ledger import TEXT

FIXTURES = Path(__file__).parents[1] / "fixtures" / "traces"


@pytest.fixture
def told(tmp_path, capsys):
    def told(name, *options, code=0):
        capsys.readouterr()
        assert main(["report", str(tmp_path), "--request", name, *options]) == code
        text = capsys.readouterr().out
        return json.loads(text)["requests"] if "--json" in options else text

    return told


def test_a_request_that_nothing_touched_has_a_story(tmp_path, told):
    engine = Flood(tmp_path)
    engine.send(("b", TEXT, 8, [1, 2, 4]), granted=[4])
    engine.back(b=[10])
    engine.send(preempted=["b"])
    engine.back()
    engine.send(("b", [*TEXT, 10], 8, [1, 2, 5]), granted=[5])
    engine.replica.sampled(4, ["b"], [[11]], [])
    engine.replica.delivered(4, [("b", [11], 0)])
    engine.in_flight.clear()
    engine.end("b")
    events = [line.split("  ")[-1] for line in told("b").splitlines()[1:5]]
    assert events == [
        'step 2: admitted with 9 tokens; 8 were cached, from "a" up to 8',
        "step 3: preempted",
        "step 4: resumed with 10 tokens, 8 of them cached",
        "step 4: it reached a stop token; 2 tokens generated, 1 restart",
    ]
    assert "model.replay: it was not among the requests that were compared" in told("b")
    assert "it has not ended" in told("a")


def test_a_victim_that_no_violation_lists_learns_of_it(tmp_path, told):
    engine = Flood(tmp_path)
    engine.overwrite()
    for n in range(150):
        engine.visit(f"r{n}")
    [story] = told("r149", "--json", code=1)
    assert "r149" not in story["violations"][0]["requests"]
    assert [(each["position"], each["tokens_escaped"]) for each in story["harm"]] == [(8, 1)]


def test_requests_that_share_an_id_are_told_apart(tmp_path, told):
    engine = Flood(tmp_path)
    engine.visit("same")
    engine.overwrite()
    engine.visit("same")
    stories = told("same", "--json", code=1)
    assert [(len(s["admissions"]), len(s["harm"])) for s in stories] == [(1, 0), (1, 1)]


def test_requests_that_share_an_id_at_the_same_time_are_told_apart(tmp_path, told, monkeypatch):
    serials = {"a": 1, "p": 2, "q": 3}

    def origin(name, *rest):
        return Origin("a" if name == "a" else "same", *rest, serial=serials[name])

    monkeypatch.setattr(test_ledger, "Origin", origin)
    engine = Flood(tmp_path)
    engine.send(("p", TEXT, 8, [1, 2, 4]), granted=[4])
    engine.back(p=[10])
    engine.send(("q", TEXT, 8, [1, 2, 5]), granted=[5])
    engine.back(q=[10])
    engine.send(run=[("p", 10, 1, None), ("q", 9, 1, None)])
    engine.back(p=[11], q=[11])
    engine.end("p")
    engine.end("q")
    stories = told("same", "--json", code=1)
    assert [(len(s["admissions"]), len(s["harm"])) for s in stories] == [(1, 1), (1, 0)]


@pytest.mark.parametrize("typed", [" b ", '"b"', "request_id=b", '"id": "b",', "b.", "'b"])
def test_an_id_is_found_as_it_was_pasted(tmp_path, told, typed):
    Flood(tmp_path).visit("b")
    assert told(typed).startswith('Request "b"')


def test_an_unknown_request_is_not_called_clean(tmp_path, told):
    Flood(tmp_path).visit("bb")
    assert 'No request "b"' in told("b", code=3)
    assert "in that span" in told("bb", "--until", "1h", code=3)


def test_transfers_and_paths_are_told_from_a_released_trace(tmp_path, told):
    subprocess.run(["tar", "xf", FIXTURES / "a3a553a-nixl.tar.xz", "-C", tmp_path], check=True)
    violation = next(v for run in read(tmp_path) for v in run.violations)
    stories = told(violation.requests[0].removesuffix("-0"), "--json", code=1)
    assert {t["direction"] for story in stories for t in story["transfers"]} == {"load", "send"}
    assert all(story["paths"]["eager"] for story in stories)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("00:05", {}, "2026-03-02 00:05"),
        ("23:50", {}, "2026-03-01 23:50"),
        ("2:30 PM", {}, "2026-03-01 14:30"),
        ("12am", {}, "2026-03-02 00:00"),
        ("00:05 UTC", {}, "2026-03-02 00:05"),
        ("01:05+01:00", {}, "2026-03-02 00:05"),
        ("09:00", {"is_end": True}, "2026-03-02 09:00"),
        ("23:55", {"is_end": True, "after": 1772409000 * 10**9}, "2026-03-01 23:55"),
    ],
)
def test_a_time_of_day_just_after_midnight(monkeypatch, request, text, options, expected):
    request.addfinalizer(time.tzset)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        patch.setattr(times.time, "time", lambda: 1772410200)  # 2026-03-02 00:10
        seconds = times.moment("--since", text, **options) / 1e9
    assert f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M}" == expected
