"""Collectives: what stock vLLM makes of each fault, the remaining faults, and more layouts."""

import contextlib
import json
import os
import signal
import time
import urllib.request

import psutil
import pytest

from infersan.trace.reader import read
from lab.engines import driver, hosts, parallel, ranks
from lab.engines.disaggregated import eventually, reply
from lab.engines.parallel import DP, EP, PP, TP, first
from lab.engines.server import wait_until_healthy
from lab.engines.versions import runners
from lab.scenarios import programs
from lab.scenarios.defects import prompt

LIMIT = 4
SLACK = 3  # for a loaded machine, on top of the promised two seconds
OFF = {"INFERSAN": "0", "LAB_FAULT_SECONDS": "2"}
ON = {"INFERSAN": "1", "INFERSAN_STALL_SECONDS": str(LIMIT), "LAB_FAULT_SECONDS": str(LIMIT + 4)}
DEEP = {**ON, "INFERSAN_DEEP": "1"}
TOKENS = prompt(1, 100)
NGRAM = next(runner for runner in runners() if runner.has_ngram)
DRAFTS = f"--speculative-config={json.dumps(driver.ngram(3))}"

needs_hosts = pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle())
each_runner = pytest.mark.parametrize("runner", runners(), ids=lambda runner: runner.name)


def assert_silent(report):
    assert (report["violations"], report["internal_errors"]) == ([], 0)
    assert report["checks"]["collective.sequence"] > 0


@pytest.fixture
def private_host():
    if hosts.obstacle():
        pytest.skip(hosts.obstacle())
    with hosts.alone() as host, host.entered():
        yield


