"""No false alarm on random traffic. LAB_SEEDS sets how many rounds each server gets."""

import contextlib
import os
import random

import pytest

from lab.gaps import particular
from lab.models import prompt
from lab.sglang.server import serve

SEEDS = int(os.environ.get("LAB_SEEDS", "1"))
SERVERS = {
    "priority": ("--enable-priority-scheduling", "--max-running-requests=3"),
    "pages": ("--page-size=4", "--enable-mixed-chunk", "--schedule-policy=lpm"),
    "no-cache": ("--disable-radix-cache",),
}
EXTRAS = [
    *({}, {"stream": True}, {"cache_salt": "a"}, {"extra_key": "b"}),
    {"return_logprob": True, "logprob_start_len": 0},
]


def round_of(server, seed, has_priority):
    draw = random.Random(seed)
    with contextlib.ExitStack() as stack:
        sent = []
        for i in range(14):
            tokens = prompt(draw.randrange(3), draw.choice([0, 7, 40, 64]))
            tokens += prompt(draw.randrange(5), draw.choice([1, 2, 30, 70]))
            sampling = {
                "temperature": draw.choice([0, 1]),
                "ignore_eos": False,
                "n": draw.choice([1, 1, 1, 2]),
                "stop_token_ids": draw.sample(range(256), 3),
            }
            extra = dict(draw.choice(EXTRAS))
            if has_priority:
                extra["priority"] = 20 * draw.randrange(3)
            name, length = f"{seed}-{i}-", draw.choice([0, 1, 2, 30, 60])
            request = server.sent(name, tokens, length, sampling_params=sampling, **extra)
            sent.append(stack.enter_context(request))
            if draw.random() < 0.2:
                server.abort(f"{seed}-{draw.randrange(i + 1)}-")
        for connection in sent:
            connection.getresponse().read()


@pytest.mark.parametrize("name", SERVERS)
def test_random_traffic_is_silent(tmp_path, name):
    env = {"INFERSAN": "contain", "SGLANG_INIT_NEW_TOKEN_RATIO": "0.01"}
    flags = "--chunked-prefill-size=48", "--max-total-tokens=320", *SERVERS[name]
    with serve(tmp_path, *flags, env=env) as server:
        for seed in range(SEEDS):
            round_of(server, seed, name == "priority")
        report = server.report()
    assert (report["violations"], report["errors"], particular(report)) == ([], [], [])
    assert report["checks"]["kv.written"] > 10


def test_a_session_ends_the_tracking_of_slots_and_says_so(tmp_path):
    with serve(tmp_path, env={"INFERSAN": "strict"}) as server:
        server.generate("before", prompt(1, 40), 3)
        server.call("/open_session", {"capacity_of_str_len": 1000, "session_id": "s"})
        for turn in range(2):
            reply = server.generate(f"turn-{turn}", prompt(turn, 20), 3, session_params={"id": "s"})
            assert len(reply.tokens) == 3
        for name in ("after", "under a new checker", "again"):
            assert server.generate(name, prompt(1, 40), 3).tokens == server.right(prompt(1, 40), 3)
            if name == "after":
                server.kill_checker()
        report = server.report()
    assert (report["violations"], report["errors"]) == ([], [])
    assert (
        "a session" in {gap["invariant"]: gap["reason"] for gap in particular(report)}["kv.written"]
    )
