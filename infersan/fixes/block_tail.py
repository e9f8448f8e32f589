"""Clears the right part of a block that a producer with smaller blocks has only partly filled.

NIXL's connector in vLLM 0.30 and 0.31 takes a cache's heads for its tokens there. It clears the
last heads of the tokens that arrived, and leaves the stale tail of the others.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from infersan.fixes import excerpts, patching
from infersan.fixes.patching import Hook

_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker"
_METHOD = "post_process_device_kv_on_receive"
_Loads = list[
    tuple[list[int], int]
]  # each one's blocks, and how many of the producer's filled them
_tails: list[tuple[int, int]] = []


def present() -> bool:
    if "for block_ids, covered_sub_blocks in block_ids_list" not in excerpts.source(_WORKER):
        return False  # from 0.32 the list has another form
    cache = torch.ones(1, 2, 2, 1)  # one block of two heads and two tokens, of which one arrived
    worker = SimpleNamespace(device_kv_caches=[cache], _attention_kv_caches=[cache])
    worker.transfer_topo = object()
    process = getattr(excerpts.excerpt(_WORKER, [_METHOD], {"logger": mock.Mock()}), _METHOD)
    process(worker, 2, [([0], 1)], convert=False)
    return not cache[0, :, 0].all() and not patching.is_hooked(_clear_tails)


def hooks() -> list[Hook]:
    return [Hook(_WORKER, _METHOD, before=_withhold_tails, after=_clear_tails)]


def _withhold_tails(_: Any, ratio: int, loads: _Loads, *__: Any, **___: Any) -> None:
    """vLLM is told that each last block is full. The list is its caller's, made for this call."""
    _tails[:] = [(blocks[n // ratio], n % ratio) for blocks, n in loads if n % ratio]
    loads[:] = [(blocks, n + -n % ratio) for blocks, n in loads]


def _clear_tails(_: Any, worker: Any, ratio: int, *__: Any, **___: Any) -> None:
    for block, filled in _tails:
        for cache in worker._attention_kv_caches:
            cache[block, :, filled * (cache.shape[2] // ratio) :].zero_()
