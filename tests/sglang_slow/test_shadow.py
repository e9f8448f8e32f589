"""The shadow state and containment, under speculation and with a sliding-window pool."""

import contextlib
import json
import os
import random

import pytest

from lab.gaps import particular
from lab.models import prompt
from lab.sglang.server import TP, WINDOW, reply, serve
from lab.sglang.speculation import eagle, standalone
from lab.waiting import eventually
from tests.sglang.test_scheduler import CASES, FAULTS, strike, violations
from tests.sglang.test_traffic import SEEDS, round_of
from tests.sglang_slow.test_collective_layouts import DP_ATTENTION

TIGHT = "--chunked-prefill-size=48", "--max-total-tokens=400"
PAGES, MIXED, SERIAL = "--page-size=4", "--enable-mixed-chunk", "--disable-overlap-schedule"
# Functions, since a drafter is built on first use.
SERVERS = {
    "plain": lambda: (),
    "pages-mixed": lambda: (PAGES, MIXED),
    "serial": lambda: (SERIAL,),
    "ranks": lambda: (TP,),
    "window": lambda: (WINDOW,),
    "window-pages-mixed": lambda: (WINDOW, PAGES, MIXED),
    "window-no-cache": lambda: (WINDOW, "--disable-radix-cache"),
    "window-drafts": lambda: (WINDOW, PAGES, *standalone()),
    "window-eagle": lambda: (WINDOW, *eagle()),
    "window-eagle-pages": lambda: (WINDOW, PAGES, *eagle()),
    "drafts": standalone,
    "drafts-mixed": lambda: (MIXED, *standalone()),
    "drafts-serial": lambda: (SERIAL, PAGES, *standalone()),
    "drafts-ranks": lambda: (TP, *standalone()),
    "trees": lambda: standalone(2),
    "eagle": lambda: (PAGES, *eagle()),
}
UNAUDITED = {"INFERSAN_AUDIT": "0"}  # random faults would strike the replays too
RULES = "kv.written", "kv.ownership", "step.inputs", "device.slots", "device.finite"


def served(folder, name, *flags, **env):
    kind = "mixed" if "window" in name else "llama"
    env = {"INFERSAN": "contain", "SGLANG_INIT_NEW_TOKEN_RATIO": "0.01"} | env
    env["SGLANG_SWA_EVICTION_INTERVAL"] = "4"
    return serve(folder, *SERVERS[name](), *flags, kind=kind, env=env)


@pytest.mark.parametrize("name", [*SERVERS][4:])
def test_random_traffic_is_silent(tmp_path, name):
    with served(tmp_path, name, *TIGHT) as server:
        for seed in range(SEEDS + 1):
            round_of(server, seed, False)
        report = server.report()
    gaps = [gap for gap in particular(report) if gap["invariant"] in RULES]
    assert (report["violations"], report["errors"], gaps) == ([], [], [])
    assert all(report["checks"][rule] > 100 for rule in RULES)


@pytest.mark.parametrize("name", SERVERS)
def test_random_faults_change_no_token(tmp_path, name):
    """SGLang's own count of its slots is on, and would end a server that had lost one."""
    draw = random.Random(os.environ.get("LAB_SEED", "0"))
    prompts = {
        f"r{i}-": prompt(draw.randrange(2), draw.choice([0, 40, 64])) + prompt(i + 2, 1 + 5 * i)
        for i in range(10)
    }
    env = {
        "LAB_FAULT": "lab.sglang.faults.kv:at_random",
        "LAB_FAULT_RANK": str(int("rank" in name)),
    } | UNAUDITED
    with served(tmp_path, name, *TIGHT, **env) as server:
        for _ in range(2):
            replies = server.together(prompts, 20, return_logprob=True)
            right = [n for n in prompts if replies[n].tokens == server.right(prompts[n], 20)]
            assert all(n in right or "infersan" in (replies[n].error or "") for n in prompts)
            assert len(right) >= 5  # a request fails if it is struck again and again
        found = violations(server)
    assert sum(each["action"] == "recomputed" for each in found) >= 2
    assert not any(each["tokens_escaped"] for each in found)


def contains(server, cases, n=12):
    for fault, rule in cases.items():
        before = len(violations(server))
        own, other, victim = strike(server, fault, n)
        for tokens in own, other:
            assert server.generate("later", tokens, 4).tokens == server.right(tokens, 4), fault
        found, *others = violations(server)[before:]
        # That fault damages the neighbour's entry too, which is found when it is next read.
        assert [each["requests"] for each in others] == [["later"]] * (fault == "crossed_window")
        assert (found["invariant"], found["requests"]) == (rule, [f"victim-{fault}"])
        if fault == "altered_token":
            assert (victim.status, found["action"]) == (500, "failed")
        else:
            assert (victim.tokens, found["action"]) == (server.right(own, n), "recomputed"), fault
        assert found["tokens_escaped"] == 0


