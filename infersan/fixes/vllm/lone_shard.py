"""Gathers a lone token after each DeepSeek layer that shards tokens among tensor-parallel ranks.

The model tells a shard from the whole batch by its number of rows. With one token both have one, so
every rank but the first goes on with its padding.
"""

import functools
from itertools import islice
from typing import Any
from unittest import mock

import torch
from vllm import distributed

from infersan.fixes.patching import Hook, with_stand_in
from infersan.fixes.vllm.support import excerpts
from infersan.fixes.vllm.support.probing import Blank

_MODEL = "vllm.model_executor.models.deepseek_v2:DeepseekV2Model"
_ALL_GATHER = "tensor_model_parallel_all_gather"


class _ShardingLayer(torch.nn.Module):  # type: ignore[misc]
    """On the second of two ranks, whose share of one token is a row of padding."""

    use_sequence_parallel_moe = True

    def forward(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(1, 1), torch.zeros(1, 1)


def present() -> bool:
    """Whether the model's forward pass ends with that padding, and not the first rank's token."""
    with mock.patch.object(distributed, _ALL_GATHER, _with_first_rank):
        hidden = _excerpt()().forward(None, torch.zeros(1), None, torch.ones(1, 1))
    return bool(hidden.tolist() != [[3]])


def hooks() -> list[Hook]:
    return with_stand_in(_excerpt(), Hook(_MODEL, "__init__", after=_attach))


def _with_first_rank(shard: torch.Tensor, _dimension: int) -> torch.Tensor:
    return torch.cat([torch.tensor([[1.0, 2.0]]), shard])  # its hidden state and its residual


@functools.cache
def _excerpt() -> Any:
    def initialise(model: Any) -> None:
        model.vllm_config, model.config = Blank(compilation_config=Blank()), Blank()
        model.layers, model.start_layer, model.end_layer = [_ShardingLayer()], 0, 1
        model.hidden_size, model.aux_hidden_state_layers = 1, ()
        model.norm = lambda hidden, residual: (hidden + residual, None)

    stage = Blank(is_first_rank=True, is_last_rank=True)
    scope = {"torch": torch, "islice": islice, "get_pp_group": lambda: stage}
    cls = excerpts.excerpt(_MODEL, ["forward"], scope | {_ALL_GATHER: _with_first_rank})
    cls.__init__ = initialise
    return cls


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
    whole = distributed.tensor_model_parallel_all_gather(torch.cat(outputs, dim=-1), 0)[:1]
    return tuple(whole.chunk(2, dim=-1))
