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

    @patch(f"{BACKEND}:Mamba2AttnBackend.init_forward_metadata")
    def _(eager: Any, backend: Any, args: Any, kwargs: Any) -> None:
        if not args[0].forward_mode.is_decode():
            return eager(*args, **kwargs)
        if backend.mamba_track_indices_buf is None:
            backend.init_cuda_graph_state(_LARGEST_GRAPH, _LARGEST_GRAPH)
        return backend.init_forward_metadata_out_graph(args[0])


def whole_track_buffer() -> None:
    """A defect: a replay refreshes the head of its checkpoint slots, and reads their tail."""
    rewrite(
        f"{BACKEND}:MambaAttnBackendBase._replay_metadata",
        ("self.mamba_track_indices_buf[:bs]", "self.mamba_track_indices_buf"),
        ("track_buf.copy_(", "track_buf[:bs].copy_("),
    )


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
    """Token by token. It saves no state within a prefill, so keep prompts under one chunk."""
    sizes = [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
    gate, inputs, steps = mixer.in_proj(hidden_states)[0].split(sizes, -1)
    steps, outputs = softplus(steps + mixer.dt_bias), []
    bounds = metadata.query_start_loc.tolist()
    for row, slot in enumerate(metadata.mamba_cache_indices.tolist()):
        past, state = layer_cache.conv[0][slot], layer_cache.temporal[slot]
        if row < metadata.num_prefills and not metadata.mixed_metadata.has_initial_states[row]:
            past.zero_(), state.zero_()
        for token in range(bounds[row], bounds[row + 1]):
            window = torch.cat([past, inputs[token, :, None]], 1)
            past.copy_(window[:, 1:])
            mixed = silu((window * mixer.conv1d.weight[:, 0]).sum(1) + mixer.conv1d.bias)
            x, b, c = mixed.split([mixer.intermediate_size, *[mixer.ssm_state_size] * 2])
            x, step = x.view(mixer.num_heads, -1), steps[token, :, None, None]
            state.copy_(state * (step * mixer.A[:, None, None]).exp() + step * x[..., None] * b)
            outputs.append((state @ c + mixer.D[:, None] * x).flatten())
    result = mixer.out_proj(mixer.norm.forward_native(torch.stack(outputs), gate))[0]
    if output is not None:
        output.copy_(result)
    return result, None, None


def _track(conv: Any, temporal: Any, sources: Any, mask: Any, destinations: Any) -> None:
    mask = mask & (destinations >= 0)
    for states in conv, temporal:
        states[destinations[mask]] = states[sources[mask]]