@pytest.mark.parametrize("name", ["drafts", "eagle"])
def test_each_fault_is_named_and_contained_under_speculation(tmp_path, name):
    env = FAULTS | {"LAB_FAULT": f"{FAULTS['LAB_FAULT']},lab.sglang.faults.kv:in_speculation"}
    own = dict.fromkeys(("kept_draft", "long_step", "altered_token"), "spec.rollback")
    with served(tmp_path, name, **env) as server:
        contains(server, own | CASES | own)


@pytest.mark.parametrize("name", ["window", "window-pages-mixed"])
def test_each_fault_is_named_and_contained_with_a_window(tmp_path, name):
    cases = {fault: CASES[fault] for fault in ("foreign_hit", "stray_write", "nan_in_cache")}
    with served(tmp_path, name, **FAULTS) as server:
        contains(
            server, cases | {"short_window": "kv.written", "crossed_window": "kv.identity"}, 24
        )


def test_a_node_that_a_running_request_locks_is_shunned_and_then_evicted(tmp_path):
    own, other, apart = prompt(1, 60), prompt(2, 60), prompt(3, 60)
    with served(tmp_path, "plain", **FAULTS) as server:
        for name, tokens in ("warm", own), ("apart", apart), ("first", other):
            server.generate(name, tokens, 1)
        with server.sent("neighbour", other, 440) as running:
            assert eventually(lambda: server.report()["checks"].get("device.finite", 0) > 5)
            assert server.generate("victim-foreign_hit", own, 4).tokens == server.right(own, 4)
            cached = [server.generate("meanwhile", each, 1).cached for each in (other, apart)]
            assert cached == [0, 59]
            assert reply(running).tokens[:40] == server.right(other, 40)
        assert [server.generate("after", other, 1).cached for _ in range(2)] == [0, 59]
        assert len(violations(server)) == 1
    assert "retired" not in server.log.read_text()


@pytest.mark.parametrize("name", ["plain", "drafts"])
def test_a_recomputed_request_keeps_its_place_in_its_grammar(tmp_path, name):
    fields = {"sampling_params": {"regex": "ab[c-x]{6}yz", "ignore_eos": False}}
    with served(tmp_path, name, "--grammar-backend=xgrammar", **FAULTS) as server:
        names = "sound", "victim-stale_position"
        sound, victim = (server.generate(each, prompt(1, 60), 20, **fields) for each in names)
        assert [found["action"] for found in violations(server)] == ["recomputed"]
    assert (victim.tokens, victim.error) == (sound.tokens, None)
    assert bytes(sound.tokens[8:10]) == b"yz"


def test_a_recomputed_prefill_has_its_prompts_logprobs(tmp_path):
    def logprobs(name):
        with server.sent(name, prompt(1, 100), 3, return_logprob=True, logprob_start_len=0) as sent:
            about = json.loads(sent.getresponse().read()).get("meta_info")
        if about is None:  # it was struck again and again
            return []
        both = about["input_token_logprobs"][1:] + about["output_token_logprobs"]
        return [each[0] for each in both]

    with contextlib.ExitStack() as stack:
        env = {"LAB_FAULT": "lab.sglang.faults.kv:at_random"} | UNAUDITED
        server = stack.enter_context(served(tmp_path, "plain", "--chunked-prefill-size=32", **env))
        first, *others = filter(None, (logprobs(f"r{i}") for i in range(12)))
        assert sum(found["action"] == "recomputed" for found in violations(server)) >= 2
    assert len(first) == 102 and len(others) > 5
    assert all(each == pytest.approx(first, abs=1e-3) for each in others)


def test_a_replica_of_data_parallel_attention_recomputes_by_itself(tmp_path):
    with served(tmp_path, "ranks", *DP_ATTENTION, **FAULTS) as server:
        names = "sound", "victim-stray_write", "later"
        server.generate("neighbour", prompt(1, 60), 1, routed_dp_rank=1)
        sound, *others = (server.generate(n, prompt(1, 60), 12, routed_dp_rank=1) for n in names)
        (found,) = violations(server)
    assert [each.tokens for each in others] == [sound.tokens] * 2
    assert (found["action"], found["engine"]) == ("recomputed", 1)
