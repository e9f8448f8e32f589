"""Defects in what Mamba, Mamba2 and short-convolution kernels are told about their state.

The first two undo upstream's fixes, so they strike every request that they fit, every time.
`misaligned_checkpoint` strikes each chunk of the neighbour.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy

from lab.engines.versions import runners
from lab.faults import fired, named, patch, strikes
from lab.faults.source import rewrite
from lab.faults.worker import V1, V2

BUILDER = "vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder"
MANAGER = "vllm.v1.core.single_type_kv_cache_manager:MambaManager"
MODEL_STATE = "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
HAS_V1 = any(runner.name == "v1" for runner in runners())


def fresh_row_as_decode() -> None:
    """A new request that is given one token is ordered and classed as a decode."""
    _class_as_decode("fresh_row_as_decode", lambda lengths, _: lengths == 1)


def short_prompt_as_decode() -> None:
    """Under speculation, so is a new request that is given 2 to k + 1 tokens."""
    _class_as_decode("short_prompt_as_decode", lambda n, threshold: (n > 1) & (n <= threshold))


def _class_as_decode(name: str, fits: Callable[[Any, int], Any]) -> None:
    @patch(f"{BUILDER}._compute_common_metadata")
    def _(compute: Any, builder: Any, args: Any, kwargs: Any) -> Any:
        batch = args[0]
        lengths = batch.query_start_loc_cpu.diff()
        fresh = batch.is_prefilling & (batch.seq_lens_cpu_upper_bound == lengths)
        hidden = fresh & fits(lengths, builder.reorder_batch_threshold)
        built = compute(batch.replace(is_prefilling=batch.is_prefilling & ~hidden), **kwargs)
        if hidden[: built.num_decodes].any():
            fired[name] += 1
        return built

    def reorder_by_length(reorder: Any, _: Any, args: Any, kwargs: Any) -> Any:
        batch, step = args
        lengths = numpy.array([step.num_scheduled_tokens[request] for request in batch.req_ids])
        computed = batch.num_computed_tokens_cpu[: len(lengths)]
        prompts = batch.num_prompt_tokens[: len(lengths)]
        hidden = (computed == 0) & fits(lengths, kwargs["decode_threshold"])
        disguised = SimpleNamespace(
            req_ids=batch.req_ids,
            num_computed_tokens_cpu=numpy.where(hidden, prompts, computed),
            num_prompt_tokens=prompts,
            swap_states=batch.swap_states,
        )
        return reorder(disguised, step, **kwargs)

    if HAS_V1:
        runner = V1.split(":")[0]
        patch(f"{runner}:reorder_batch_to_split_decodes_and_prefills")(reorder_by_length)


def wrong_state_column() -> None:
    """After some of its drafts were accepted, the victim resumes as if none had been."""

    def damage(built: Any, victim: int, _: list[str]) -> Any:
        accepted = built.num_accepted_tokens
        if accepted is None or victim >= built.num_decodes or accepted[victim] == 1:
            return None
        return replace(built, num_accepted_tokens=_with(accepted, victim, 1))

    _inject("wrong_state_column", damage)


def foreign_state_slot() -> None:
    """While both decode, the victim's row names the state slots of its neighbour."""

    def damage(built: Any, victim: int, ids: list[str]) -> Any:
        neighbour = named(ids[: built.num_decodes], "neighbour")
        if not neighbour or victim >= built.num_decodes:
            return None
        slots = built.state_indices_tensor_d
        foreign = _with(slots, victim, slots[ids.index(neighbour)])
        return replace(built, state_indices_tensor_d=foreign)

    _inject("foreign_state_slot", damage)


def lost_initial_state() -> None:
    """A later chunk of the victim's prompt starts from an empty state."""

    def damage(built: Any, victim: int, _: list[str]) -> Any:
        row = victim - built.num_decodes
        if row < 0 or not built.has_initial_states_p[row]:
            return None
        return replace(built, has_initial_states_p=_with(built.has_initial_states_p, row, False))

    _inject("lost_initial_state", damage)


