"""A prefill and a decode server on one card, joined by NIXL."""

import os
from pathlib import Path

from lab.engines import hosts
from lab.gpu.catalog import ON_CPU, PROGRESS
from lab.gpu.hangs import described
from lab.gpu.sglang.sides import CONTAIN, Seen
from lab.models import prompt
from lab.sglang import disaggregated
from lab.waiting import eventually

_UCX = {"UCX_TLS": "tcp,self,cuda_copy,cuda_ipc", "UCX_NET_DEVICES": "lo"}
_RULES = {
    **dict.fromkeys(("swapped_pages", "foreign_page", "unsent_layer"), "transfer.content"),
    "ignored_failure-broken_link": "transfer.outcome",
    "won_race": "transfer.order",
}
_CHECKED = [f"transfer.{each}" for each in ("order", "identity", "content")]


def nixl_pair() -> Seen:
    folder, env = Path(os.environ["INFERSAN_DIR"]).parent, CONTAIN if ON_CPU else CONTAIN | _UCX
    chunked = ["--chunked-prefill-size=64"]
    with (
        hosts.like_a_pod(),
        disaggregated.pair(folder, "--page-size=16", env=env, prefill=chunked) as pair,
    ):
        prompts = [prompt(0, 48) + prompt(n + 1, 5 + 31 * n) for n in range(2 if ON_CPU else 8)]
        statuses = {pair.ask(f"healthy-{n}", each, 10).status for n, each in enumerate(prompts)}
        found, checks = pair.violations(), pair.decode.report()["checks"]
        counts = {rule: checks.get(rule, 0) for rule in _CHECKED}
        is_healthy = statuses == {200} and not found and all(counts.values())
        seen: Seen = {"healthy": (is_healthy, [statuses, counts, described(found)])}
        for fault, rule in _RULES.items():
            print(PROGRESS, seen, flush=True)
            answer = pair.ask(fault, prompt(fault, 40), 4)
            found = eventually(lambda fault=fault: pair.violations(fault), 5)
            is_safe = not answer.tokens or fault == "won_race"  # which is only a hazard
            is_named = rule in {each["invariant"] for each in found}
            seen[fault] = is_named and is_safe, [answer.status, described(found)]
    return seen
