"""`infersan control`, `affected` and `report --request` on SGLang."""

import contextlib
import io
import json

import pytest

from infersan.cli import main
from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang.server import TP, reply, serve
from lab.sglang.speculation import standalone
from lab.waiting import eventually
from tests.sglang.test_scheduler import FAULTS, strike, violations


def command(server, *words):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        code = main([*words, str(server.trace), "--json"])
    return code, json.loads(said.getvalue() or "{}")


def story(server, name):
    def ended():
        told = command(server, "report", "--request", name)[1].get("requests", ())
        return [each for each in told if each.get("finished")]

    (only,) = eventually(ended, 10)
    return only


def responses(server):
    fields = "id", "role", "tokens_escaped", "action"
    return [[*map(each.get, fields)] for each in command(server, "affected")[1]["responses"]]


def test_an_error_in_passing_on_a_mode_does_not_reach_the_scheduler(tmp_path):
    env = {"INFERSAN": "1", "LAB_FAULT": "lab.faults.mishaps:broken_spread"}
    with serve(tmp_path, env=env) as server:
        assert main(["control", "mode", "contain", str(server.trace)]) == 0
        tokens = prompt(1, 40)
        assert server.generate("later", tokens, 4).tokens == server.right(tokens, 4)
        [error] = eventually(lambda: read(server.trace)[0].errors)
        assert error.where == "the passing on of a new mode"
        assert eventually(lambda: server.report()["checks"]["kv.written"])


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_an_idle_server_has_told_each_requests_story_and_counted_its_tokens(tmp_path, drafts):
    flags = standalone() if drafts else ()
    with serve(tmp_path, *flags, env={"INFERSAN": "1", **FAULTS}) as server:
        body = {"model": "tiny", "prompt": "a story", "max_tokens": 7, "temperature": 0}
        answer = json.loads(server.call("/v1/completions", body)[1])
        told = story(server, answer["id"])
        assert (told["ending"], told["generated"]) == ("length", 7)

        tokens = prompt(5, 30)
        stop = {"stop_token_ids": server.right(tokens, 5)[-1:], "ignore_eos": False}
        stopped = server.generate("stopped", tokens, 30, sampling_params=stop)
        told = story(server, "stopped")
        assert (told["ending"], told["generated"]) == ("stop", len(stopped.tokens))

        strike(server, "foreign_hit")
        assert (
            story(server, "victim-foreign_hit")["sources"][0]["request"] == "neighbour-foreign_hit"
        )
        assert responses(server)[0] == ["victim-foreign_hit", "hurt", 12, "reported"]

        assert command(server, "control", "mode", "contain")[0] == 0
        strike(server, "stale_position")
        told = story(server, "victim-stale_position")
        assert (told["generated"], told["preemptions"], len(told["admissions"])) == (12, 1, 2)
        assert [(each["action"], each["tokens_escaped"]) for each in told["harm"]] == [
            ("recomputed", 0)
        ]


def test_an_eviction_leaves_a_victim_running_and_caches_nothing_more_of_it(tmp_path):
    own, name = prompt(1, 60), "victim-stale_position"
    with serve(tmp_path, env={"INFERSAN": "1", **FAULTS}) as server:
        with server.sent(name, own, 440) as running:
            server.first("device.slots")
            [answer] = command(server, "control", "evict")[1]
            assert answer["said"][0].endswith("left 1 victim running")
            longer = own + reply(running).tokens[:50]
        later = server.generate("later", longer, 4)
        assert (later.cached, later.tokens) == (60, server.right(longer, 4))
        assert len(violations(server)) == 1


def test_ranks_change_modes_under_load_and_list_what_only_the_second_contained(tmp_path):
    env = {"INFERSAN": "1", **FAULTS, "LAB_FAULT_RANK": "1"}
    with serve(tmp_path, TP, env=env) as server:
        with server.sent("long", prompt(3, 20), 300) as running:
            for mode in "contain", "report", "contain":
                assert command(server, "control", "mode", mode)[0] == 0
            assert reply(running).tokens[:30] == server.right(prompt(3, 20), 30)
        own, _, victim = strike(server, "foreign_hit")
        assert victim.tokens == server.right(own, 12)
        assert eventually(lambda: server.log.read_text().count("kv.identity: request"))
        assert eventually(lambda: len(responses(server)) == 2)
        assert responses(server) == [
            ["victim-foreign_hit", "hurt", 0, "recomputed"],
            ["neighbour-foreign_hit", "exposed", None, "recomputed"],
        ]
