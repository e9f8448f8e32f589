"""`infersan affected`: who was hurt, and whose data was read."""

import csv
import io
import json
import logging
import time

import pytest

from infersan.checker.monitor import Monitor
from infersan.cli import main
from infersan.events import Finding
from infersan.events.reports import RankReport
from infersan.records import Gap, Request, Victim
from infersan.settings import Mode, Settings
from infersan.trace.affected import response_id
from tests.unit import test_ledger
from tests.unit.test_incidents import Flood
from tests.unit.test_ledger import TEXT
from tests.unit.traces import record_run, start, violation

HEX = "0123456789abcdef"


@pytest.fixture
def listed(tmp_path, capsys):
    def listed(*options, code=1):
        capsys.readouterr()
        assert main(["affected", str(tmp_path), "--json", *options]) == code
        return json.loads(capsys.readouterr().out)

    return listed


def rows(found, *fields):
    return [tuple(each[name] for name in ("id", *fields)) for each in found["responses"]]


def flood(folder, monkeypatch, count, max_bytes):
    def monitor(settings, *rest):
        return Monitor(Settings(settings.mode, folder, max_bytes=max_bytes), *rest)

    monkeypatch.setattr(test_ledger, "Monitor", monitor)
    engine = Flood(folder)
    engine.overwrite()
    names = [f"{hash(str(n)):x}{hash(str(-n)):x}-{n}" for n in range(count)]
    for name in names:
        engine.visit(name)
    engine.monitor.close()
    return ["a", *names]


def test_a_flood_outlives_its_ring(tmp_path, monkeypatch, listed):
    names = flood(tmp_path, monkeypatch, 2000, 4 << 20)
    found = listed()
    assert [*tmp_path.glob("*/*.victims-*")] and (found["complete"], found["lost"]) == (True, 0)
    assert rows(found, "tokens_escaped") == [(name, 1) for name in names]
    assert {each["position"] for each in found["responses"][1:]} == {8}


