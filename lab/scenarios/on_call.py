"""An on-call engineer follows docs/incidents.md on a server whose block hashes collide."""

import csv
import json
import re
from pathlib import Path

from infersan.trace.reader import read
from lab import manual
from lab.engines import parallel
from lab.scenarios.defects import prompt
from lab.waiting import eventually

ALICE = prompt(1, 70)
BOB = [*ALICE[:5], *prompt(2, 27), *ALICE[32:]]
ANSWER = 6


def close_an_incident(folder: Path, *args: str) -> None:
    env = {"INFERSAN": "1", "LAB_FAULT": "lab.faults.scheduler:colliding_hashes"}
    with parallel.engine(folder, *args, env=env) as engine:
        names = {"RESPONSE": "cmpl-bob-2"}

        def follow(heading: str, code: int, only: slice = slice(None)) -> str:
            shown = manual.commands("incidents.md", heading)[only]
            done = [manual.run(command, engine.trace, names) for command in shown]
            assert done[-1].returncode == code, done
            print(*(each.stdout + each.stderr for each in done))
            return "".join(each.stdout for each in done)

        def is_right(name: str, tokens: list[int]) -> bool:
            return engine.complete(name, tokens, ANSWER).tokens == engine.right(tokens, ANSWER)

        assert is_right("alice", ALICE)
        assert not is_right("bob-1", BOB) and not is_right("bob-2", BOB)
        eventually(lambda: engine.report()["violations"][0]["tokens_escaped"] == 2 * ANSWER)
        seen = follow("1.", 1)
        assert re.search(r"mode +report", seen)
        [names["INCIDENT"]] = re.findall(r"^Incident (\S+),", seen, re.MULTILINE)

        assert "evicts before its next step" in follow("2.", 0, slice(1, 2))
        assert is_right("bob-3", BOB)  # whose blocks now collide with Alice's
        assert "contain mode from step" in follow("2.", 0, slice(1))
        assert is_right("alice-again", ALICE)
        [run] = read(engine.trace)
        assert {p.mode for p in run.processes if p.info["role"] != "front end"} == {"contain"}
        assert engine.metric("infersan_info") == 1

        assert "cmpl-bob-1\n" in follow("3.", 1)
        with (folder / "affected.csv").open() as file:
            rows = [*csv.DictReader(file)]
        fields = "id", "role", "position", "tokens_escaped", "action"
        assert [tuple(map(row.get, fields)) for row in rows] == [
            ("cmpl-bob-1", "hurt", "64", str(ANSWER), "reported"),
            ("cmpl-alice", "exposed", "", "", "reported"),
            ("cmpl-bob-2", "hurt", "64", str(ANSWER), "reported"),
            ("cmpl-alice-again", "hurt", "64", "0", "recomputed"),
            ("cmpl-bob-3", "exposed", "", "", "recomputed"),
        ]

        story = follow("4.", 1)
        for said in "arrived", "temperature 0", 'from "cmpl-alice-0" up to 64', "6 steps eager":
            assert said in story
        assert "it reached its limit of tokens; 6 tokens generated" in story

        follow("5.", 1)
        report = json.loads((folder / "report.json").read_text())
        assert (folder / "incident.html").stat().st_size
        assert [each["command"] for each in report["controls"]] == ["evict", "mode contain"]
        assert len(report["incidents"]) == 1 and report["complete"]
        assert report["internal_errors"] == 0
