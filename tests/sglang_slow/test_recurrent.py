"""Checkpoints of recurrent state, on a hybrid model whose kernels the lab supplies."""

import pytest

from lab.models import prompt
from lab.sglang import audits, recurrent, speculation
from lab.sglang.server import reply, serve
from lab.waiting import eventually
from tests.sglang.test_traffic import SEEDS, round_of

INSTALL = f"{recurrent.__name__}:install"
LAZY = "--mamba-radix-cache-strategy=extra_buffer_lazy"


@pytest.mark.parametrize("flags", [(), ("--disable-overlap-schedule",), (LAZY,)])
def test_rows_that_pass_a_checkpoint_or_end_near_one_are_silent(tmp_path, flags):
    env = {"INFERSAN": "contain", "LAB_FAULT": INSTALL}
    prompts = {f"row-{length}": prompt(length, length) for length in range(50, 62)}
    with serve(tmp_path, *recurrent.FLAGS, *flags, kind="hybrid", env=env) as server:
        replies = server.together(prompts, 10)
        turn = prompts["row-61"] + replies["row-61"].tokens[:4]
        again = server.generate("again", turn, 4)
        report = server.report()
    assert (again.tokens, again.cached) == (server.right(turn, 4), recurrent.INTERVAL)
    assert (report["violations"], report["errors"]) == ([], [])


def test_a_state_that_is_saved_in_another_slot_is_caught_in_that_step(tmp_path):
    env = {"INFERSAN": "1", "LAB_FAULT": f"{INSTALL},{recurrent.__name__}:whole_track_buffer"}
    with serve(tmp_path, *recurrent.FLAGS, kind="hybrid", env=env) as server:
        server.generate("short", prompt(0, 10), 10)
        server.generate("long", prompt(1, 60), 10)
        (found,) = server.report()["violations"]
    assert (found["invariant"], found["requests"]) == ("device.slots", ["long"])
    assert found["expected"] == "a copy of the state after 64 tokens"


LAYOUTS = {
    "overlap": recurrent.FLAGS,
    "lazy-mixed": (*recurrent.FLAGS, LAZY, "--enable-mixed-chunk"),
    "serial-pages": (*recurrent.FLAGS, "--disable-overlap-schedule", "--page-size=16"),
    "no-buffer": ("--mamba-radix-cache-strategy=no_buffer", "--disable-overlap-schedule"),
    "drafts": recurrent.FLAGS,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_random_traffic_leaves_each_row_its_own_state(tmp_path, name):
    env = {"INFERSAN": "contain", "LAB_FAULT": INSTALL, "SGLANG_INIT_NEW_TOKEN_RATIO": "0.01"}
    tight = "--chunked-prefill-size=128", "--max-total-tokens=640", "--max-mamba-cache-size=32"
    tight += speculation.stubborn() if name == "drafts" else ()
    with serve(tmp_path, *LAYOUTS[name], *tight, kind="hybrid", env=env) as server:
        for seed in range(SEEDS + 2):
            round_of(server, seed, False)
        report = server.report()
    assert (report["violations"], report["errors"]) == ([], [])
    assert report["checks"]["state.continuity"] > 100 and report["checks"]["kv.identity"]


def test_a_row_that_starts_from_anothers_state_is_recomputed(tmp_path):
    env = {"INFERSAN": "contain", "LAB_FAULT": f"{INSTALL},{recurrent.__name__}:misplaced_states"}
    with serve(tmp_path, *recurrent.FLAGS, kind="hybrid", env=env) as server:
        turns = []
        for seed in 1, 2:
            turns.append(prompt(seed, 60) + server.generate("first", prompt(seed, 60), 8).tokens)
        assert server.generate("neighbour", turns[0], 2).cached == recurrent.INTERVAL
        assert server.generate("foreign_state", turns[1], 4).tokens == server.right(turns[1], 4)
        (found,) = server.report()["violations"]
        assert (found["invariant"], found["action"]) == ("state.continuity", "recomputed")
        assert (found["requests"], found["exposed"]) == (["foreign_state"], ["first"])

        before, own, other = server.report()["checks"]["device.finite"], prompt(3, 9), prompt(4, 5)
        with server.sent("running", other, 300) as running:
            assert eventually(lambda: server.report()["checks"]["device.finite"] > before)
            assert server.generate("shared_state", own, 6).tokens == server.right(own, 6)
            assert reply(running).tokens[:55] == server.right(other, 55)
        _, *found = server.report()["violations"]
    assert {each["invariant"] for each in found} == {"state.continuity"}
    assert {name for each in found for name in each["requests"]} == {"running", "shared_state"}


def speculating(folder, mode, fault=""):
    env = {"INFERSAN": mode, "LAB_FAULT": f"{INSTALL},{fault}", **audits.EAGERLY}
    env["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    return serve(folder, *recurrent.FLAGS, *speculation.stubborn(), kind="hybrid", env=env)


def test_accepted_and_rejected_drafts_and_a_hit_on_their_checkpoint_are_silent(tmp_path):
    prompts = {f"row-{n}": prompt(n, 20 + n) for n in range(6)}
    bias = {"logit_bias": {str(speculation.FAVOURITE): 2.6}}
    with speculating(tmp_path, "contain") as server:
        replies = server.together(prompts, 60, sampling_params=bias)
        favoured = [t == speculation.FAVOURITE for each in replies.values() for t in each.tokens]
        assert 0.1 < sum(favoured) / len(favoured) < 0.9
        clean = audits.passed(server, 3)["clean"]
        for name, tokens in prompts.items():
            turn = tokens + replies[name].tokens
            again = server.generate(f"again-{name}", turn, 8)
            assert (again.tokens, again.cached) == (server.right(turn, 8), recurrent.INTERVAL)
        assert audits.passed(server, clean + 3)["tokens"]["prefix-hit"]
        checks = server.report()["checks"]
    assert checks["state.continuity"] > 100 < checks["spec.rollback"]


def test_a_state_that_keeps_rejected_drafts_is_found_by_a_replay(tmp_path):
    with speculating(tmp_path, "1", f"{recurrent.__name__}:rejected_drafts_kept") as server:
        assert server.generate("one", prompt(1, 20), 24).tokens != server.right(prompt(1, 20), 24)
        assert server.first("model.replay")["requests"] == ["one"]


def test_a_verification_in_anothers_state_is_recomputed(tmp_path):
    own, other = prompt(3, 9), prompt(4, 5)
    with speculating(tmp_path, "contain", f"{recurrent.__name__}:misplaced_states") as server:
        with server.sent("running", other, 300) as running:
            assert eventually(lambda: server.report()["checks"].get("spec.rollback"))
            assert server.generate("shared_state", own, 6).tokens == server.right(own, 6)
            assert reply(running).tokens[:55] == server.right(other, 55)
        found = server.report()["violations"]
    assert {(each["invariant"], each["action"]) for each in found} == {
        ("state.continuity", "recomputed")
    }
