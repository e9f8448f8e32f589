"""Moves each row's count of accepted drafts once, on the V1 runner under async scheduling.

The device copies the counts into the host's batch. Those that have landed when rows move go along
with their rows, and are then looked up by the rows' old places all the same.
"""

import contextlib
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker import gpu_model_runner

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat import v1_step
from infersan.fixes.vllm.compat.v1_dispatch import RUNNER

FIX = Fix(
    name="accepted-counts",
    defect="On the V1 runner, a row that moves gets another row's count of accepted drafts",
    cost="On a hybrid under speculation and async scheduling, a step's wait for the last step "
    "comes before its rows move",
    after_import=("vllm.v1.worker.gpu_model_runner",),
    cures=(("state.continuity", "a row with another's count of accepted drafts"),),
)
_IN_FLIGHT, _LANDED = "_infersan_counts_in_flight", "_infersan_counts"


def present() -> bool:
    """Whether two rows that change places, once their counts have landed, get each other's."""
    runner = v1_step.runner(runs_ahead=True)
    batch = runner.input_batch
    with mock.patch.object(gpu_model_runner, "mamba_utils"):  # its kernels need a device
        runner._update_states_after_model_execute(torch.tensor([[5, 5, 5], [5, 5, -1]]), None)
    batch.num_accepted_tokens_cpu[:] = runner.num_accepted_tokens.np  # the copy lands
    # Moving rows needs all of a batch, so the method ends as it first reads the step.
    with contextlib.suppress(AttributeError):
        runner._update_states(None)
    batch.req_ids.reverse()
    batch.num_accepted_tokens_cpu[:] = batch.num_accepted_tokens_cpu[::-1].copy()
    v1_step.prepare(runner)
    return bool(runner.num_accepted_tokens.np.tolist() != [2, 3])


def hooks() -> list[Hook]:
    return [
        Hook(RUNNER, "_update_states_after_model_execute", after=_sent),
        Hook(RUNNER, "_update_states", before=_await),
        Hook(RUNNER, "_prepare_inputs", before=_put_back),
    ]


def _sent(_result: None, runner: Any, *_: Any, **__: Any) -> None:
    # In other modes the runner does not read the host's counts.
    is_read = runner.use_async_scheduling and runner.cache_config.mamba_cache_mode == "align"
    if is_read and runner.speculative_config and runner.model_config.is_hybrid:
        setattr(runner, _IN_FLIGHT, True)


def _await(runner: Any, *_: Any, **__: Any) -> None:
    """The runner makes the same wait itself, once the rows have moved."""
    if getattr(runner, _IN_FLIGHT, False):
        runner.num_accepted_tokens_event.synchronize()
        setattr(runner, _LANDED, runner.input_batch.num_accepted_tokens_cpu.copy())
        setattr(runner, _IN_FLIGHT, False)


def _put_back(runner: Any, *_: Any, **__: Any) -> None:
    batch, counts = runner.input_batch, getattr(runner, _LANDED, None)
    # Without old places, the runner takes the counts where they are.
    if counts is None or not (places := batch.prev_req_id_to_index):
        return
    moved = batch.num_accepted_tokens_cpu
    if moved.tobytes() != counts.tobytes():
        read = (places[request] for request in batch.req_ids if request in places)
        interventions.count(FIX, when=lambda: any(moved[row] != counts[row] for row in read))
        moved[:] = counts
