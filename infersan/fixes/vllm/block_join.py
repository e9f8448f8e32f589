"""Joins a producer's smaller blocks into the decode server's in the order of their tokens.

NIXL's connector in vLLM 0.30 and 0.31 takes a cache's heads for its tokens. It shuffles the tokens
of each block that it joins, and in a partly filled one it clears heads in place of the tail.
"""

from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import Blank

FIX = Fix(
    name="block-join",
    defect="NIXL shuffles tokens and clears heads as it joins a producer's smaller blocks",
    cost="As vLLM's own joining: a copy of each loaded block",
    after_import=("vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker",),
    cures=(("transfer.content", "smaller blocks that were joined wrongly"),),
)
_Loads = list[tuple[list[int], int]]  # each one's blocks, and how many of the producer's fill them


def present() -> bool:
    """Three blocks of two heads and two tokens arrive in two blocks of twice that size."""
    cache = torch.arange(1.0, 17).reshape(2, 2, 4, 1)
    joined = [[[1, 2, 5, 6], [3, 4, 7, 8]], [[9, 10, 0, 0], [11, 12, 0, 0]]]
    worker = probing.blank(base_worker.NixlBaseConnectorWorker, transfer_topo=object())
    vars(worker).update(device_kv_caches={"layer": cache}, _attention_kv_caches=[cache])
    worker.kv_cache_config = Blank(transfer_groups=[Blank(layer_names=["layer"])])
    worker.kv_cache_layout = "by head"
    process = worker.post_process_device_kv_on_receive
    form = str(process.__annotations__["block_ids_list"])
    filled = range(3) if "range" in form else 3  # 0.34
    load = (0, [0, 1], filled) if "list[tuple[int," in form else ([0, 1], filled)  # 0.32
    with mock.patch.multiple(
        base_worker,
        create=True,
        async_tensor_h2d=lambda values, *_, **__: torch.tensor(values),  # pinning needs CUDA
        KVCacheLayout={"by head": Blank(is_block_contiguous=True)},
        logger=mock.Mock(),
    ):
        process(2, [load])
    return bool(cache[..., 0].tolist() != joined)


def hooks() -> list[Hook]:
    return [Hook(base_worker.NixlBaseConnectorWorker, "post_process_device_kv_on_receive", _join)]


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
    for _load in loads:
        interventions.count(FIX)
    loads.clear()
