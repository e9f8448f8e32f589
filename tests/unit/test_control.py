"""`infersan control`, against a real recorder and checker."""

import json
import os
import signal
import socket
import stat
import sys
from array import array

import pytest

from infersan.cli import main
from infersan.dashboards.metrics.series import sample
from infersan.events.reports import RankReport
from infersan.events.weights import Sum, Summed
from infersan.settings import Mode
from infersan.trace import sockets
from infersan.trace.follower import Follower
from infersan.trace.health import DEPARTS
from infersan.trace.reader import read
from lab.faults import mishaps
from tests.unit.invariants.test_weights_content import OTHER, SOUND
from tests.unit.server import Server, checker_of, start, until
from tests.unit.test_incidents import Flood
from tests.unit.test_ledger import TEXT
from tests.unit.traces import record_run


@pytest.fixture
def folder(tmp_path):
    """Longer than a socket's path may be."""
    return tmp_path / ("long" * 30)


@pytest.fixture
def serve(folder, request):
    def serve(mode="report"):
        server = Server(start(folder, mode, wait=5))
        request.addfinalizer(server.recorder.close)
        server.serve(20)
        assert server.recorder.sync()
        return server

    return serve


@pytest.fixture
def control(folder, capsys):
    def control(*words, code=0):
        capsys.readouterr()
        assert main(["control", *words, str(folder)]) == code
        return "".join(capsys.readouterr())

    return control


def test_a_switch_takes_effect_is_recorded_and_outlives_the_checker(serve, control, folder):
    server = serve()
    server.free_a_block_in_use()
    assert server.recorder.sync() and not server.done
    assert f"contain mode from step {server.steps + 1} on" in control("mode", "Contain")
    server.serve(40)
    server.free_a_block_in_use()
    server.link.gate()
    assert "mend_pool" in server.done
    [run] = read(folder)
    assert run.controls[0].command == "mode contain" and not run.errors
    [(labels, _)] = sample(Follower(folder))["infersan_info"]
    assert labels["mode"] == "contain"

    os.kill(old := checker_of(server.recorder), signal.SIGKILL)
    until(lambda: server.recorder.channel.restarts and server.recorder.channel.is_up)
    assert checker_of(server.recorder) != old
    assert json.loads(control("status", "--json"))[0]["mode"] == "contain"
    control("mode", "1")
    assert server.recorder.settings.mode is Mode.REPORT and not server.link.waits


def test_only_its_user_can_open_the_socket_and_it_goes_with_the_server(serve, folder):
    server = serve()
    [path] = folder.glob("*/*.sock")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    server.recorder.close()
    until(lambda: not path.exists())


def test_callers_that_say_nothing_or_nonsense_do_no_harm(serve, control, folder):
    server = serve()
    [trace] = folder.glob("*/*.infersan")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
        with sockets._address(trace) as address:
            silent.connect(address)
        assert not sockets.ask(trace, "strict", 10).is_done
        assert "evicts before its next step" in control("evict")
    server.serve(2)
    assert server.recorder.sync() and "evict: evicted" in control("status")


def test_refusals_say_why(serve, control, folder):
    record_run(folder, run="ended")
    assert "No live server" in control("evict", code=3)
    assert "takes a restart" in control("mode", "off", code=2)
    assert "not a mode" in control("mode", "contian", code=2)
    server = serve("strict")
    assert "INFERSAN=strict" in control("mode", "report", code=1)
    assert server.recorder.settings.mode is Mode.STRICT


def test_an_engine_that_may_not_act_is_not_made_to(serve, control):
    server = serve()
    server.recorder.doubt = "vllm 9.9 is not a tested release"
    os.kill(checker_of(server.recorder), signal.SIGKILL)  # the next is told of it
    until(lambda: server.recorder.channel.restarts and server.recorder.sync())
    assert "not a tested release" in control("mode", "contain", code=1)
    assert "not a tested release" in control("evict", code=1)
    assert not server.link.gates


@pytest.mark.parametrize("method", ["_refusal", "switched"])
def test_an_error_in_a_command_closes_the_socket_and_the_checks_go_on(
    method, serve, control, folder, monkeypatch
):
    monkeypatch.setattr(sys, "path", [*sys.path])
    mishaps.sabotage_checker(f"infersan.checker.control:ControlPort.{method}")
    server = serve()
    assert "hung up before it answered" in control("mode", "report", code=1)
    server.free_a_block_in_use()
    assert server.recorder.sync() and not server.recorder.channel.restarts
    assert "has no socket" in control("evict", code=1)
    [run] = read(folder)
    assert [each.where for each in run.errors] == ["the socket of `infersan control`"]
    assert run.violations[0].invariant == "kv.ownership"


def victim_runs(folder):
    engine = Flood(folder)
    engine.overwrite()
    engine.send(("b", TEXT, 8, [1, 2, 4]), granted=[4])
    engine.back(b=[10])
    return engine, engine.replica.sweep


def test_an_eviction_spares_sound_blocks_and_follows_a_running_victim(tmp_path):
    engine, sweep = victim_runs(tmp_path)
    sweep.order("evict")
    sweep.act()
    assert (engine.actions.evicted, engine.actions.failed) == ({2, 3, 4}, [])
    for position in 9, 10, 11, 12:
        is_new = position == 12
        engine.send(run=[("b", position, 1, [5] * is_new)], granted=[5] * is_new)
        engine.back(b=[10])
        sweep.act()
    assert 5 in engine.actions.evicted and sweep.has_work
    engine.end("b")
    sweep.act()
    assert not sweep.has_work


def test_a_switch_to_contain_fails_the_victims_that_still_run(tmp_path):
    engine, sweep = victim_runs(tmp_path)
    engine.replica.switch(contains=True)
    sweep.act()
    engine.end("b")
    assert (engine.actions.evicted, engine.actions.failed) == ({2, 3, 4}, ["b"])
    assert [(v.request, v.action) for v in engine.run.victims()[0]][-1] == ("b", "failed")


def test_a_switch_also_fails_a_victim_that_is_preempted(tmp_path):
    engine, sweep = victim_runs(tmp_path)
    engine.send(preempted=["b"])
    engine.back()
    engine.replica.switch(contains=True)
    sweep.act()
    assert engine.actions.failed == ["b"]


def test_a_wrong_model_fails_the_health_route_whenever_the_mode_is_contain(tmp_path):
    engine, seen = Flood(tmp_path), []
    engine.replica.judge_health(DEPARTS, is_unfit=True)
    for contains in False, True, False, True:
        engine.replica.switch(contains=contains)
        seen.append(engine.run.counters[DEPARTS])
    assert seen == [0, 1, 0, 1]


def test_what_was_cached_on_damaged_weights_is_suspect_after_they_are_mended(tmp_path):
    engine, other = Flood(tmp_path), [*range(50, 59)]

    def patrol(sums):
        weight = Sum("w", 0, 64, hash(sums), array("Q", sums).tobytes(), 0, False, 0)
        turn = Summed(engine.replica.ledger.step, [weight], 1, 0, 0, False, {})
        engine.replica.reported([RankReport(0, weights=[turn])])

    patrol(SOUND)
    patrol(OTHER)
    engine.prefill("b", other, (7, 8, 9))
    engine.end("b")
    patrol(SOUND)
    engine.visit("c", other, (7, 8, 10))
    assert engine.found == [("weights.content", ["b", "c"])]
    engine.replica.sweep.order("evict")
    engine.replica.sweep.act()
    assert {7, 8} <= engine.actions.evicted
