"""Verdicts and evidence on whole servers and plain programs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from infersan.trace.reader import read
from lab import models
from lab.engines import ranks
from lab.engines.server import serve
from lab.engines.versions import VLLM
from lab.isolate import isolated


def test_spawned_ranks_leave_small_and_ended_traces_after_sigterm(tmp_path):
    env = {"INFERSAN": "1", "INFERSAN_DIR": str(tmp_path), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with serve(models.tiny("llama"), "--tensor-parallel-size=2", env=env):
        pass
    (run,) = read(tmp_path)
    sizes = [process.path.stat().st_size for process in run.processes if process.ended]
    assert len(sizes) == 4 and max(sizes) < 4 << 20


@pytest.mark.skipif(VLLM < (0, 35), reason="it has no Rust front end")
def test_the_rust_front_end_is_a_gap_and_no_failure(tmp_path):
    env = {"INFERSAN": "strict", "INFERSAN_DIR": str(tmp_path), "VLLM_USE_RUST_FRONTEND": "1"}
    with serve(models.tiny("llama"), env=env):
        (run,) = read(tmp_path)
    assert [gap.invariant for gap in run.gaps] == ["metrics", "runbook", "output.text"]
    assert run.is_fully_checked


@pytest.mark.skipif(VLLM < (0, 36), reason="it does not choose a front end")
@pytest.mark.parametrize(("mode", "is_named"), [("0", False), ("1", True)])
def test_infersan_bears_on_the_choice_of_a_front_end_only_when_it_is_on(tmp_path, mode, is_named):
    def reason():
        from vllm.entrypoints.launchers import frontend_selection
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        plain = SimpleNamespace(supports_multimodal_inputs=False, mistral_tokenizer=False)
        return frontend_selection.outside_rollout_scope(SimpleNamespace(api_server_count=1), plain)

    said = isolated(reason, env={"INFERSAN": mode, "INFERSAN_DIR": str(tmp_path)})
    assert ("infersan" in said) == is_named  # the lab's plugin is always named


@pytest.mark.parametrize(("mode", "status"), [("1", 0), ("strict", 1)])
def test_a_group_that_is_made_past_the_hook_is_not_fully_checked(tmp_path, mode, status):
    unhooked = dist.init_process_group

    def program(rank):
        dist.destroy_process_group()
        unhooked("gloo", store=dist.FileStore(str(tmp_path / "again"), 2), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(2))

    with ranks.world(program, tmp_path, 2, env={"INFERSAN": mode}) as world:
        assert world.join() == [status] * 2
    assert world.report()["runs"][0]["missed"] == ["collective.sequence", "collective.stall"]
