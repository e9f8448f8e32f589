"""Serves the tiny `hybrid` model, whose Mamba2 kernels need a GPU.

A decode step's metadata comes from the backend's code for graph replays, static buffers and all.
No graph is captured: the layers then run eagerly on what a graph would have bound.
"""

import sys
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import silu, softplus

from lab.faults import patch
from lab.faults.source import rewrite
from lab.sglang import cpu

INTERVAL = 64
FLAGS = "--mamba-radix-cache-strategy=extra_buffer", f"--mamba-track-interval={INTERVAL}"
BACKEND = "sglang.srt.layers.attention.hybrid_linear_attn_backend"
_BATCH = "sglang.srt.managers.schedule_batch:ScheduleBatch"
_LARGEST_GRAPH = 16
# For each layer of the last verification: its pools, and both states after each token of each row.
_verified: list[tuple[Any, Any, list[list[tuple[Any, Any]]]]] = []
_saving: dict[tuple[int, int], int] = {}  # the slot for a row's state after so many of its tokens


def install() -> None:
    cpu.unpinned()
    # SGLang imports the other recurrent backends too, and they look up their kernels at once.
    for name in "gdn", "kda":
        sys.modules[f"sglang.srt.layers.attention.linear.{name}_backend"] = mock.MagicMock()
    patch("sglang.srt.arg_groups.mamba_hook:_platform_supports_mamba_cache_extra_buffer")(
        lambda *_: True
    )
    patch("sglang.srt.layers.attention.mamba.mamba:MambaMixer2.forward")(
        lambda _, mixer, args, kwargs: _mix(mixer, **kwargs)
    )
    patch(f"{BACKEND}:track_mamba_states_if_needed")(lambda _, __, args, kwargs: _track(*args[:5]))

    patch(f"{BACKEND}:scatter_mamba_states_after_mtp_verify")(
        lambda _, __, args, kwargs: _commit(*args[1:5])
    )

    @patch(f"{BACKEND}:Mamba2AttnBackend.init_forward_metadata")
    def _(eager: Any, backend: Any, args: Any, kwargs: Any) -> None:
        if not args[0].forward_mode.is_decode():
            return eager(*args, **kwargs)
        if backend.mamba_track_indices_buf is None:
            backend.init_cuda_graph_state(_LARGEST_GRAPH, _LARGEST_GRAPH)
        return backend.init_forward_metadata_out_graph(args[0])

    @patch("sglang.srt.managers.scheduler:Scheduler.run_batch")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        batch = args[0]
        if batch.forward_mode.is_extend() and batch.mamba_track_mask is not None:
            for row in batch.mamba_track_mask.nonzero()[:, 0].tolist():
                length = batch.reqs[row].kv.mamba_last_track_seqlen - batch.prefix_lens[row]
                _saving[row, length] = int(batch.mamba_track_indices[row])
        try:
            return call(*args, **kwargs)
        finally:
            _saving.clear()


def unsaved_checkpoints() -> None:
    """A defect: a prefill leaves its checkpoint unwritten, so a hit on one gives wrong tokens."""

    @patch(f"{BACKEND}:Mamba2AttnBackend.init_forward_metadata")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> None:
        _saving.clear()
        call(*args, **kwargs)


def whole_track_buffer() -> None:
    """A defect: a replay refreshes the head of its checkpoint slots, and reads their tail."""
    rewrite(
        f"{BACKEND}:MambaAttnBackendBase._replay_metadata",
        ("self.mamba_track_indices_buf[:bs]", "self.mamba_track_indices_buf"),
        ("track_buf.copy_(", "track_buf[:bs].copy_("),
    )


def rejected_drafts_kept() -> None:
    """A defect: a row goes on from its state after the last draft, accepted or not."""

    @patch(f"{BACKEND}:HybridLinearAttnBackend.update_mamba_state_after_mtp_verify")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> None:
        steps = kwargs["last_correct_step_indices"]
        last = torch.full_like(steps, len(_verified[0][2][0]) - 1)
        call(*args, **kwargs | {"last_correct_step_indices": last})


