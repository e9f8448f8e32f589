"""Gathers a lone token after each DeepSeek layer that shards tokens among tensor-parallel ranks.

The model tells a shard from the whole batch by its number of rows. With one token both have one, so
every rank but the first goes on with its padding.
"""

from typing import Any

import torch

from infersan.fixes import excerpts, patching
from infersan.fixes.patching import Hook

_MODEL = "vllm.model_executor.models.deepseek_v2:DeepseekV2Model"
_GUESSES = (
    "hidden_states.shape[0] != full_num_tokens",
    "hidden_states.shape[0] != positions.shape[0]",
)


def present() -> bool:
    """From the source: the model cannot run without its ranks."""
    text = excerpts.source(_MODEL)
    return all(guess in text for guess in _GUESSES) and not patching.is_hooked(_attach)


def hooks() -> list[Hook]:
    return [Hook(_MODEL, "__init__", after=_attach)]


def _attach(_result: None, model: Any, *_: Any, **__: Any) -> None:
    if model.vllm_config.compilation_config.mode:  # torch.compile would trace the hook
        return
    for layer in model.layers:
        if getattr(layer, "use_sequence_parallel_moe", False):  # another stage's has no such field
            # Not a `Hook`: one rank's error would switch that off, and leave the others waiting.
            layer.register_forward_hook(_gather)


def _gather(_layer: Any, inputs: tuple[Any, ...], outputs: tuple[Any, Any]) -> Any:
    """Where the model does gather, as between pipeline stages, it gets the same row again."""
    if not inputs or inputs[0].shape[0] != 1:  # the positions
        return None
    from vllm.distributed import tensor_model_parallel_all_gather

    whole = tensor_model_parallel_all_gather(torch.cat(outputs, dim=-1), 0)[:1]
    return tuple(whole.chunk(2, dim=-1))
