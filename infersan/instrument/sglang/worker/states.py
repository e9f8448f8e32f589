"""Which slots of recurrent state a step runs in, restores from and saves to."""

from typing import Any

import torch

from infersan.instrument.sglang import options
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.worker.host_copies import HostCopy


def hit_obstacle(scheduler: Any, *, has_loads: bool) -> str:
    """Why the states in the prefix cache are not all ones that `read` saw a step save."""
    state = scheduler.token_to_kv_pool_allocator.state
    reasons = {
        "speculative decoding": not scheduler.spec_algorithm.is_none(),
        "loads": has_loads,
        "quantized checkpoints": getattr(state, "ckpt_pool", None) is not None,
        "no extra buffer": not options.read("exec.mamba.enable_mamba_extra_buffer"),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def read(launch: Launch, pool: Any, batch: Any, *, follows_hits: bool) -> HostCopy:
    """Ahead of the forward, which makes the copies and then forgets them."""
    own, event = pool.get_mamba_indices(batch.req_pool_indices), launch.event
    if not follows_hits:
        return HostCopy([own])
    sources = copies = saved = own[:0]
    if batch.mamba_cow_src_indices is not None:
        sources, copies = batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices
    if batch.mamba_track_mask is not None and batch.mamba_track_indices is not None:
        saved = torch.where(batch.mamba_track_mask, batch.mamba_track_indices, -1)
        if not event.is_decode:
            lengths = (each.request.kv.mamba_last_track_seqlen for each in launch.running)
            event.saved_lengths = [length or 0 for length in lengths]
    return HostCopy([own, sources, copies, saved])
