"""Zeroes cache blocks on a worker. vLLM's own zeroer leaves recurrent state out."""

from collections.abc import Sequence
from typing import Any

import torch

from infersan.events import BlockId

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def zero(runner: Any, blocks: Sequence[BlockId]) -> None:
    """In stream order, in every layer's view: groups overlay the same memory."""
    count, device = runner.kv_cache_config.num_blocks, runner.device
    pinned = device.type != "cpu"
    ids = torch.tensor(blocks, device="cpu", pin_memory=pinned).to(device, non_blocking=True)
    with torch.inference_mode():
        for cache in runner.kv_caches:
            if cache.numel() and cache.device == ids.device:
                # As integers, since float8 has no `index_fill_`.
                words = cache.view(_INTEGERS[cache.element_size()])
                words.unflatten(0, (count, -1)).index_fill_(0, ids, 0)
