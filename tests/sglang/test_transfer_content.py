"""The bytes of a transfer between real servers of two ranks each, over NIXL."""

import contextlib

import pytest

from infersan.trace.affected import affected
from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang.disaggregated import pair
from lab.sglang.faults import damage
from lab.sglang.server import TP, reply
from lab.waiting import eventually

N, RULE = 4, "transfer.content"
BUSY_DEVICE = f"{damage.__name__}:busy_device"
FAULTS = {
    "flipped_bit": '"layer 0"',
    "swapped_pages": '"layer 0", "layer 1"',
    "foreign_page": '"layer 0", "layer 1"',
    "unsent_layer": '"layer 1"',
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("content"), {"INFERSAN": "contain"}
    chunked = ["--chunked-prefill-size=64"]
    with pair(folder, TP, "--page-size=16", env=env, prefill=chunked, shims=[BUSY_DEVICE]) as both:
        yield both


def checks(servers):
    return servers.decode.report()["checks"].get(RULE, 0)


def serve_right(servers, prompts):
    with contextlib.ExitStack() as stack:
        sent = {name: stack.enter_context(servers.sent(name, prompts[name], N)) for name in prompts}
        replies = {name: reply(connection) for name, connection in sent.items()}
    for name, tokens in prompts.items():
        assert replies[name].tokens == servers.decode.right(tokens, N), name
    return replies


def assert_contained(servers, name, tokens, where):
    answer = servers.ask(name, tokens, N)
    assert (answer.status, answer.tokens) == (500, [])
    (found,) = eventually(lambda: servers.violations(name))
    assert (found["invariant"], found["action"], found["tokens_escaped"]) == (RULE, "failed", 0)
    assert found["message"].endswith(f"than were sent, in {where}")
    listed = [each for each in affected(read(servers.decode.trace)).responses if each.id == name]
    assert [(each.role, each.action, each.tokens_escaped) for each in listed] == [
        ("hurt", "failed", 0)
    ]
    return found


def test_chunks_prefix_hits_partial_pages_and_an_abort_are_silent(servers):
    before = checks(servers)
    serve_right(servers, {"healthy-first": prompt(0, 150)})
    prompts = {f"healthy-{n}": prompt(0, 150)[:48] + prompt(n, n) for n in (1, 16, 90)}
    assert all(each.cached == 48 for each in serve_right(servers, prompts).values())
    with servers.sent(name := "healthy-held_link", prompt(1, 50), N) as connection:
        assert eventually(lambda: servers.struck("held_link", name))
        servers.decode.abort(name)
        assert reply(connection).error
        servers.open_link(name)
    assert eventually(lambda: checks(servers) >= before + 2 * 4)
    assert [each for each in servers.violations() if "healthy" in str(each["requests"])] == []
    assert servers.gaps(RULE) == []


def test_damage_that_only_the_second_rank_gets_is_named_and_no_token_leaves(servers):
    for seed, (fault, where) in enumerate(FAULTS.items(), 200):
        assert assert_contained(servers, fault, prompt(seed, 40), where)["ranks"] == [1]
        assert servers.struck(fault, fault)
    serve_right(servers, {"healthy-later": prompt(3, 5)})
    assert len(servers.violations()) == len(FAULTS)
