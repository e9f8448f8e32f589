"""Shrinks transformers' default config for a model type, and writes a random checkpoint of it.

The defaults are mostly those of a published model, so only sizes are changed.
"""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers

from lab.architectures.settings import SETTINGS, SIZES
from lab.models import gated

LAYERS = 4
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "depth")
_MOST_PARAMETERS = 100_000_000


def write(folder: Path, model_type: str, architecture: str, **settings: Any) -> None:
    """`settings` are the language model's."""
    default = transformers.AutoConfig.for_model(model_type)
    small = _shrunk(default, default.get_text_config(), settings)
    config = type(default)(**copy.deepcopy(small))
    build = getattr(transformers, architecture)
    with torch.device("meta"):
        if (count := build(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    network = build(config)
    for name, tensor in network.state_dict().items():
        if not tensor.is_floating_point():
            continue
        # Norms, biases and gates start as constants, which would hide one that was not read.
        if tensor.squeeze().ndim <= 1:
            tensor += 0.1 * torch.randn_like(tensor)
        elif not name.endswith("A_log"):
            tensor.normal_(0, 0.1)
    gated.lengthen_memory(network)
    network.save_pretrained(folder)


def _shrunk(config: Any, text: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a smaller `config`, which is the language model's if it is `text`."""
    names = [field.name for field in dataclasses.fields(config)]
    defaults = {name: vars(config)[name] for name in names if name in vars(config)}
    depth = next((defaults[name] for name in _DEPTHS if defaults.get(name)), None)
    by_layer = {
        name: list(value)
        for name, value in defaults.items()
        if isinstance(value, list | tuple) and len(value) == depth and depth > LAYERS
    }
    kept = _kept_layers(list(zip(*by_layer.values(), strict=True))) if config is text else [0]
    small = {name: [values[n] for n in kept] for name, values in by_layer.items()}
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = type(value)(**_shrunk(value, text, settings))
        elif name in _DEPTHS:
            small[name] = len(kept)
        elif name in SIZES and isinstance(value, int) and value > 0:
            small[name] = SIZES[name]
        elif name.endswith("_token_id") and config is text:
            small[name] = value if value is None else 0
    return small | SETTINGS.get(config.model_type, {}) | (settings if config is text else {})


def _kept_layers(kinds: list[Any]) -> list[int]:
    """The first layer of each kind, and then the earliest of the others."""
    firsts = [n for n, kind in enumerate(kinds) if kind not in kinds[:n]]
    return sorted([*dict.fromkeys([*firsts, *range(LAYERS)])][:LAYERS])
