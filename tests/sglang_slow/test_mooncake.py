"""Disaggregation over SGLang's default transport, which is real Mooncake over TCP."""

import ctypes.util

import pytest

from lab.engines import environments, hosts
from lab.models import prompt
from lab.sglang.disaggregated import pair
from lab.sglang.server import TP, reply
from lab.waiting import eventually
from tests.sglang.test_transfer_content import (
    BUSY_DEVICE,
    FAULTS,
    RULE,
    N,
    assert_contained,
    serve_right,
)
from tests.sglang_slow.test_transfer_content import CHUNKED, CONTAIN, SIDE_BUFFERS, assert_silent

pytestmark = [
    pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle()),
    pytest.mark.skipif(not ctypes.util.find_library("ibverbs"), reason="needs libibverbs"),
]


@pytest.fixture
def mooncake(tmp_path):
    environments.mooncake()  # while a registry can be reached

    def start(*flags, env=None, prefill=(), **options):
        variables = CONTAIN | (env or {})
        return pair(
            tmp_path,
            *flags,
            env=variables,
            prefill=[CHUNKED, *prefill],
            transport="mooncake",
            **options,
        )

    with hosts.alone() as host, host.entered():
        yield start


@pytest.mark.parametrize("by_socket", ["0", "1"], ids=["metadata in memory", "metadata by socket"])
def test_healthy_loads_are_silent_and_damaged_ones_are_failed(mooncake, by_socket):
    env = {"SGLANG_MOONCAKE_SEND_AUX_TCP": by_socket}
    with mooncake("--page-size=16", env=env, shims=[BUSY_DEVICE]) as servers:
        assert_silent(servers)
        assert servers.gaps(RULE) == []
        for seed, (fault, where) in enumerate(FAULTS.items(), 200):
            assert_contained(servers, fault, prompt(seed, 40), where)
        serve_right(servers, {"healthy-later": prompt(3, 5)})
        assert len(servers.violations()) == len(FAULTS)


@pytest.mark.parametrize("name", ["sparse indexer", "recurrent state", "sliding window"])
def test_a_side_buffer_that_is_damaged_or_not_sent_is_named(mooncake, name):
    flags, kind, shims, first, every = SIDE_BUFFERS[name]
    with mooncake(*flags, kind=kind, shims=shims) as servers:
        assert_silent(servers)
        assert_contained(servers, "flipped_side_bit", prompt(7, 40), first)
        assert_contained(servers, "unsent_side_buffer", prompt(8, 40), every)


def test_a_load_of_other_tokens_or_one_that_has_not_ended_well_is_failed(mooncake):
    def rules(name):
        return [each["invariant"] for each in eventually(lambda: servers.violations(name))]

    with mooncake(prefill=[TP]) as servers:
        serve_right(servers, {"healthy": prompt(1, 100)})
        route = servers.route()
        with (
            servers.prefill.sent("crossed", prompt(2, 50), N, **route),
            servers.decode.sent("crossed", prompt(3, 50), N, **route) as connection,
        ):
            assert (reply(connection).tokens, rules("crossed")) == ([], ["transfer.identity"])
        name = "ignored_failure-broken_link"
        assert (servers.ask(name, prompt(4, 50), N).tokens, rules(name)) == (
            [],
            ["transfer.outcome"],
        )
        with servers.sent(name := "first_report-held_link", prompt(5, 50), N) as connection:
            assert (reply(connection).tokens, rules(name)) == ([], ["transfer.order"])
            servers.open_link(name)
        serve_right(servers, {"healthy-later": prompt(6, 50)})
        assert len(servers.violations()) == 3
