"""The slots that a backend has copied into a dummy batch's metadata, and so will write through."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from infersan.instrument.device.screen_layout import Inputs, Shape
from infersan.instrument.hooks import original


@contextlib.contextmanager
def building(runner: Any) -> Iterator[dict[str, Any]]:
    """Collects metadata by layer name. The hook comes off again: live steps pay nothing."""
    state = getattr(runner, "model_state", None)  # the V2 runner's
    owner, name = (state, "prepare_attn") if state else (runner, "_build_attention_metadata")
    build, hidden, collected = original(owner, name), getattr(owner, name), dict[str, Any]()

    def on_build(*args: Any, **kwargs: Any) -> Any:
        built = build(*args, **kwargs)
        if isinstance(by_layer := built[0] if isinstance(built, tuple) else built, dict):
            collected.update(by_layer)
        return built

    setattr(owner, name, on_build)
    try:
        yield collected
    finally:
        if getattr(hidden, "__self__", None) is owner:
            delattr(owner, name)
        else:
            setattr(owner, name, hidden)


class Copies:
    def __init__(self, runner: Any, shape: Shape) -> None:
        groups = runner.kv_cache_config.kv_cache_groups
        self._shape = shape
        self._layers = {group: groups[group].layer_names[:1] for group, _ in shape.groups}
        # A launch that is still to run reads through the addresses that the next one gives.
        self._merged: dict[int, torch.Tensor] = {}

    def added_to(self, inputs: Inputs, metadata: dict[str, Any]) -> Inputs:
        """A backend may point what it derives at the null block, so only other slots count."""
        shape, count = self._shape, inputs.padded_tokens
        slots = {group: inputs.slots[group] for group, _ in shape.groups}
        for group, size in shape.groups:
            for layer in self._layers[group]:
                own, copy = slots[group], getattr(metadata.get(layer), "slot_mapping", None)
                if isinstance(copy, torch.Tensor) and _is_copy(copy, own, count):
                    if group not in self._merged:
                        self._merged[group] = own.new_empty(shape.capacity)
                    slots[group], copy = self._merged[group][:count], copy[:count].long()
                    slots[group].copy_(copy.where(copy >= size, own[:count]))
        return replace(inputs, slots=slots)


def _is_copy(copy: torch.Tensor, own: torch.Tensor, count: int) -> bool:
    is_alike = (copy.ndim, copy.device) == (1, own.device) and len(copy) >= count
    return is_alike and copy.data_ptr() != own.data_ptr()
