"""Traffic for SGLang's audits, and the wait for their verdicts."""

import contextlib
import random
from typing import Any

from lab.models import prompt
from lab.sglang.server import Reply, Server, reply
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
