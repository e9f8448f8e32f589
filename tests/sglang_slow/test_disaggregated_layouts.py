"""Other layouts of a prefill and a decode server."""

import contextlib

import pytest

from lab.models import prompt
from lab.sglang.disaggregated import pair
from lab.sglang.server import TP, reply
from lab.waiting import eventually

CROWDED = "--max-total-tokens=160", "--num-reserved-decode-tokens=1"


@pytest.mark.parametrize(
    "decode",
    [
        [TP],
        ["--disaggregation-decode-enable-radix-cache"],
        ["--disable-overlap-schedule", *CROWDED],
    ],
    ids=["two ranks", "radix cache", "retraction without overlap"],
)
def test_healthy_traffic_is_silent(tmp_path, decode):
    prompts = {f"healthy-{i}": prompt(0, 10) + prompt(i + 1, 3) for i in range(4)}
    with pair(tmp_path, env={"INFERSAN": "contain"}, decode=decode) as servers:
        with contextlib.ExitStack() as stack:
            sent = {n: stack.enter_context(servers.sent(n, prompts[n], 50)) for n in prompts}
            replies = {name: reply(connection) for name, connection in sent.items()}
        again = servers.ask("again", prompts["healthy-0"], 50)
        assert servers.violations() == []
        assert servers.decode.report()["paths"]["transfer"] == 5
    assert again.tokens == replies["healthy-0"].tokens
    assert any(each.retractions for each in replies.values()) == (CROWDED[0] in decode)
    for name, each in replies.items():
        assert each.tokens == servers.decode.right(prompts[name], 50)


def test_a_fault_in_the_second_decode_rank_s_load_names_that_rank(tmp_path):
    name, tokens = "ignored_failure-broken_link", prompt(1, 50)
    with pair(tmp_path, TP, env={"INFERSAN": "contain"}) as servers:
        assert servers.ask(name, tokens, 400).error
        assert servers.ask("later", tokens, 4).tokens == servers.decode.right(tokens, 4)
        (found,) = eventually(servers.violations)
    assert (found["invariant"], found["ranks"]) == ("transfer.outcome", [1])
    assert found["action"] == "failed"


def test_without_deferred_release_only_an_abort_in_mid_load_is_a_hazard(tmp_path):
    env = {"INFERSAN": "contain", "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": "0"}
    name, tokens = "aborted-slow_wire", prompt(1, 50)
    with pair(tmp_path, env=env) as servers:
        assert servers.ask("healthy", tokens, 4).tokens == servers.decode.right(tokens, 4)
        assert servers.ask("broken_link", tokens, 4).status == 500
        with servers.sent(name, prompt(2, 50), 4) as connection:
            assert eventually(lambda: servers.struck("slow_wire", name))
            servers.decode.abort(name)
            assert reply(connection).error
        (found,) = eventually(servers.violations)
    assert (found["invariant"], found["severity"]) == ("transfer.lease", "hazard")
    assert found["requests"] == [name]
