import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from infersan import __version__, catalog
from infersan.cli import main
from tests.unit.traces import record_run, start, violation


@pytest.fixture(autouse=True)
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("INFERSAN", raising=False)
    monkeypatch.setenv("INFERSAN_DIR", str(tmp_path))


def python(*args, **options):
    options.setdefault("stdout", subprocess.PIPE)
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, *args], cwd=root, stderr=subprocess.PIPE, text=True, **options
    )


def test_a_clean_run_exits_0(tmp_path, capsys):
    record_run(tmp_path)
    assert main(["report"]) == 0
    assert "10 steps, 10 checks, 0 violations" in capsys.readouterr().out


def test_violations_exit_1_whatever_else_is_wrong(tmp_path, capsys):
    record_run(tmp_path, violation(), counters={})
    (tmp_path / "run" / "broken.infersan").write_text("?")
    assert main(["report", str(tmp_path), "--json", "--require", "full"]) == 1
    assert json.loads(capsys.readouterr().out)["violations"][0]["requests"] == ["low"]


@pytest.mark.parametrize("command", ["report", "list"])
def test_a_missing_path_exits_2(tmp_path, capsys, command):
    assert main([command, str(tmp_path / "missing")]) == 2
    assert "No such file" in capsys.readouterr().err


def test_an_unreadable_file_is_never_called_clean(tmp_path, capsys):
    record_run(tmp_path)
    record_run(tmp_path, violation()).write_text("not a trace")
    assert main(["report"]) == 2
    assert "header is damaged" in capsys.readouterr().out


@pytest.mark.parametrize("args", [[], ["nonsense"], ["report", "--nonsense"]])
def test_bad_usage_exits_2(args):
    with pytest.raises(SystemExit, match="2"):
        main(args)


def test_an_empty_folder_or_a_run_without_checks_exits_3(tmp_path, capsys):
    assert main(["report", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["steps"] == 0
    record_run(tmp_path, counters={"steps": 5, "checks/kv.written": 0})
    assert main(["report"]) == 3


def test_a_required_path_must_have_run_live(tmp_path, capsys):
    counters = {"checks/kv.written": 1, "paths/eager": 1, "paths/full": 0, "runs/capture": 9}
    record_run(tmp_path, counters=counters)
    assert main(["report", "--require", "eager"]) == 0
    assert main(["report", "--require", "Eager", str(tmp_path)]) == 0
    assert main(["report", "--require", "eager,full", "--require", "piecewise"]) == 3
    assert "never ran live: full, piecewise." in capsys.readouterr().out


def test_list_shows_the_catalog_and_the_runs(tmp_path, capsys):
    record_run(tmp_path, violation(), run="old")
    writer = start(tmp_path, "new")
    assert main(["list"]) == 0
    text = capsys.readouterr().out
    assert all(name in text for name in [*catalog.RULES, *catalog.FIXES])
    old, new = (line.split() for line in text.splitlines()[-2:])
    assert [old[0], *old[2:]] == ["old", "vllm", "0.35.0", "contain", "10", "1", "ended"]
    assert (new[0], new[-1]) == ("new", "live")
    writer.close()


def test_list_works_before_the_first_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("INFERSAN_DIR", str(tmp_path / "missing"))
    assert main(["list", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert ([rule["name"] for rule in listing["rules"]], listing["runs"]) == ([*catalog.RULES], [])


def test_the_module_runs_and_loads_no_heavy_library():
    result = python("-X", "importtime", "-m", "infersan", "--version")
    assert result.stdout == f"infersan {__version__}\n"
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "infersan.trace.reader" in imported
    assert not imported & {"numpy", "torch", "vllm"}


def test_a_closed_pipe_keeps_the_exit_code_and_prints_no_traceback(tmp_path):
    record_run(tmp_path, violation())
    reading, writing = os.pipe()
    os.close(reading)
    result = python("-m", "infersan", "report", stdout=writing)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, "")


def test_an_ascii_terminal_can_show_any_request_id(tmp_path):
    record_run(tmp_path, violation(requests=["é"]))
    result = python("-m", "infersan", "report", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (1, "")
    assert '"\\xe9"' in result.stdout
