"""A PEFT LoRA adapter, applied beside the base weights as servers do."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from infersan.reference.files import read_json
from infersan.reference.settings import NotCoveredError
from infersan.reference.sources import Sources
from infersan.reference.tensors import Tensors

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Each changes what the adapter computes.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)


class Adapter:
    def __init__(self, folder: Path, model: Any, sources: Sources, device: str) -> None:
        config = read_json(folder / "adapter_config.json")
        if config.get("peft_type", "LORA") != "LORA" or not {"r", "lora_alpha"} <= config.keys():
            raise NotCoveredError(f"{folder} is not a LoRA adapter")
        for variant in _VARIANTS:
            if config.get(variant):
                raise NotCoveredError(f"the adapter uses {variant}")
        rank = config["r"]
        self._scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        self._tensors = Tensors([folder / "adapter_model.safetensors"], device)
        self._factors: dict[str, dict[str, str]] = {}

        linear = {
            f"{name}.weight": module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
        }
        for key in self._tensors.entries:
            match = _FACTOR.fullmatch(key)
            name, converted = sources.rename(f"{match[1]}.weight") if match else ("", None)
            if not match or converted or name not in linear:
                raise NotCoveredError(f"the adapter's {key} is not for a layer's linear module")
            self._factors.setdefault(name, {})[match[2]] = key
        for name, keys in self._factors.items():
            shapes = {factor: self._tensors.entries[key].shape for factor, key in keys.items()}
            module = linear[name]
            if shapes != {"A": (rank, module.in_features), "B": (module.out_features, rank)}:
                raise NotCoveredError(f"the adapter's factors do not fit {name}")

    def add(
        self, name: str, inputs: torch.Tensor, outputs: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Adds the adapter's share to the outputs of the weight `name`."""
        if name not in self._factors:
            return outputs
        for factor in "AB":
            matrix = self._tensors.read(self._factors[name][factor]).to(dtype).float()
            inputs = functional.linear(inputs.float(), matrix).to(dtype)
        return outputs + inputs * self._scale
