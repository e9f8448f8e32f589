"""A real prefill server of two ranks and a real decode server, over NIXL."""

import contextlib

import pytest

from infersan.records import Transfer
from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang.disaggregated import pair
from lab.sglang.server import TP, reply
from lab.waiting import eventually

N = 6


@pytest.fixture(scope="module")
def reporting(tmp_path_factory):
    env = {"INFERSAN": "1", "INFERSAN_STALL_SECONDS": "4"}
    prefill = TP, "--chunked-prefill-size=64"
    with pair(tmp_path_factory.mktemp("reporting"), env=env, prefill=prefill) as servers:
        yield servers


@pytest.fixture(scope="module")
def containing(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("containing"), {"INFERSAN": "contain"}
    small = "--max-total-tokens=192", "--num-reserved-decode-tokens=8"  # slots are soon reused
    with pair(folder, "--page-size=16", env=env, prefill=[TP], decode=small) as servers:
        yield servers


def named(servers, name, rule):
    def look():
        return [found for found in servers.violations(name) if found["invariant"] == rule]

    return eventually(look)


def only(servers, name):
    """A busy machine may also exceed the short stall limit."""
    (found,) = [each for each in servers.violations(name) if each["severity"] != "stall"]
    return found


def events(server, name):
    records = (record for run in read(server.trace) for record in run.records())
    return [each for each in records if isinstance(each, Transfer) and each.request == name]


@contextlib.contextmanager
def held(servers, name, tokens):
    """The last prefill rank's last chunk is in flight until the end of the block."""
    with servers.sent(name, tokens, N) as connection:
        try:
            assert eventually(lambda: servers.struck("held_link", name))
            yield connection
        finally:
            servers.open_link(name)
    assert eventually(lambda: len(events(servers.prefill, name)) == 2)  # its slots are safe again


@pytest.mark.parametrize("mode", ["reporting", "containing"])
def test_healthy_traffic_with_aborts_and_a_failed_link_is_silent(request, mode):
    servers = request.getfixturevalue(mode)
    prompts = {f"healthy-{i}": prompt(0, 40) + prompt(i + 1, 1 + 31 * i) for i in range(4)}
    with contextlib.ExitStack() as stack:
        sent = {name: stack.enter_context(servers.sent(name, prompts[name], N)) for name in prompts}
        answers = {name: reply(connection).tokens for name, connection in sent.items()}
    assert answers == {name: servers.decode.right(prompts[name], N) for name in prompts}

    with held(servers, "healthy-in-flight-held_link", prompt(5, 50)) as connection:
        servers.decode.abort("healthy-in-flight-held_link")
        assert reply(connection).error
    with servers.decode.sent("healthy-unsent", prompt(6, 50), N, **servers.route()) as connection:
        assert eventually(lambda: events(servers.decode, "healthy-unsent"))
        servers.decode.abort("healthy-unsent")
        assert reply(connection).error
    assert servers.ask("healthy-broken_link", prompt(7, 50), N).status == 500
    last = prompt(8, 50)
    assert servers.ask("healthy-last", last, N).tokens == servers.decode.right(last, N)

    found = [each for each in servers.violations() if "healthy" in str(each["requests"])]
    # A busy machine may exceed the short stall limit of the reporting pair.
    assert [each for each in found if mode == "containing" or each["severity"] != "stall"] == []
    report = servers.decode.report()
    assert report["paths"]["transfer"] >= 8
    assert all(report["checks"][f"transfer.{rule}"] >= 5 for rule in ("order", "lease", "outcome"))
    assert any("another tensor-parallel size" in gap for gap in servers.gaps("transfer.content"))
    assert report["checks"]["transfer.identity"] >= len(prompts)


def test_both_sides_record_a_transfer_once(reporting):
    reporting.ask("recorded", prompt(10, 50), N)
    load = events(reporting.decode, "recorded")
    assert [each.event for each in load] == ["issued", "landed", "credited", "read"]
    assert (load[0].end, len(load[0].blocks)) == (50, 50)
    assert load[0].peer == f"127.0.0.1:{reporting.port}"
    assert eventually(lambda: len(events(reporting.prefill, "recorded")) > 1)
    send = events(reporting.prefill, "recorded")
    assert [(each.direction, each.event) for each in send] == [
        ("send", "issued"),
        ("send", "credited"),
    ]
    assert len(send[0].blocks) == 50


def test_a_commit_before_the_last_prefill_rank_has_finished_is_caught(reporting):
    name, tokens = "first_report-held_link", prompt(11, 50)
    with held(reporting, name, tokens) as connection:
        answer = reply(connection)
    assert answer.status == 200
    assert answer.tokens != reporting.decode.right(tokens, N)
    found = only(reporting, name)
    assert (found["invariant"], found["severity"]) == ("transfer.order", "corruption")
    assert (found["ranks"], found["actual"]) == ([0], "1 of 2 had not finished")
    assert found["tokens_escaped"] > 0


def test_a_commit_that_did_not_wait_is_a_hazard_when_the_race_was_won(reporting):
    tokens = prompt(12, 50)
    assert reporting.ask("won_race", tokens, N).tokens == reporting.decode.right(tokens, N)
    found = only(reporting, "won_race")
    assert (found["invariant"], found["severity"]) == ("transfer.order", "hazard")


def test_a_failure_that_is_taken_for_a_success_is_caught(reporting):
    name, tokens = "ignored_failure-broken_link", prompt(13, 50)
    answer = reporting.ask(name, tokens, N)
    assert answer.status == 200
    assert answer.tokens != reporting.decode.right(tokens, N)
    found = only(reporting, name)
    assert (found["invariant"], found["actual"]) == ("transfer.outcome", "1 of 2 handles failed")


def test_a_stuck_transfer_is_a_stall_on_both_sides(reporting):
    name, tokens = "stuck-held_link", prompt(14, 50)
    with held(reporting, name, tokens) as connection:
        assert eventually(lambda: len(named(reporting, name, "step.progress")) == 2)
        reporting.open_link(name)
        assert reply(connection).tokens == reporting.decode.right(tokens, N)
    send, load = reporting.violations(name)
    assert send["message"].startswith(f'the send of request "{name}"')
    assert send["ranks"] == [1]
    assert load["message"].startswith(f'the load of request "{name}" from 127.0.0.1')


@pytest.mark.parametrize("how", ["for other tokens", "under another cache salt"])
def test_a_request_that_a_router_pairs_with_anothers_prefill_is_failed(containing, how):
    name, own, route = f"paired {how}", prompt(30, 50), containing.route()
    theirs, fields = (prompt(31, 50), {}) if "tokens" in how else (own, {"cache_salt": "theirs"})
    with containing.prefill.sent("other", theirs, N, **route, **fields):
        answer = containing.decode.generate(name, own, N, **route)
    assert (answer.status, answer.tokens) == (500, [])
    (found,) = containing.violations(name)
    assert (found["invariant"], found["action"]) == ("transfer.identity", "failed")
    assert (found["actual"], found["tokens_escaped"]) == (f"KV computed {how}", 0)


def test_an_early_commit_is_failed_before_a_token_leaves(containing):
    name = "first_report-held_link"
    with held(containing, name, prompt(15, 50)) as connection:
        answer = reply(connection)
    assert (answer.status, answer.tokens) == (500, [])
    (found,) = containing.violations(name)
    assert (found["invariant"], found["action"]) == ("transfer.order", "failed")
    assert found["tokens_escaped"] == 0
    tokens = prompt(16, 50)
    assert containing.ask("later", tokens, N).tokens == containing.decode.right(tokens, N)


def test_slots_that_are_freed_under_a_load_are_caught_and_their_next_user_failed(containing):
    name = "freed_destination-held_link"
    with held(containing, name, prompt(17, 100)) as connection:
        containing.decode.abort(name)
        assert reply(connection).error
        (found,) = named(containing, name, "transfer.lease")
        assert found["message"].startswith("the pool freed")
        assert found["action"] == "reported"
        with containing.decode.sent("heir", prompt(18, 100), N, **containing.route()) as heir:
            assert reply(heir).status == 500
    (found,) = containing.violations("heir")
    assert (found["invariant"], found["action"]) == ("transfer.lease", "failed")
    assert f'the load of "{name}" still writes' in found["message"]
