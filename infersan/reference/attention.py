"""Runs each model's own plain attention, a block of queries at a time.

torch's fused attention drops what some models add, such as a soft cap, and the plain one needs
memory for every pair of tokens.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from infersan.reference.network import decoder
from infersan.reference.rounding import Rounding
from infersan.reference.settings import NotCoveredError

_SCORES_AT_A_TIME = 8 << 20
# Models branch on these names, so a new name would change what they compute.
_NAMES = ("sdpa", "eager")
_REPLACED = threading.Lock()


def check(model: Any, rounding: Rounding, longest: int) -> None:
    """Refuses what needs this module, for a model that does not let its attention be replaced."""
    if decoder(model)._can_set_attn_implementation():
        return
    name = type(model).__name__
    if rounding.cache:
        raise NotCoveredError(f"transformers' {name} gives no way to round its KV cache")
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
    if heads * longest**2 > 4 * _SCORES_AT_A_TIME:
        raise NotCoveredError(f"transformers' {name} needs too much memory for {longest} tokens")


@contextlib.contextmanager
def in_blocks(rounding: Callable[[], Rounding | None]) -> Iterator[None]:
    """Replaces attention in the whole process. `rounding` gives that of the running pass."""
    with _REPLACED:
        for name in _NAMES:
            ALL_ATTENTION_FUNCTIONS[name] = partial(_attend, rounding)
        try:
            yield
        finally:
            for name in _NAMES:
                del ALL_ATTENTION_FUNCTIONS[name]


def _attend(
    current: Callable[[], Rounding | None],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    plain = sys.modules[type(module).__module__].eager_attention_forward
    dtype, (heads, length), keys = query.dtype, query.shape[1:3], key.shape[2]
    # Kernels keep the scores in float32.
    query, key, value = query.float(), key.float(), value.float()
    if rounding := current():
        query, key, value = rounding.queries(query), rounding.cached(key), rounding.cached(value)
    if attention_mask is None and not getattr(module, "is_causal", True):
        raise NotCoveredError("the model's attention is not causal")
    per_query = any(torch.is_tensor(one) and one.ndim > 2 for one in options.values())
    step = length if per_query else max(1, _SCORES_AT_A_TIME // (heads * keys))
    places = torch.arange(keys, device=query.device)
    outputs = []
    for first in range(0, length, step):
        rows = slice(first, min(first + step, length))
        if attention_mask is not None:
            seen, mask = slice(None), attention_mask[:, :, rows]
        else:
            seen = slice(rows.stop)
            mask = (places[seen] <= places[rows, None])[None, None]
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
        block = query[:, :, rows], key[:, :, seen], value[:, :, seen]
        outputs.append(plain(module, *block, mask, **options)[0].to(dtype))
    return torch.cat(outputs, dim=1), None
