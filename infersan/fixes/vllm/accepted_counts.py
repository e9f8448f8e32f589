"""Moves each row's count of accepted drafts once, on the V1 runner under async scheduling.

The device copies the counts into the host's batch. Those that have landed when rows move go along
with their rows, and are then looked up by the rows' old places all the same.
"""

from typing import Any

import torch

from infersan.fixes.patching import Hook, with_stand_in
from infersan.fixes.vllm.support import v1_step
from infersan.fixes.vllm.support.v1_dispatch import RUNNER

_IN_FLIGHT, _LANDED = "_infersan_counts_in_flight", "_infersan_counts"


def present() -> bool:
    """Whether two rows that change places, once their counts have landed, get each other's."""
    if not v1_step.exists():
        return False
    runner = v1_step.runner(__name__, runs_ahead=True)
    runner._update_states_after_model_execute(torch.tensor([[5, 5, 5], [5, 5, -1]]), None)
    runner.input_batch.num_accepted_tokens_cpu[:] = runner.num_accepted_tokens.np  # the copy
    runner._update_states(None)
    v1_step.prepare(runner)
    return bool(runner.num_accepted_tokens.np.tolist() != [2, 3])


def hooks() -> list[Hook]:
    return with_stand_in(
        v1_step.runner_class(__name__),
        Hook(RUNNER, "_update_states_after_model_execute", after=_sent),
        Hook(RUNNER, "_update_states", before=_await),
        Hook(RUNNER, "_prepare_inputs", before=_put_back),
    )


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
    if counts is not None and batch.prev_req_id_to_index:
        batch.num_accepted_tokens_cpu[:] = counts
