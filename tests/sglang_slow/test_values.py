"""The rules on values under speculation, other kinds of cache and several ranks."""

import itertools
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang import recurrent, speculation, texts
from lab.sglang.sampling import crowd
from lab.sglang.server import ADMIN, TP, WINDOW, serve
from lab.waiting import eventually

SEEDS = int(os.environ.get("LAB_SEEDS", "2"))
TOKENS = prompt(1, 16)  # too few for a checkpoint of recurrent state
FAULTS = "lab.sglang.faults.values"
ENV = {"INFERSAN": "contain", "LAB_FAULT": f"{FAULTS}:install"}
ENV["SGLANG_INIT_NEW_TOKEN_RATIO"] = "0.01"
RULES = "sampler.choice", "device.inputs", "device.finite", "weights.content", "output.text"
SERVERS = {
    "chain": lambda: ("llama", *speculation.standalone()),
    "tree": lambda: ("llama", *speculation.standalone(2), "--disable-overlap-schedule"),
    "eagle": lambda: ("llama", *speculation.eagle()),
    "window": lambda: ("mixed", WINDOW, "--dtype=bfloat16", "--page-size=4"),
    "hybrid": lambda: ("hybrid", *recurrent.FLAGS),
    "hybrid-drafts": lambda: ("hybrid", *recurrent.FLAGS, *speculation.stubborn()),
    "ranks": lambda: ("llama", TP, "--max-total-tokens=500"),
}


def silent(server):
    report = server.report()
    assert (report["violations"], report["errors"]) == ([], [])
    assert [gap for gap in report["not_covered"] if gap["invariant"] in RULES] == []
    return report["checks"]


@pytest.mark.parametrize("name", SERVERS)
def test_random_settings_are_silent_and_each_fault_is_named(tmp_path, name):
    kind, *flags = SERVERS[name]()
    flags += ["--grammar-backend=xgrammar", "--chunked-prefill-size=48"]
    kernels = {"LAB_FAULT": f"{recurrent.__name__}:install,{FAULTS}:install"}
    with serve(
        tmp_path, *flags, kind=kind, env=ENV | kernels if kind == "hybrid" else ENV
    ) as server:
        replies = [each for seed in range(SEEDS) for each in crowd(server, seed, grammars=True)]
        sent = sum(len(each.tokens) for each in replies)
        assert eventually(lambda: server.report()["checks"]["sampler.choice"] >= sent > 100, 10)
        checks = silent(server)
        assert all(checks[rule] for rule in RULES)
        right = server.generate("sound", TOKENS, 12).tokens
        for fault, rule in {
            "foreign_sample": "sampler.choice",
            "foreign_input": "device.inputs",
            "dead_model": "device.finite",
        }.items():
            victim = server.generate(f"victim-{fault}", TOKENS, 12)
            assert "infersan" in victim.error if victim.error else victim.tokens == right
            assert server.first(rule)["requests"] == [f"victim-{fault}"]
        if not any(gap["invariant"] == "kv.written" for gap in server.report()["not_covered"]):
            server.generate("writer", cached := prompt(7, 100), 2)
            server.generate("victim-flipped_kv", cached, 100)
            assert server.first("kv.content")["requests"] == ["victim-flipped_kv"]
        server.generate("victim-flipped_weight", TOKENS, 12)
        assert "layers.1." in server.first("weights.content")["message"]


def test_a_fault_of_the_second_rank_alone_is_named(tmp_path):
    with serve(tmp_path, TP, env=ENV | {"LAB_FAULT_RANK": "1"}) as server:
        server.generate("victim-foreign_input", TOKENS, 30)
        found = server.first("device.inputs")
        assert (found["requests"], found["ranks"]) == (["victim-foreign_input"], [1])


@pytest.mark.parametrize("flag", [TP, "--pp-size=2"])
def test_a_damaged_weight_of_the_second_rank_fails_each_request_until_a_reload(tmp_path, flag):
    with serve(tmp_path, ADMIN, flag, env=ENV | {"LAB_FAULT_RANK": "1"}) as server:
        right = server.generate("sound", TOKENS, 12).tokens
        server.generate("victim-flipped_weight", TOKENS, 12)
        found = server.first("weights.content")
        assert (found["ranks"], found["action"]) == ([1], "failed")
        for number in range(3):
            later = server.generate(f"later-{number}", TOKENS, 12)
            assert "infersan" in later.error and not later.tokens
        (run,) = read(server.trace)
        listed = {each.request for each in run.victims()[0]}
        assert listed >= {"victim-flipped_weight", "later-0", "later-1", "later-2"}
        assert server.call("/update_weights_from_disk", {"model_path": server.model})[0] == 200
        names = (f"mended-{number}-" for number in itertools.count())
        assert eventually(lambda: server.generate(next(names), TOKENS, 12).tokens == right)
        report = server.report()
    assert len(report["violations"]) == 1
    assert [gap for gap in report["not_covered"] if gap["invariant"] == "weights.content"] == []