def test_what_has_left_the_trace_is_counted_and_the_report_is_not_complete(
    tmp_path, monkeypatch, listed, capsys
):
    names = flood(tmp_path, monkeypatch, 2000, 4 << 20)
    for segment in tmp_path.glob("*/*.victims-*"):
        segment.unlink()
    found = listed()
    assert not found["complete"] and "NOT complete" in found["verdict"]
    assert found["lost"] == len(names) - len(found["responses"]) > 0
    assert main(["report", str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["complete"], report["lost"]["affected"]) == (False, found["lost"])


def test_victims_of_violations_that_found_no_room_are_still_listed(tmp_path, monkeypatch, listed):
    def monitor(settings, run, info, _):
        small = Settings(settings.mode, tmp_path, max_bytes=4 << 20)
        return Monitor(small, run, info, logging.Logger("quiet", logging.CRITICAL))

    monkeypatch.setattr(test_ledger, "Monitor", monitor)
    engine = Flood(tmp_path)
    for n in range(100):
        engine.send((f"r{n}", TEXT, 8, [4, 5, 6]), granted=[4, 5, 6])
        engine.back(**{f"r{n}": [10]})
        engine.end(f"r{n}")
    assert len(engine.run.violations) < 100
    found = listed()
    hurt = [row for row in rows(found, "role", "rule") if row[1] == "hurt"]
    assert hurt == [(f"r{n}", "hurt", "kv.written") for n in range(100)] and found["complete"]


@pytest.mark.parametrize(
    ("mode", "outcome"), [(Mode.REPORT, (1, "reported")), (Mode.CONTAIN, (0, "recomputed"))]
)
def test_a_reader_is_hurt_and_the_writer_exposed(tmp_path, listed, mode, outcome):
    Flood(tmp_path, mode=mode).visit("b", [7, *TEXT[1:]])
    assert rows(listed(), "role", "position", "tokens_escaped", "action") == [
        ("b", "hurt", 8, *outcome),
        ("a", "exposed", None, None, outcome[1]),
    ]


def test_a_request_that_writes_into_anothers_block_is_both(tmp_path, listed):
    engine = Flood(tmp_path)
    engine.send(("b", TEXT, 0, [4, 5, 6]), granted=[4, 5, 6])
    engine.back(RankReport(0, [Finding("step.inputs", ["b"], "", "", "", spoiled=[2])]), b=[10])
    assert rows(listed(), "role") == [("b", "hurt"), ("a", "hurt"), ("b", "exposed")]


def test_the_count_of_a_running_victim_is_not_called_final(tmp_path, listed):
    engine = Flood(tmp_path)
    engine.send(("b", [7, *TEXT[1:]], 8, [1, 2, 4]), granted=[4])
    engine.back(b=[10])
    assert rows(listed(), "tokens_escaped")[0] == ("b", None)


@pytest.mark.parametrize(
    ("request_id", "engine", "response"),
    [
        ("cmpl-x-0", "vllm", "cmpl-x"),
        ("cmpl-x-7-12", "vllm", "cmpl-x-7"),
        ("embd-x-3", "vllm", "embd-x"),
        ("chatcmpl-x-0", "vllm", "chatcmpl-x-0"),
        (f"chatcmpl-{HEX}_1", "vllm", f"chatcmpl-{HEX}"),
        ("chatcmpl-job_1", "vllm", "chatcmpl-job_1"),
        (f"cmpl-x-{HEX}-beam-2", "vllm", "cmpl-x"),
        ("embd-x-prompt-0-chunk-1", "vllm", "embd-x"),
        ("cmpl-x-0", "sglang", "cmpl-x-0"),
    ],
)
def test_an_id_is_the_one_that_the_client_got(request_id, engine, response):
    assert response_id(request_id, engine) == response


def write(folder, *records):
    writer = start(folder, max_bytes=64 << 20)
    for record in records:
        (writer.write if isinstance(record, Victim | Request) else writer.keep)(record)
    writer.close()


def test_the_prompts_of_one_response_are_one_line(tmp_path, listed):
    names = ["cmpl-x-0", "cmpl-x-1"]
    victims = (
        Victim(0, 7, 1, "v1", name, n + 1, "kv.written", "hurt", 9 - n, 3, False)
        for n, name in enumerate(names)
    )
    write(tmp_path, violation(requests=names), *victims)
    assert rows(listed(), "position", "tokens_escaped", "requests") == [("cmpl-x", 8, 6, names)]


def test_a_wrong_model_has_hurt_every_request(tmp_path, listed):
    served = (Request(0, name, 1, 5, 2, 6, 9, 0, 4) for name in "ab")
    write(tmp_path, violation(invariant="model.reference", requests=["a"], counting=True), *served)
    assert rows(listed(), "tokens_escaped") == [("a", 4), ("b", 4)]


def test_a_stall_is_listed_a_hazard_is_not_and_a_sample_is_called_one(tmp_path, listed):
    record_run(
        tmp_path,
        violation("v1", severity="stall", invariant="step.progress", requests=["stuck"]),
        violation("v2", severity="hazard", requests=["fine"]),
        violation("v3", invariant="model.replay", requests=["audited"], step=9),
    )
    found = listed()
    assert rows(found, "role") == [("stuck", "stalled"), ("audited", "hurt")]
    assert found["sampled"] == ["model.replay"]


def test_filters(tmp_path, listed, capsys):
    day = 86400 * 10**9
    times = {"old": 20000 * day, "new": 20002 * day}
    record_run(tmp_path, *(violation(n, requests=[n], time=when) for n, when in times.items()))
    assert rows(listed("--since", "2024-10-05T00:00Z")) == [("new",)]
    assert rows(listed("--until", "2024-10-05T00:00Z")) == rows(listed("--violation", "old"))
    assert rows(listed("--since", "1m", code=0)) == []
    assert main(["affected", str(tmp_path), "--violation", "typo"]) == 2
    assert "no violation 'typo'" in capsys.readouterr().err


def test_an_incident_keeps_its_id_in_a_report_on_its_last_minutes(tmp_path, listed, capsys):
    now, apart = time.time_ns(), 480 * 10**9
    found = (violation(f"v{n}", requests=[f"r{n}"], time=now - (4 - n) * apart) for n in range(5))
    record_run(tmp_path, *found)
    main(["report", str(tmp_path), "--since", "20m", "--json"])
    [incident] = json.loads(capsys.readouterr().out)["incidents"]
    assert len(incident["violations"]) == 3
    assert len(listed("--violation", incident["id"])["responses"]) == 5


def test_a_time_without_a_checker_leaves_the_list_in_doubt(tmp_path, listed):
    record_run(tmp_path, violation(), Gap("checker", "it was replaced", True))
    assert not listed()["complete"]


def test_ids_stay_text_in_a_spreadsheet_and_a_terminal(tmp_path, capsys):
    odd = ["=1+1", "@SUM(A1)", "-2", "007", "12e3", "TRUE", "mar-1", "a;=b", "x\n=1", "\x1b[2J"]
    record_run(tmp_path, violation(requests=["cmpl-plain", *odd]))
    assert main(["affected", str(tmp_path), "--csv"]) == 1
    cells = [row["id"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert cells == ["cmpl-plain", *(f"'{name.encode('unicode_escape').decode()}" for name in odd)]
    main(["affected", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(odd) + 2 and all(map(str.isprintable, lines))


def test_no_run_is_not_taken_for_no_victim(tmp_path, listed):
    assert "Nothing was checked" in listed(code=3)["verdict"]
    record_run(tmp_path)
    assert listed(code=0)["responses"] == []