def misplaced_states() -> None:
    """Once each, for a request whose id holds the fault's name: `shared_state` runs it in the slot
    of another row, and `foreign_state` restores the state that the last hit restored."""
    struck: set[str] = set()
    restored: list[Any] = []

    def strikes(request: Any, fault: str) -> bool:
        is_due = fault in request.rid and request.rid not in struck
        struck.update([request.rid] * is_due)
        return is_due

    @patch(f"{_BATCH}.prepare_for_decode")
    def _(call: Any, batch: Any, args: Any, kwargs: Any) -> None:
        call(*args, **kwargs)
        table, rows = (
            batch.req_to_token_pool.req_index_to_mamba_index_mapping,
            batch.req_pool_indices,
        )
        if len(rows) > 1 and strikes(batch.reqs[-1], "shared_state"):
            table[rows[-1]] = table[rows[0]]

    @patch(f"{_BATCH}._collect_deferred_mamba_cow_and_clear")
    def _(call: Any, batch: Any, args: Any, kwargs: Any) -> None:
        for request in (each for each in args[0] if each.kv.mamba_cow_src_index is not None):
            if restored and strikes(request, "foreign_state"):
                request.kv.mamba_cow_src_index = restored[0]
            restored[:] = [request.kv.mamba_cow_src_index.clone()]
        call(*args, **kwargs)


def _mix(
    mixer: Any, hidden_states: Any, output: Any, layer_cache: Any, metadata: Any, **_: Any
) -> Any:
    """Token by token. The drafts of a verification must form a chain."""
    sizes = [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
    gate, inputs, steps = mixer.in_proj(hidden_states)[0].split(sizes, -1)
    steps, outputs = softplus(steps + mixer.dt_bias), []
    bounds, rows = metadata.query_start_loc.tolist(), list[list[tuple[Any, Any]]]()
    for row, slot in enumerate(metadata.mamba_cache_indices.tolist()):
        past, state = layer_cache.conv[0][slot], layer_cache.temporal[slot]
        if metadata.is_target_verify:
            past, state = past.clone(), state.clone()
            rows.append([])
        elif row < metadata.num_prefills and not metadata.mixed_metadata.has_initial_states[row]:
            past.zero_(), state.zero_()
        for token in range(bounds[row], bounds[row + 1]):
            window = torch.cat([past, inputs[token, :, None]], 1)
            past.copy_(window[:, 1:])
            mixed = silu((window * mixer.conv1d.weight[:, 0]).sum(1) + mixer.conv1d.bias)
            x, b, c = mixed.split([mixer.intermediate_size, *[mixer.ssm_state_size] * 2])
            x, step = x.view(mixer.num_heads, -1), steps[token, :, None, None]
            state.copy_(state * (step * mixer.A[:, None, None]).exp() + step * x[..., None] * b)
            outputs.append((state @ c + mixer.D[:, None] * x).flatten())
            if saved := _saving.get((row, token + 1 - bounds[row])):
                layer_cache.conv[0][saved], layer_cache.temporal[saved] = past, state
            if rows:
                rows[-1].append((past.clone(), state.clone()))
    if rows:
        _verified.append((layer_cache.conv[0], layer_cache.temporal, rows))
    result = mixer.out_proj(mixer.norm.forward_native(torch.stack(outputs), gate))[0]
    if output is not None:
        output.copy_(result)
    return result, None, None


def _commit(slots: Any, steps: Any, saved_slots: Any, saved_steps: Any) -> None:
    moves = [(slots, steps), *[(saved_slots, saved_steps)] * (saved_slots is not None)]
    while _verified:
        conv, temporal, rows = _verified.pop()
        for its_slots, its_steps in moves:
            for states, slot, step in zip(rows, its_slots, its_steps, strict=True):
                if slot >= 0 <= step:
                    conv[slot], temporal[slot] = states[step]


def _track(conv: Any, temporal: Any, sources: Any, mask: Any, destinations: Any) -> None:
    mask = mask & (destinations >= 0)
    for states in conv, temporal:
        states[destinations[mask]] = states[sources[mask]]
