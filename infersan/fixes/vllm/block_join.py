"""Joins a producer's smaller blocks into the decode server's in the order of their tokens.

NIXL's connector in vLLM 0.30 and 0.31 takes a cache's heads for its tokens. It shuffles the tokens
of each block that it joins, and in a partly filled one it clears heads in place of the tail.
"""

import functools
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector import utils

from infersan.fixes.patching import Hook, with_stand_in
from infersan.fixes.vllm.support import excerpts
from infersan.fixes.vllm.support.probing import Blank

_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker"
_METHOD = "post_process_device_kv_on_receive"
_Loads = list[tuple[list[int], int]]  # each one's blocks, and how many of the producer's fill them


def present() -> bool:
    """Three blocks of two heads and two tokens arrive in two blocks of twice that size."""
    cache = torch.arange(1.0, 17).reshape(2, 2, 4, 1)
    joined = [[[1, 2, 5, 6], [3, 4, 7, 8]], [[9, 10, 0, 0], [11, 12, 0, 0]]]
    worker = _excerpt()()
    worker.device_kv_caches, worker._attention_kv_caches = {"layer": cache}, [cache]
    worker.kv_cache_config = Blank(transfer_groups=[Blank(layer_names=["layer"])])
    worker.transfer_topo, worker.kv_cache_layout = object(), "by head"
    worker.enable_permute_local_kv = False
    process = getattr(worker, _METHOD)
    is_by_group = process.__annotations__["block_ids_list"].startswith("list[tuple[int,")  # 0.32
    process(2, [(0, [0, 1], 3) if is_by_group else ([0, 1], 3)])
    return bool(cache[..., 0].tolist() != joined)


def hooks() -> list[Hook]:
    return with_stand_in(_excerpt(), Hook(_WORKER, _METHOD, before=_join))


@functools.cache
def _excerpt() -> Any:
    scope = vars(utils) | {
        "logger": mock.Mock(),
        "async_tensor_h2d": lambda values, *_, **__: torch.tensor(values),
        "KVCacheLayout": {"by head": Blank(is_block_contiguous=True)},
    }
    return excerpts.excerpt(_WORKER, [_METHOD], scope)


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