def misaligned_checkpoint() -> None:
    """The neighbour's chunks end where the budget does, so a block keeps a mid-block state."""

    @patch("vllm.v1.core.sched.scheduler:Scheduler._mamba_block_aligned_split")
    def _(split: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        request, wanted = args[:2]
        aligned = split(*args, **kwargs)
        if aligned == wanted or not named([request.request_id], "neighbour"):
            return aligned
        fired["misaligned_checkpoint"] += 1
        return wanted

    from vllm.v1.core.single_type_kv_cache_manager import MambaManager

    # Recent releases have a second guard, which keeps such a block out of the prefix cache.
    if hasattr(MambaManager, "_record_mid_block_states"):

        @patch(f"{MambaManager.__module__}:MambaManager._record_mid_block_states")
        def _(record: Any, manager: Any, args: Any, kwargs: Any) -> None:
            record(*args, **kwargs)
            if neighbour := named([args[0].request_id], "neighbour"):
                manager._mid_block_states.pop(neighbour, None)

    elif hasattr(MambaManager, "prepare_prefill_checkpoint"):
        guard = "and total_computed_tokens % self.block_size != 0"
        rewrite(f"{MANAGER}.prepare_prefill_checkpoint", (guard, "and False"))


def same_step_checkpoint() -> None:
    """A hit is not held back until the step that saves its state has been scheduled."""
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager

    fired["same_step_checkpoint"] += 1
    if hasattr(MambaManager, "has_unmaterialized_hit"):
        patch(f"{MANAGER}.has_unmaterialized_hit")(lambda *_: False)
    else:
        guard = "in self.cached_blocks_this_step"
        rewrite(f"{MANAGER}.get_num_blocks_to_allocate", (guard, "in ()"))


def early_checkpoint() -> None:
    """The first checkpoint inside a prefill is saved eight tokens too soon."""

    def damage(saved: Any) -> Any:
        offsets = [offset and offset - 8 for offset in saved.offsets]
        on_device = saved.checkpoint_offsets.new_tensor(offsets)
        return replace(saved, offsets=offsets, checkpoint_offsets=on_device)

    _inject_checkpoint("early_checkpoint", damage)


def stray_checkpoint() -> None:
    """The first checkpoint inside a prefill is saved in a block that nobody was given."""
    _inject_checkpoint(
        "stray_checkpoint", lambda saved: replace(saved, state_indices=saved.state_indices + 100)
    )


def wrong_copy_source() -> None:
    """The runner takes the victim's restored state to be one column before where it is."""

    @patch(f"{MODEL_STATE}.add_request")
    def _(add: Any, state: Any, args: Any, kwargs: Any) -> None:
        add(*args, **kwargs)
        slot, new = args
        if named([new.req_id]) and new.num_computed_tokens and strikes("wrong_copy_source"):
            state._mamba_state_idx_gpu[slot] -= 1

    def seed_column(preprocess: Any, _: Any, args: Any, kwargs: Any) -> Any:
        step, _, cache, columns = args[:4]
        for new in step.scheduled_new_reqs:
            if named([new.req_id]) and new.num_computed_tokens and strikes("wrong_copy_source"):
                columns[new.req_id] = (new.num_computed_tokens - 1) // cache.block_size - 1
        return preprocess(*args, **kwargs)

    if HAS_V1:
        patch("vllm.v1.worker.mamba_utils:preprocess_mamba")(seed_column)


def unsaved_boundary() -> None:
    """The V2 runner does not save the state at a block's end that accepted drafts have crossed."""

    @patch(f"{MODEL_STATE}.postprocess_state")
    def _(postprocess: Any, _: Any, args: Any, kwargs: Any) -> None:
        fired["unsaved_boundary"] += 1
        postprocess(*args[:2])


def _inject_checkpoint(name: str, damage: Callable[[Any], Any]) -> None:
    @patch("vllm.model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointBuilder.build")
    def _(build: Any, _: Any, args: Any, kwargs: Any) -> Any:
        saved = build(*args, **kwargs)
        return damage(saved) if saved and any(saved.offsets) and strikes(name) else saved


def _inject(name: str, damage: Callable[[Any, int, list[str]], Any]) -> None:
    """Offers `damage` each built metadata, the victim's row and all ids. None declines."""
    ids: list[str] = []

    def note_order(prepare: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        result = prepare(*args, **kwargs)
        ids[:] = (result if hasattr(result, "req_ids") else runner.input_batch).req_ids
        return result

    patch(f"{V2}.prepare_inputs")(note_order)
    if HAS_V1:
        patch(f"{V1}._prepare_inputs")(note_order)

    @patch(f"{BUILDER}._compute_common_metadata")
    def _(compute: Any, builder: Any, args: Any, kwargs: Any) -> Any:
        built, victim = compute(*args, **kwargs), named(ids)
        damaged = damage(built, ids.index(victim), ids) if victim else None
        return damaged if damaged is not None and strikes(name) else built


def _with(tensor: Any, row: int, value: Any) -> Any:
    """A changed copy: the original may be a view of the runner's own, correct, records."""
    copy = tensor.clone()
    copy[row] = value
    return copy
