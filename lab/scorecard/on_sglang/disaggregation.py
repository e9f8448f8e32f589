"""Defects of prefill and decode on separate servers."""

import contextlib
import json

from lab.models import prompt
from lab.scorecard.case import Case, Seen, folder, struck
from lab.sglang.disaggregated import pair
from lab.sglang.server import reply
from lab.waiting import eventually

N = 40


def freed_under_a_write(defective: bool) -> Seen:
    """The heir's own load comes from a second prefill server, and is over when the write lands."""
    env = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": "0" if defective else "1"}
    small = "--max-total-tokens=192", "--num-reserved-decode-tokens=8"  # slots are soon reused
    tokens, name = prompt(1, 100), "aborted-slow_wire"
    with contextlib.ExitStack() as stack:
        servers = stack.enter_context(pair(folder(), "--page-size=16", env=env, decode=small))
        other = stack.enter_context(servers.with_another_prefill())
        with servers.sent(name, prompt(0, 100), N) as connection:
            assert eventually(lambda: servers.struck("slow_wire", name))
            struck()
            servers.decode.abort(name)
            reply(connection)
        if not defective:  # the heir waits for the slots, until that write is over
            servers.open_link(name)
        with other.sent("heir", tokens, N, stream=True) as connection:
            lines = connection.getresponse()
            next(lines)
            servers.open_link(name)
            chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        got = chunks[-1].get("output_ids", [])
        return Seen(wrong=got != servers.decode.right(tokens, N)[: len(got)], failed=len(got) < N)


CASES = [
    Case(
        42,
        "sglang-1.0",
        "Unmodified, with deferred release off and a slow write",
        freed_under_a_write,
        note="With deferred release off no peer says when it has stopped, so this is a hazard.",
    )
]