PAGES, WHOLE_PAGES = "--page-size=16", {"LAB_FAULT": f"{FAULTS}:install,{FAULTS}:whole_pages"}


@pytest.mark.parametrize("flag", [TP, "--disable-radix-cache", "--disable-overlap-schedule"])
def test_a_nan_does_not_pass_to_the_next_user_of_its_page(tmp_path, flag):
    with serve(tmp_path, PAGES, flag, env=ENV | WHOLE_PAGES) as server:
        for name in "sound", "victim-nan_kv", "next", "last":
            tokens = prompt(name, 18)
            assert server.generate(name, tokens, 8).tokens == server.right(tokens, 8)
        (found,) = server.report()["violations"]
    assert (found["invariant"], found["requests"]) == ("device.finite", ["victim-nan_kv"])
    assert "zeroed 2 blocks" in found["action_detail"]


def test_nor_does_a_nan_that_a_replay_has_made(tmp_path):
    env = ENV | WHOLE_PAGES | {"INFERSAN": "1", "LAB_NAN_IN_REPLAYS": "1"}
    with serve(
        tmp_path, PAGES, "--max-total-tokens=96", "--disable-radix-cache", env=env
    ) as server:
        server.generate("first", prompt(1, 40), 8)
        server.first("model.replay")
        tokens = prompt(2, 50)  # it ends in a page that the replay had
        assert server.generate("next", tokens, 2).tokens == server.right(tokens, 2)
        assert {each["invariant"] for each in server.report()["violations"]} == {"model.replay"}


def retrained(model, folder):
    shutil.copytree(model, folder)
    weights = {name: each * 1.01 for name, each in load_file(f"{model}/model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def test_updates_and_released_memory_are_silent_and_an_unloaded_weight_is_named(tmp_path):
    env = {"INFERSAN": "1", "LAB_FAULT": f"{FAULTS}:unloaded_weight,lab.sglang.cpu:memory_saver"}
    with serve(tmp_path, ADMIN, "--enable-memory-saver", env=env) as server:
        for route, body in (
            ("/release_memory_occupation", {}),
            ("/resume_memory_occupation", {}),
            (
                "/update_weights_from_disk",
                {"model_path": retrained(server.model, tmp_path / "new")},
            ),
        ):
            assert server.call(route, body)[0] == 200
        before = server.report()["checks"]["weights.content"]
        server.generate("after", TOKENS, 12)
        assert eventually(lambda: server.report()["checks"]["weights.content"] > 2 * before)
        (found,) = server.report()["violations"]
    assert found["message"].startswith('no load has written "model.layers.1.input_layernorm')


@pytest.mark.parametrize(
    ("family", "flags"),
    [("byte-fallback", ()), ("byte-level", ("--incremental-streaming-output",))],
)
def test_stops_special_tokens_and_partial_characters_are_silent(tmp_path, family, flags):
    tokenizer = texts.tokenizer(tmp_path / "tokenizer", family)
    with serve(tmp_path, tokenizer, *flags, env=ENV) as server:
        for seed in range(SEEDS):
            texts.crowd(server, 100 * seed)
        assert eventually(lambda: silent(server)["output.text"] >= 12 * SEEDS, 10)
        server.generate("victim-sliced_text", TOKENS, 12)
        assert server.first("output.text")["requests"] == ["victim-sliced_text"]


def test_a_check_of_values_that_breaks_sets_off_no_other_rule(tmp_path):
    faults = ",".join(f"lab.sglang.faults.values:{each}" for each in ("install", "broken_check"))
    with serve(tmp_path, env={"INFERSAN": "contain", "LAB_FAULT": faults}) as server:
        replies = server.together({"beside": TOKENS[:9], "victim-broken_check": TOKENS}, 12)
        turn = TOKENS + replies["victim-broken_check"].tokens
        assert server.generate("later", turn, 4).cached > len(TOKENS)
        report = server.report()
    assert turn == TOKENS + server.right(TOKENS, 12)
    assert (report["violations"], report["internal_errors"]) == ([], 1)
