"""Traffic for SGLang's audits, and the wait for their verdicts."""

import contextlib
import random
import time
from typing import Any

from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang.server import POOL, Reply, Server, reply
from lab.waiting import eventually

EAGERLY = {"INFERSAN_AUDIT": "50%"}
_CROWD, _TOKENS = 6, 24
_EXTRAS: list[dict[str, Any]] = [
    {},
    {"return_logprob": True, "logprob_start_len": 0},
    {"sampling_params": {"presence_penalty": 1.5, "logit_bias": {"7": 3}}},
    {"sampling_params": {"ignore_eos": False}, "cache_salt": "a"},
]


def crowd(server: Server, seed: int, *, shares: bool = True) -> dict[str, Reply]:
    """Greedy requests of several lengths and settings, some with a prefix in common."""
    draw = random.Random(seed)
    with contextlib.ExitStack() as stack:
        sent = {}
        for number in range(_CROWD):
            own = prompt(draw.randrange(2), draw.choice([0, 33, 64]))
            own += prompt(f"{seed}-{number}", draw.choice([1, 9, 70]))
            name, extra = f"{seed}-{number}-", _EXTRAS[number % len(_EXTRAS)]
            extra = extra if shares else extra | {"cache_salt": name}
            sent[name] = stack.enter_context(server.sent(name, own, _TOKENS, **extra))
        return {name: reply(connection) for name, connection in sent.items()}


def passed(server: Server, count: int) -> dict[str, Any]:
    """The report's audits, once so many are clean. Anything else that is found fails."""

    def is_settled() -> bool:
        report = server.report()
        return bool(report["audits"]["clean"] >= count or report["violations"] or report["errors"])

    eventually(is_settled, 30)
    report = server.report()
    audits: dict[str, Any] = report["audits"]
    assert (report["violations"], report["errors"]) == ([], []), (report, server.log)
    assert audits["clean"] >= count and not audits["inconclusive"], audits
    return audits


def fill_cache(server: Server) -> None:
    """With entries so short that an eviction leaves next to nothing over."""
    for turn in range(POOL // 16 // 8 + 2):
        server.together({f"fill-{turn}-{n}": prompt(f"fill-{turn}-{n}", 16) for n in range(8)}, 1)


def outpace_replays(server: Server, wanted: int = 3, seconds: float = 45) -> int:
    """Takes each slot that comes free with a short request, and among those sends longer ones.
    Returns how many of the longer ones have passed their audit, up to `wanted`."""
    deadline, turn, clean = time.monotonic() + seconds, 0, 0
    while clean < wanted and time.monotonic() < deadline:
        turn += 1
        server.generate(f"long-{turn}", prompt(f"long-{turn}", 150), 4)
        for number in range(4):
            server.generate(f"short-{turn}-{number}", prompt(f"short-{turn}-{number}", 16), 1)
        (run,) = read(server.trace)
        clean = sum(a.outcome == "clean" and a.request.startswith("long") for a in run.audits())
    return min(clean, wanted)
