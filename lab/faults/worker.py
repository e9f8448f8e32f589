"""Defects of the model runners, which the scheduler cannot see. `LAB_FAULT_RANK` picks a rank."""

import os
import time
from collections.abc import Callable
from typing import Any

from lab.engines.versions import VLLM
from lab.faults import fired, named, patch, strikes

V1 = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"


class Rows:
    """The few operations that the faults need, on either runner."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.v2 = hasattr(runner, "req_states")
        self.index = (runner.req_states if self.v2 else runner.input_batch).req_id_to_index

    def of(self, name: str) -> int:
        return self.index[named(self.index, name)]

    def block(self, row: int, entry: int) -> int:
        if self.v2:
            return int(self.runner.block_tables.block_tables[-1].gpu[row, entry])
        return int(self.runner.input_batch.block_table[-1].block_table.np[row, entry])

    def set_block(self, row: int, entry: int, block: int) -> None:
        if self.v2:
            self.runner.block_tables.block_tables[-1].stage_write(row, entry, [block])
        else:
            self.runner.input_batch.block_table[-1].block_table.np[row, entry] = block


def _inject(name: str, position: int, damage: Callable[[Rows], None]) -> None:
    """Calls `damage` when the runner has taken in a step in which the victim is at `position`."""

    def wrapper(update: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        from vllm.distributed import get_world_group

        result = update(*args, **kwargs)
        cached, rank = args[0].scheduled_cached_reqs, str(get_world_group().rank)
        victim = named(cached.req_ids)
        there = victim and cached.num_computed_tokens[cached.req_ids.index(victim)] == position
        if there and os.environ.get("LAB_FAULT_RANK", rank) == rank and strikes(name):
            damage(Rows(runner))
        return result

    patch(f"{V2}.update_requests")(wrapper)
    if VLLM <= (0, 33):
        patch(f"{V1}._update_states")(wrapper)


def foreign_block() -> None:
    """The victim's table points at a block of its neighbour's for part of its prompt."""

    def damage(rows: Rows) -> None:
        rows.set_block(rows.of("victim"), 2, rows.block(rows.of("neighbour"), 1))

    _inject("foreign_block", 104, damage)


def stray_write() -> None:
    """The block that the victim is writing is replaced by one of its neighbour's."""

    def damage(rows: Rows) -> None:
        rows.set_block(rows.of("victim"), 3, rows.block(rows.of("neighbour"), 1))

    _inject("stray_write", 104, damage)


def stale_position() -> None:
    """The victim runs a step at a position that it has already computed."""

    def damage(rows: Rows) -> None:
        if rows.v2:  # only the device's copy: the host's stays right
            positions = rows.runner.req_states.num_computed_tokens
            positions.stage_write_elem(rows.of("victim"), 101)
            positions.apply_write()
        else:
            rows.runner.input_batch.num_computed_tokens_cpu[rows.of("victim")] = 101

    _inject("stale_position", 104, damage)


def foreign_temperature() -> None:
    """The greedy victim's row gets a high temperature."""

    def damage(rows: Rows) -> None:
        from vllm import SamplingParams

        if rows.v2:
            sampler = rows.runner.sampler
            length = () if VLLM > (0, 30) else (100,)
            sampler.add_request(rows.of("victim"), *length, SamplingParams(temperature=2))
            sampler.apply_staged_writes()
        else:
            batch = rows.runner.input_batch
            batch.temperature_cpu[rows.of("victim")] = 2
            batch.greedy_reqs.discard(named(rows.index))
            batch.random_reqs.add(named(rows.index))
            batch.sampling_metadata = batch._make_sampling_metadata()

    _inject("foreign_temperature", 104, damage)


def unsent_sampling_state() -> None:
    """The V2 runner's temperatures never reach the device, which keeps those of earlier rows."""

    @patch("vllm.v1.worker.gpu.sample.states:SamplingStates.apply_staged_writes")
    def _(*_: Any) -> None:
        fired["unsent_sampling_state"] += 1


def foreign_prompt() -> None:
    """Part of the victim's prompt is replaced before its last chunk runs."""

    def damage(rows: Rows) -> None:
        if rows.v2:
            tokens = rows.runner.req_states.all_token_ids
            tokens.stage_write(rows.of("victim"), 70, [7] * 29)
            tokens.apply_write()
        else:
            rows.runner.input_batch.token_ids_cpu[rows.of("victim"), 70:99] = 7

    _inject("foreign_prompt", 64, damage)


def stuck_step() -> None:
    """One step takes `LAB_FAULT_SECONDS`."""
    _inject("stuck_step", 104, lambda _: time.sleep(float(os.environ["LAB_FAULT_SECONDS"])))


def accepted_wrong_draft() -> None:
    """Verification returns one token too many, as if a rejected draft had been accepted."""

    @patch("vllm.v1.executor.uniproc_executor:UniProcExecutor.execute_model")
    def _(execute: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        executor.lab_step = args[0]
        return execute(*args, **kwargs)

    @patch("vllm.v1.executor.uniproc_executor:UniProcExecutor.sample_tokens")
    def _(sample: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        output = sample(*args, **kwargs)  # not a future: this needs synchronous scheduling
        drafts = executor.lab_step.scheduled_spec_decode_tokens
        if victim := named(drafts):
            tokens = output.sampled_token_ids[output.req_ids.index(victim)]
            if len(tokens) <= len(drafts[victim]) and strikes("accepted_wrong_draft"):
                tokens.append(7)
        return output
