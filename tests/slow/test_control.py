"""`infersan control` on servers of several ranks or replicas, and with KV connectors."""

import contextlib
import io
import json
import os

import pytest

import infersan
from infersan.cli import main
from infersan.trace.reader import read
from lab import models
from lab.connectors import store
from lab.engines import disaggregated, driver, hosts, parallel, streams
from lab.engines.driver import Job
from lab.engines.parallel import DP, EP, PP, TP
from lab.faults import worker
from lab.models import oracle
from lab.scenarios import on_call
from lab.scenarios.defects import prompt
from lab.scenarios.on_call import ALICE, ANSWER, BOB
from lab.trial import trial
from lab.waiting import eventually


def control(folder, *words):
    """What each engine core answered, in the order of their engines."""
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(["control", *words, str(folder), "--json"]) == 0, said.getvalue()
    return sorted(line for answer in json.loads(said.getvalue()) for line in answer["said"])


def modes(folder):
    processes = (each for run in read(folder) for each in run.processes)
    return [each.mode for each in processes if each.info["role"] in ("engine core", "worker")]


@pytest.mark.parametrize("layout", [TP, PP], ids=["tp", "pp"])
def test_every_rank_follows_a_switch(tmp_path, layout):
    on_call.close_an_incident(tmp_path, layout)


@pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle())
@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", DP), ("moe", (*DP, EP))], ids=["apart", "lockstep"]
)
def test_every_data_parallel_replica_obeys(tmp_path, kind, layout):
    def are_right(name, tokens):
        right = engine.right(tokens, ANSWER)
        asked = (engine.complete(f"{name}-{n}", tokens, ANSWER, replica=n) for n in (0, 1))
        return [reply.tokens == right for reply in asked]

    env = {"INFERSAN": "1", "LAB_FAULT": "lab.faults.scheduler:colliding_hashes"}
    with (
        hosts.alone() as host,
        host.entered(),
        parallel.engine(tmp_path, *layout, kind=kind, env=env) as engine,
    ):
        assert are_right("alice", ALICE) == [True, True]
        assert are_right("bob", BOB) == [False, False]
        assert eventually(lambda: len(engine.report()["violations"]) == 2)
        assert [line[:8] for line in control(engine.trace, "evict")] == ["engine 0", "engine 1"]
        assert are_right("bob-again", BOB) == [True, True]
        assert len(control(engine.trace, "mode", "contain")) == 2
        assert are_right("alice-again", ALICE) == [True, True]
        assert {*modes(engine.trace)} == {"contain"}
        control(engine.trace, "mode", "report")
        assert are_right("carol", BOB) == [True, True]  # containment left neither prefix cached
        assert are_right("dave", ALICE) == [False, False]
        assert eventually(lambda: len(engine.report()["violations"]) == 6)
        assert {*modes(engine.trace)} == {"report"}
        report = engine.report()
    for number in 0, 1:
        commands = [each["command"] for each in report["controls"] if each["engine"] == number]
        assert commands == ["evict", "mode contain", "mode report"]
        actions = [each["action"] for each in report["violations"] if each["engine"] == number]
        assert actions == ["reported", "recomputed", "reported"]
    assert report["internal_errors"] == 0


def test_a_prefill_and_a_decode_server_obey_one_command(tmp_path):
    def is_right(name, tokens):
        return pair.ask(name, tokens, ANSWER).tokens == oracle.greedy(pair.model, tokens, ANSWER)

    with disaggregated.pair(tmp_path, env={"INFERSAN": "1"}) as pair:
        first, second = prompt(1, 150), prompt(2, 150)
        assert not is_right("shifted_blocks-1", first)
        assert not is_right("heir", first)  # from the decode server's own cache
        assert len(control(tmp_path, "evict")) == 2
        assert is_right("later", first)
        assert len(control(tmp_path, "mode", "contain")) == 2
        assert is_right("shifted_blocks-2", second)
        assert pair.consumer.struck("shifted_blocks", "shifted_blocks-2")
        assert is_right("healthy", prompt(3, 150))
        assert {*modes(tmp_path)} == {"contain"}
        actions = {tuple(each["requests"]): each["action"] for each in pair.violations()}
    assert actions == {
        ("cmpl-shifted_blocks-1-0", "cmpl-heir-0"): "reported",
        ("cmpl-shifted_blocks-2-0",): "recomputed",
    }


@pytest.mark.parametrize("connector", ["offloading", "unknown"])
@pytest.mark.parametrize("when", ["cached", "displaced", "never"])
def test_what_a_store_has_of_spoiled_blocks_is_not_loaded_after_an_eviction(connector, when):
    """`when` tells whether the pool still has those blocks at the time of the command."""
    model, tokens, sound = models.tiny("llama"), prompt(12, 100), prompt(13, 100)
    right = oracle.greedy(model, tokens, ANSWER)

    def scenario():
        def ask(name, tokens):
            return driver.run(llm, [Job(name, tokens, ANSWER)])[name]

        def displace(seed):
            for n in range(3):
                ask(f"filler-{seed}-{n}", prompt(100 * seed + n, 150))

        streams.install()
        worker.foreign_prompt()
        config = streams.config() if connector == "offloading" else store.config()
        small = {"num_gpu_blocks_override": 12, "max_model_len": 192}
        llm = driver.start(model, kv_transfer_config=config, max_num_batched_tokens=64, **small)
        ask("sound", sound)
        assert ask("victim", tokens).tokens != right
        assert infersan.check(llm)
        if when == "displaced":
            displace(1)
        if when != "never":
            control(os.environ["INFERSAN_DIR"], "evict")
        displace(2)
        return ask("heir", tokens).tokens == right, ask("sound-again", sound).cached_tokens

    run = trial(scenario, "1", {"INFERSAN_AUDIT": "0"})
    assert run.value == (when != "never", 96)


def test_a_block_that_was_spoiled_while_it_filled_is_not_loaded_after_an_eviction():
    """The fault is in a decode, and the conversation's next turn would load that block."""
    model, tokens = models.tiny("llama"), prompt(12, 100)

    def scenario():
        def ask(name, tokens, count=ANSWER):
            return driver.run(llm, [Job(name, tokens, count)])[name]

        worker.foreign_block()
        small = {"num_gpu_blocks_override": 12, "max_model_len": 192}
        llm = driver.start(model, kv_transfer_config=store.config(), **small)
        jobs = [Job("neighbour", prompt(11, 90), 40), Job("victim", tokens, 40)]
        turn = tokens + driver.run(llm, jobs)["victim"].tokens
        assert infersan.check(llm)
        for n in range(4):
            ask(f"filler-{n}", prompt(100 + n, 150))
        control(os.environ["INFERSAN_DIR"], "evict")
        sound = prompt(100, 150)  # it was the next to use the victim's last, unfilled block
        return ask("next-turn", turn).cached_tokens, ask("filler-again", sound).cached_tokens

    assert trial(scenario, "1", {"INFERSAN_AUDIT": "0"}).value == (0, 128)
