"""Joins a producer's smaller blocks into the decode server's in the order of their tokens.

NIXL's connector in vLLM 0.30 and 0.31 takes a cache's heads for its tokens. It shuffles the tokens
of each block that it joins, and in a partly filled one it clears heads in place of the tail.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from infersan.fixes import excerpts, patching
from infersan.fixes.patching import Hook

_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker"
_METHOD = "post_process_device_kv_on_receive"
_Loads = list[tuple[list[int], int]]  # each one's blocks, and how many of the producer's fill them


def present() -> bool:
    """By the clearing, which needs no more of a worker than this."""
    if "for block_ids, covered_sub_blocks in block_ids_list" not in excerpts.source(_WORKER):
        return False  # from 0.32 the list has another form
    cache = torch.ones(1, 2, 2, 1)  # one block of two heads and two tokens, of which one arrived
    worker = SimpleNamespace(device_kv_caches=[cache], _attention_kv_caches=[cache])
    worker.transfer_topo = object()
    process = getattr(excerpts.excerpt(_WORKER, [_METHOD], {"logger": mock.Mock()}), _METHOD)
    process(worker, 2, [([0], 1)], convert=False)
    return not cache[0, :, 0].all() and not patching.is_hooked(_join)


def hooks() -> list[Hook]:
    return [Hook(_WORKER, _METHOD, before=_join)]


def _join(worker: Any, ratio: int, loads: _Loads, *_: Any, **__: Any) -> None:
    """vLLM is left with an empty list, which its caller made for this call."""
    if ratio == 1:
        return
    # Layers of different groups share their memory.
    for cache in {cache.data_ptr(): cache for cache in worker._attention_kv_caches}.values():
        heads, tokens, entry = cache.shape[1:]
        by_token = cache.stride(1) < cache.stride(2)
        for blocks, filled in loads:
            rows = torch.tensor(blocks, pin_memory=cache.is_cuda).to(
                cache.device, non_blocking=True
            )
            joined = cache[rows]
            if not by_token or worker.enable_permute_local_kv:  # each part came head by head
                as_stored = joined.transpose(1, 2) if by_token else joined
                parts = as_stored.reshape(len(blocks), ratio, heads, tokens // ratio, entry)
                joined = parts.transpose(1, 2).reshape(joined.shape)
            whole, rest = divmod(filled, ratio)
            joined[whole : whole + 1, :, rest * tokens // ratio :] = 0
            joined[whole + 1 :] = 0
            cache[rows] = joined
    loads.clear()
