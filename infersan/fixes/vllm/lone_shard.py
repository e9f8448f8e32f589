"""Gathers a lone token after each DeepSeek layer that shards tokens among tensor-parallel ranks.

The model tells a shard from the whole batch by its number of rows. With one token both have one, so
every rank but the first goes on with its padding.
"""

from typing import Any
from unittest import mock

import torch
from vllm import distributed
from vllm.model_executor.models import deepseek_v2

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook, with_stand_in
from infersan.fixes.vllm.support.probing import Blank

FIX = Fix(
    name="lone-shard",
    defect="Uncompiled DeepSeek takes a rank's shard of a one-token step for the whole batch",
    cost="On such a model with data, tensor and expert parallelism, a Python call for each layer, "
    "and an all-gather with it in a step of one token",
    after_import=("vllm.model_executor.models.deepseek_v2",),
    cures=(("collective.agreement", "DeepSeek in a step of one token"),),
)
_IS_FIRST = "_infersan_shards_first"


class _ShardingLayer(torch.nn.Module):  # type: ignore[misc]
    """On the second of two ranks, whose share of one token is a row of padding."""

    use_sequence_parallel_moe = True

    def forward(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(1, 1), torch.zeros(1, 1)


class _Model(Blank):
    """Stands in for the model's constructor, which needs process groups and a checkpoint."""

    def __init__(self) -> None:
        self.vllm_config, self.config = Blank(compilation_config=Blank()), Blank()
        self.layers, self.start_layer, self.end_layer = [_ShardingLayer()], 0, 1
        self.hidden_size, self.aux_hidden_state_layers = 1, ()
        self.norm = lambda hidden, residual: (hidden + residual, None)


def present() -> bool:
    """Whether the model's forward pass ends with that padding, and not the first rank's token."""
    stage = Blank(is_first_rank=True, is_last_rank=True)
    gather: dict[str, Any] = {"tensor_model_parallel_all_gather": _with_first_rank}
    with (
        mock.patch.multiple(distributed, **gather),
        mock.patch.multiple(deepseek_v2, get_pp_group=lambda: stage, **gather),
    ):
        inputs = None, torch.zeros(1), None, torch.ones(1, 1)
        return bool(deepseek_v2.DeepseekV2Model.forward(_Model(), *inputs).tolist() != [[3]])


def hooks() -> list[Hook]:
    return with_stand_in(_Model, Hook(deepseek_v2.DeepseekV2Model, "__init__", after=_attach))


def _with_first_rank(shard: torch.Tensor, _dimension: int) -> torch.Tensor:
    return torch.cat([torch.tensor([[1.0, 2.0]]), shard])  # its hidden state and its residual


def _attach(_result: None, model: Any, *_: Any, **__: Any) -> None:
    if model.vllm_config.compilation_config.mode:  # torch.compile would trace the hook
        return
    # Another stage's layer has no such field.
    sharding = [each for each in model.layers if getattr(each, "use_sequence_parallel_moe", False)]
    for layer in sharding:
        # Not a `Hook`: one rank's error would switch that off, and leave the others waiting.
        layer.register_forward_hook(_gather)
        setattr(layer, _IS_FIRST, layer is sharding[0])


def _gather(layer: Any, inputs: tuple[Any, ...], outputs: tuple[Any, Any]) -> Any:
    """Where the model does gather, as between pipeline stages, it gets the same row again."""
    if not inputs or inputs[0].shape[0] != 1:  # the positions
        return None
    if getattr(layer, _IS_FIRST):
        interventions.count(FIX)
    whole = distributed.tensor_model_parallel_all_gather(torch.cat(outputs, dim=-1), 0)[:1]
    return tuple(whole.chunk(2, dim=-1))
