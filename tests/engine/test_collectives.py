"""Collectives over gloo, in real vLLM and in plain torch: the culprit is named, and nobody else."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from infersan.instrument.collectives import stacks
from infersan.instrument.torch import groups
from infersan.records import Collective
from infersan.trace.reader import read
from lab.engines import hosts, parallel, ranks
from lab.engines.parallel import DP, EP, PP, TP, first
from lab.scenarios import programs
from lab.scenarios.defects import prompt
from lab.waiting import eventually

LIMIT = 3
SLACK = 3  # for a loaded machine, on top of the promised two seconds
ON = {"INFERSAN": "1", "INFERSAN_STALL_SECONDS": str(LIMIT), "LAB_FAULT_SECONDS": str(LIMIT + 3)}
DEEP = {**ON, "INFERSAN_DEEP": "1"}

needs_hosts = pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle())


def assert_silent(report, *checked):
    assert (report["violations"], report["internal_errors"]) == ([], 0)
    assert [rule for rule in checked if not report["checks"].get(rule)] == []


def collectives(folder):
    records = (record for run in read(folder) for record in run.records())
    return [record for record in records if isinstance(record, Collective)]


class TestVllm:
    def test_a_skipped_all_reduce_names_the_rank_and_the_request(self, tmp_path):
        name = "victim-skipped-decoding"
        with parallel.engine(tmp_path, TP, env=ON) as engine:
            stall = engine.provoke(name, "collective.stall")
            divergence = first(engine.report, "collective.sequence")
        assert "skipped" in stall["message"]
        assert (stall["ranks"], stall["requests"]) == ([1], [f"cmpl-{name}-0"])
        assert "execute_model" in "\n".join(stall["details"])
        assert engine.delay(name, stall) < LIMIT + 2 + SLACK
        assert (divergence["ranks"], divergence["severity"]) == ([1], "corruption")

    def test_a_mis_sized_all_reduce_is_named_though_gloo_ends_a_rank_over_it(self, tmp_path):
        with parallel.engine(tmp_path, TP, env=ON) as engine:
            assert engine.wrong_answers(count=1) == []  # of two ranks, history tells which is right
            violation = engine.provoke("victim-mis_sized", "collective.sequence")
        assert violation["ranks"] == [1]
        assert violation["requests"] == ["cmpl-victim-mis_sized-0"]
        assert "100" in violation["expected"] and "101" in violation["actual"]

    def test_a_slow_rank_is_named_once_with_its_stack_and_serving_goes_on(self, tmp_path):
        tokens = prompt(1, 100)
        with parallel.engine(tmp_path, TP, env=ON) as engine:
            assert engine.complete("victim-slow", tokens, 4).tokens == engine.right(tokens, 4)
            violations = engine.report()["violations"]
        [stall] = [found for found in violations if found["invariant"].startswith("collective")]
        assert (stall["invariant"], stall["ranks"]) == ("collective.stall", [1])
        assert "slow" in stall["message"]
        assert "_dawdle" in "\n".join(stall["details"])
        assert LIMIT <= engine.delay("victim-slow", stall) < LIMIT + 2 + SLACK

    def test_a_killed_rank_is_named_without_waiting_for_the_limit(self, tmp_path):
        name = "victim-killed-decoding"
        with parallel.engine(tmp_path, TP, env={**ON, "INFERSAN_STALL_SECONDS": "600"}) as engine:
            stall = engine.provoke(name, "collective.stall")
        assert "dead" in stall["message"]
        assert (stall["ranks"], stall["requests"]) == ([1], [f"cmpl-{name}-0"])

    def test_a_partial_sum_is_recomputed_and_leaves_nothing_in_the_cache(self, tmp_path):
        tokens, env = prompt(1, 100), {"INFERSAN": "contain", "INFERSAN_DEEP": "1"}
        with parallel.engine(tmp_path, TP, env=env) as engine:
            for name in "victim-partial_sum", "twin":
                assert engine.complete(name, tokens, 8).tokens == engine.right(tokens, 8)
            [violation] = engine.report()["violations"]
        assert violation["invariant"] == "collective.agreement"
        assert violation["requests"] == ["cmpl-victim-partial_sum-0"]
        assert (violation["action"], violation["tokens_escaped"]) == ("recomputed", 0)
        assert 1 in violation["ranks"]

    @pytest.mark.parametrize("layout", [TP, PP], ids=["tp", "pp"])
    def test_traffic_idleness_and_shutdown_are_silent(self, layout, tmp_path):
        with parallel.engine(tmp_path, layout, env=DEEP) as engine:
            self.live_and_stop(engine)
        assert_silent(engine.report(), "collective.sequence", "collective.stall")
        records = collectives(engine.trace)
        assert {record.rank for record in records} == {0, 1}
        assert {record.phase for record in records} >= {"prefill", "decode"}
        if layout == TP:
            assert_silent(engine.report(), "collective.agreement")

    @needs_hosts
    def test_data_and_expert_parallelism_are_silent(self, tmp_path):
        with (
            hosts.alone() as host,
            host.entered(),
            parallel.engine(tmp_path, *DP, EP, kind="moe", env=DEEP) as engine,
        ):
            self.live_and_stop(engine)
        assert_silent(engine.report(), "collective.sequence", "collective.stall", "stage.sizes")

    def live_and_stop(self, engine):
        assert engine.wrong_answers(1) == []
        time.sleep(LIMIT + 2)
        assert engine.wrong_answers(2, count=1) == []
        assert engine.stop() is not None


def test_a_call_into_vllms_deep_gemm_counts_as_compiling(monkeypatch):
    from vllm.utils import deep_gemm

    def look(*_, **__):
        return stacks.sample_stack(threading.get_ident()).excuse

    monkeypatch.setattr(deep_gemm, "_lazy_init", lambda: None)
    monkeypatch.setattr(deep_gemm, "_fp8_gemm_nt_impl", look)
    assert (look(), deep_gemm.fp8_gemm_nt(is_deep_gemm_e8m0_used=False)) == ("", "compiling")


class TestPlainTorch:
    def test_every_operation_of_this_torch_is_recorded(self):
        assert groups.unknown_operations(dist.ProcessGroup) == []

    def test_an_operation_of_a_later_torch_is_reported(self, tmp_path, monkeypatch):
        def program(_):
            dist.group.WORLD.rendezvous().wait()
            dist.group.WORLD.gather_single(torch.zeros(6), torch.zeros(2), dist.GatherOptions())

        monkeypatch.setattr(dist.ProcessGroup, "rendezvous", dist.ProcessGroup.barrier, False)
        monkeypatch.setattr(dist.ProcessGroup, "gather_single", lambda *_: None, False)
        with ranks.world(program, tmp_path, env=ON) as world:
            assert world.join() == [0, 0, 0]
        reasons = {gap["reason"] for gap in world.report()["not_covered"]}
        assert reasons == {"calls of ProcessGroup.rendezvous"}
        assert [record.op for record in collectives(tmp_path)].count("gather") == 3

    @pytest.mark.parametrize("attach_first", [True, False], ids=["before_init", "after_init"])
    def test_a_healthy_program_is_silent(self, attach_first, tmp_path):
        with ranks.world(programs.varied, tmp_path, env=DEEP, attach_first=attach_first) as world:
            assert world.join() == [0, 0, 0]
        assert_silent(world.report(), "collective.sequence", "collective.agreement")
        records = collectives(tmp_path)
        assert {record.rank for record in records} == {0, 1, 2}
        assert len({record.group for record in records}) >= 3

    def test_a_default_group_that_is_made_past_the_hook_is_reported(self, tmp_path):
        unhooked = dist.init_process_group

        def program(rank):
            dist.barrier()
            dist.destroy_process_group()
            store = dist.FileStore(str(tmp_path / "store"), 2)
            unhooked("gloo", store=store, rank=rank, world_size=2)

        with ranks.world(program, tmp_path, 2, env=ON) as world:
            assert world.join() == [0, 0]
        gaps = world.report()["not_covered"]
        assert {gap["invariant"] for gap in gaps} == {"collective.sequence", "collective.stall"}
        assert all("imported by name" in gap["reason"] for gap in gaps)

    def test_attach_is_inert_when_infersan_is_off(self, tmp_path):
        with ranks.world(programs.mismatched, tmp_path, env={"INFERSAN": "0"}) as world:
            assert world.join() == [0, 0, 0]
        assert not (tmp_path / "trace").exists()

    def test_a_rank_that_skips_is_named(self, tmp_path):
        with ranks.world(programs.skipping, tmp_path, env=ON) as world:
            divergence = first(world.report, "collective.sequence")
            stall = first(world.report, "collective.stall")
        assert divergence["ranks"] == stall["ranks"] == [2]
        assert "skipped" in stall["message"]

    def test_a_mismatch_that_gloo_carries_is_named_though_the_program_ends_at_once(self, tmp_path):
        with ranks.world(programs.mismatched, tmp_path, env=ON) as world:
            assert world.join() == [0, 0, 0]
        [violation] = world.report()["violations"]
        assert (violation["invariant"], violation["ranks"]) == ("collective.sequence", [2])

    def test_a_new_checker_takes_over_and_does_not_repeat_an_old_divergence(self, tmp_path):
        def processes():
            return read(tmp_path, patience=0)[0].processes

        def keep_in_step(calls):
            for _ in range(calls):
                dist.all_reduce(torch.ones(1))
            time.sleep(0.6)

        def program(rank):
            programs.mismatched(rank)
            if rank == 0:
                assert eventually(lambda: any(run.violations for run in read(tmp_path)))
            keep_in_step(1100)  # more than a checker reads back
            if rank == 0:
                [own] = [each for each in processes() if each.info["pid"] == os.getpid()]
                os.kill(own.info["checker"], signal.SIGKILL)
                assert eventually(lambda: len(processes()) == 4)
            for _ in range(2):
                keep_in_step(1)
            programs.mismatched(rank)

        with ranks.world(program, tmp_path, env={**ON, "INFERSAN_STALL_SECONDS": "60"}) as world:
            assert world.join() == [0, 0, 0]
        old, new = world.report()["violations"]
        for violation in old, new:
            assert (violation["invariant"], violation["ranks"]) == ("collective.sequence", [2])
        assert "at collective" in new["message"]
        assert new["id"] in [getattr(record, "id", "") for record in processes()[-1].kept]

    def test_a_rank_that_exits_early_is_named(self, tmp_path):
        with ranks.world(programs.leaving, tmp_path, env=ON) as world:
            assert world.join() == [1, 1, 0]
        [stall] = world.report()["violations"]
        assert (stall["invariant"], stall["ranks"]) == ("collective.stall", [2])
        assert "exited" in stall["message"]

    def test_a_rank_whose_sum_differs_is_named(self, tmp_path, monkeypatch):
        faulty = programs.faulty_allreduce(dist.ProcessGroup.allreduce)
        monkeypatch.setattr(dist.ProcessGroup, "allreduce", faulty)
        with ranks.world(programs.summing, tmp_path, env=DEEP) as world:
            assert world.join() == [0, 0, 0]
        found = {(each["invariant"], *each["ranks"]) for each in world.report()["violations"]}
        assert found == {("collective.agreement", 2)}

    @needs_hosts
    def test_a_stall_on_another_host_is_diagnosed_from_this_one(self, tmp_path):
        with (
            hosts.pair() as both,
            ranks.world(programs.dawdling, tmp_path, 2, env=ON, hosts=both) as world,
        ):
            stall = first(lambda: world.report("rank-0"), "collective.stall")
        assert stall["ranks"] == [1]
        assert "slow" in stall["message"]
        assert "dawdling" in "\n".join(stall["details"])