class TestUnguarded:
    @pytest.fixture
    def engine(self, tmp_path):
        with parallel.engine(tmp_path, TP, env=OFF) as started:
            yield started

    @pytest.mark.parametrize("fault", ["skipped", "frozen"])
    def test_a_request_hangs_while_health_is_200(self, engine, fault):
        with pytest.raises(TimeoutError):
            engine.complete(f"victim-{fault}", TOKENS, 8, timeout=10)
        assert engine.struck_at(f"victim-{fault}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"{engine.server.url}/health").status == 200

    @pytest.mark.parametrize("fault", ["mis_sized", "killed"])
    def test_the_server_dies(self, engine, fault):
        assert engine.complete(f"victim-{fault}", TOKENS, 8).status == 500
        assert engine.struck_at(f"victim-{fault}")
        assert eventually(lambda: engine.server.process.poll() is not None, 60)

    @pytest.mark.parametrize("fault", ["retyped", "transposed", "partial_sum"])
    def test_the_answer_is_wrong_and_so_is_a_later_one_from_the_cache(self, engine, fault):
        for name in f"victim-{fault}", "twin":
            answer = engine.complete(name, TOKENS, 8)
            assert answer.status == 200
            assert answer.tokens != engine.right(TOKENS, 8)

    @pytest.mark.parametrize("fault", ["slow", "compiling"])
    def test_the_answer_is_only_late(self, engine, fault):
        assert engine.complete(f"victim-{fault}", TOKENS, 8).tokens == engine.right(TOKENS, 8)
        assert engine.struck_at(f"victim-{fault}")


class TestFaults:
    @pytest.mark.parametrize("fault", ["retyped", "transposed"])
    def test_a_mismatch_that_gloo_carries_is_named(self, fault, tmp_path):
        with parallel.engine(tmp_path, TP, env=ON) as engine:
            assert engine.wrong_answers() == []  # of two ranks, only history tells which is right
            violation = engine.provoke(f"victim-{fault}", "collective.sequence")
        assert (violation["ranks"], violation["requests"]) == ([1], [f"cmpl-victim-{fault}-0"])

    @each_runner
    @pytest.mark.parametrize("rank", [0, 1])
    @pytest.mark.parametrize(
        ("fault", "word"),
        [("skipped", "skipped"), ("slow", "slow"), ("killed", "dead"), ("frozen", "frozen")],
    )
    def test_either_rank_is_named_in_a_stall(self, fault, word, rank, runner, tmp_path):
        name, env = f"victim-{fault}", {**ON, **runner.env, "LAB_FAULT_RANK": str(rank)}
        with parallel.engine(tmp_path, TP, env=env) as engine:
            stall = engine.provoke(name, "collective.stall")
        assert word in stall["message"]
        assert (stall["ranks"], stall["requests"]) == ([rank], [f"cmpl-{name}-0"])
        assert engine.delay(name, stall) < LIMIT + 2 + SLACK

    def test_a_stall_in_one_pipeline_stage_blames_no_rank_that_only_waits(self, tmp_path):
        with parallel.engine(tmp_path, TP, PP, env=ON) as engine:
            assert engine.complete("victim-slow-decoding", TOKENS, 8).status == 200
            violations = engine.report()["violations"]
        stalls = [found for found in violations if found["invariant"] == "collective.stall"]
        assert {tuple(stall["ranks"]) for stall in stalls} == {(1,)}

    def test_a_last_stage_that_freezes_where_no_call_waits_for_it_is_named(self, tmp_path):
        with parallel.engine(tmp_path, PP, env=ON) as engine:
            assert engine.complete("last", TOKENS, 1).status == 200
            processes = psutil.Process(engine.server.process.pid).children(recursive=True)
            (stage,) = (
                each for each in processes if "Worker_PP1" in str(each.as_dict(["cmdline"]))
            )
            stage.suspend()
            began = time.time()
            try:
                stall = first(engine.report, "collective.stall")
            finally:
                stage.resume()
        assert (stall["ranks"], stall["requests"]) == ([1], []) and "frozen" in stall["message"]
        assert stall["time"] / 1e9 - began < LIMIT + 2 + SLACK

    @pytest.mark.usefixtures("private_host")
    def test_a_dispatch_of_more_rows_than_declared_is_named(self, tmp_path):
        env = {**ON, "LAB_FAULT_RANK": "0"}
        with parallel.engine(tmp_path, *DP, EP, kind="moe", env=env) as engine:
            violation = engine.provoke("victim-overfull", "stage.sizes")
        assert violation["actual"] == "101 sent, 100 declared"
        assert violation["requests"] == ["cmpl-victim-overfull-0"]

    @pytest.mark.parametrize(
        ("program", "word"),
        [(programs.killed, "dead"), (programs.frozen, "frozen"), (programs.dawdling, "slow")],
    )
    def test_a_plain_program_names_the_rank_that_never_came(self, program, word, tmp_path):
        with ranks.world(program, tmp_path, env=ON) as world:
            stall = first(world.report, "collective.stall")
        assert word in stall["message"]
        assert stall["ranks"] == [2]

    def test_checkers_that_are_replaced_during_a_wait_do_not_count_it_anew(self, tmp_path):
        limit = 15
        env = {**ON, "INFERSAN_STALL_SECONDS": str(limit)}
        with ranks.world(programs.dawdling, tmp_path, env=env) as world:
            time.sleep(limit - 5)
            [run], killed = read(tmp_path), time.time_ns()
            assert run.violations == []
            for process in run.processes:
                os.kill(process.info["checker"], signal.SIGKILL)
            stall = first(world.report, "collective.stall")
        assert stall["ranks"] == [2] and "dawdling" in "\n".join(stall["details"])
        assert (stall["time"] - killed) / 1e9 < limit - 2


class TestHealthy:
    @pytest.mark.parametrize(
        ("kind", "args", "env"),
        [
            *(pytest.param("llama", [TP], r.env, id=f"tp-{r.name}") for r in runners()),
            pytest.param("llama", [TP, PP], {}, id="tp-pp"),
            pytest.param("llama", [PP, "--max-num-batched-tokens=32"], {}, id="pp-chunked"),
            pytest.param("llama", [TP, "--no-async-scheduling"], {}, id="tp-sync"),
            pytest.param("llama", [TP, "--no-enforce-eager"], {}, id="tp-warm-up"),
            pytest.param("llama", [TP, DRAFTS], NGRAM.env, id="tp-drafts"),
            pytest.param("hybrid", [TP], {}, id="tp-hybrid"),
            pytest.param("moe", [TP, EP], {}, id="tp-ep"),
            pytest.param("llama", [TP], {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, id="tp-spawn"),
        ],
    )
    def test_a_layout_is_silent(self, kind, args, env, tmp_path):
        self.live_and_stop(tmp_path, kind, args, env)

    @pytest.mark.usefixtures("private_host")
    @each_runner
    @pytest.mark.parametrize(
        ("kind", "args"),
        [("llama", [TP]), ("moe", []), ("moe", [EP]), ("moe", [TP, EP])],
        ids=["dense-tp", "moe", "ep", "tp-ep"],
    )
    def test_a_data_parallel_layout_is_silent(self, kind, args, runner, tmp_path):
        self.live_and_stop(tmp_path, kind, [*DP, *args], runner.env)

    def live_and_stop(self, folder, kind, args, env):
        with parallel.engine(folder, *args, kind=kind, env={**DEEP, **env}) as engine:
            assert engine.wrong_answers(1) == []
            time.sleep(LIMIT + 2)
            assert engine.wrong_answers(2) == []
            assert engine.stop() is not None
        assert_silent(engine.report())

    def test_a_plain_program_with_a_file_store_is_silent(self, tmp_path):
        with ranks.world(programs.varied, tmp_path, env=DEEP, file_store=True) as world:
            assert world.join() == [0, 0, 0]
        assert_silent(world.report())

    def test_a_rank_that_compiles_for_longer_than_the_limit_is_no_stall(self, tmp_path):
        with parallel.engine(tmp_path, TP, env=ON) as engine:
            assert engine.complete("victim-compiling", TOKENS, 8).tokens == engine.right(TOKENS, 8)
            assert engine.struck_at("victim-compiling")
            assert engine.stop() is not None
        assert_silent(engine.report())

    @pytest.mark.usefixtures("private_host")
    @pytest.mark.parametrize(
        ("kind", "args"),
        [("llama", [TP]), ("llama", [PP]), ("moe", [*DP, EP])],
        ids=["tp", "pp", "ep"],
    )
    def test_sigterm_in_the_middle_of_traffic_is_silent(self, kind, args, tmp_path):
        with parallel.engine(tmp_path, *args, kind=kind, env=ON) as engine:
            with engine.sent("long", TOKENS, 400):
                assert eventually(lambda: engine.report()["steps"] > 5)
                assert eventually(lambda: engine.report()["checks"].get("collective.sequence"))
                engine.server.process.terminate()
                time.sleep(LIMIT + 2)
            assert engine.stop() is not None  # vLLM waits for the client to hang up
        assert engine.report()["steps"] < 400
        assert_silent(engine.report())


@needs_hosts
class TestTwoHosts:
    @contextlib.contextmanager
    def replica(self, folder, env):
        """TP=2, with the scheduler and rank 0 on one host and rank 1 on the other."""
        with hosts.pair() as (near, far), contextlib.ExitStack() as stack:

            def start(host, name, *args):
                common = TP, "--nnodes=2", f"--master-addr={near.address}"
                started = parallel.engine(
                    folder / name, *common, *args, env={**env, **host.env}, wait=False
                )
                with host.entered():
                    return stack.enter_context(started)

            head = start(near, "head", "--node-rank=0")
            other = start(far, "other", "--node-rank=1", "--headless")
            with near.entered():
                wait_until_healthy(head.server, 120)
                yield head, other, far

    def test_a_healthy_replica_is_silent_on_both(self, tmp_path):
        with self.replica(tmp_path, DEEP) as (head, other, _):
            assert head.wrong_answers(1) == []
            time.sleep(LIMIT + 2)
            assert head.wrong_answers(2) == []
            assert head.stop() is not None
            assert other.stop() is not None
        assert_silent(head.report())
        assert other.report()["violations"] == []

    @pytest.mark.parametrize(
        ("fault", "word"),
        [("skipped", "skipped"), ("slow", "slow"), ("killed", "dead"), ("frozen", "frozen")],
    )
    def test_the_head_names_the_far_rank(self, fault, word, tmp_path):
        name = f"victim-{fault}"
        with self.replica(tmp_path, ON) as (head, other, _):
            assert head.wrong_answers() == []
            stall = head.provoke(name, "collective.stall")
        assert other.struck_at(name)
        assert word in stall["message"]
        assert (stall["ranks"], stall["requests"]) == ([1], [f"cmpl-{name}-0"])

    def test_the_head_names_a_host_that_drops_off_the_network(self, tmp_path):
        with self.replica(tmp_path, ON) as (head, other, far), head.sent("victim-slow", TOKENS, 8):
            assert eventually(lambda: other.struck_at("victim-slow"))
            far.unplug()
            assert first(head.report, "collective.stall")["ranks"] == [1]

    def test_an_idle_host_that_drops_off_is_named(self, tmp_path):
        with self.replica(tmp_path, ON) as (head, _, far):
            assert head.wrong_answers(1) == []
            time.sleep(1.5)  # until the head has heard of its last call
            far.unplug()
            stall = first(head.report, "collective.stall")
        assert (stall["ranks"], stall["requests"]) == ([1], [])

    def test_a_partial_sum_on_the_far_rank_is_recomputed(self, tmp_path):
        with self.replica(tmp_path, {**DEEP, "INFERSAN": "contain"}) as (head, other, _):
            with head.sent("victim-partial_sum", TOKENS, 8) as connection:
                assert reply(connection).tokens == head.right(TOKENS, 8)
            assert other.struck_at("victim-partial_sum")
            assert first(head.report, "collective.agreement")["action"] == "recomputed"

    def test_a_healthy_plain_program_is_silent(self, tmp_path):
        with (
            hosts.pair() as (near, far),
            ranks.world(programs.varied, tmp_path, env=DEEP, hosts=[near, far, far]) as world,
        ):
            assert world.join() == [0, 0, 0]
        assert_silent(world.report())
