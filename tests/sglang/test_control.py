"""`infersan control`, `affected` and `report --request` on SGLang, with two ranks."""

import contextlib
import io
import json
import re

from infersan.cli import main
from infersan.trace.reader import read
from lab.sglang.server import TP, serve
from lab.waiting import eventually
from tests.sglang.test_scheduler import FAULTS, strike, violations


def test_a_reporting_server_evicts_and_then_contains_without_a_restart(tmp_path):
    def command(*words):
        with contextlib.redirect_stdout(io.StringIO()) as said:
            code = main([*words, str(server.trace), "--json"])
        return code, json.loads(said.getvalue())

    with serve(tmp_path, TP, env={"INFERSAN": "1", **FAULTS}) as server:
        own, _, victim = strike(server, "foreign_hit")
        assert victim.tokens != server.right(own, 12)
        assert eventually(lambda: violations(server)[0]["tokens_escaped"] == 12)
        code, [answer] = command("control", "evict")
        assert code == 0 and re.fullmatch(r"engine 0: evicted \d+ blocks", *answer["said"])
        longer = own + victim.tokens[:6]  # the prompt's own entry is sound, and stays
        later = server.generate("later", longer, 4)
        assert (later.cached, later.tokens) == (60, server.right(longer, 4))

        assert command("control", "mode", "contain")[0] == 0
        own, _, victim = strike(server, "stale_position")
        assert victim.tokens == server.right(own, 12)
        [run] = read(server.trace)
        assert [p.mode for p in run.processes if p.info["role"] != "front end"] == [
            "contain",
            "contain",
        ]
        fields = "id", "role", "tokens_escaped", "action"
        assert [[*map(each.get, fields)] for each in command("affected")[1]["responses"]] == [
            ["victim-foreign_hit", "hurt", 12, "reported"],
            ["neighbour-foreign_hit", "exposed", None, "reported"],
            ["victim-stale_position", "hurt", 0, "recomputed"],
        ]
        code, told = command("report", "--request", "later")
        [story] = told["requests"]
        assert (code, story["ending"], story["settings"]["max_new_tokens"]) == (0, "length", 4)
        assert 0 < story["arrived"] < story["first_time"]
