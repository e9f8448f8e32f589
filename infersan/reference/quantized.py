"""A checkpoint's weights in float32."""

from typing import Any

import torch

from infersan.reference.settings import NotCoveredError
from infersan.reference.tensors import ALL, Tensors


class Weights:
    def __init__(self, tensors: Tensors, config: Any) -> None:
        if getattr(config, "quantization_config", None):
            raise NotCoveredError("the checkpoint is quantized")
        self._tensors = tensors
        self.names = list(tensors.entries)

    def empty(self, name: str) -> torch.Tensor:
        return torch.empty(self._tensors.entries[name].shape, device="meta")

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        tensor = self._tensors.read(name, rows)
        return tensor.float() if tensor.is_floating_point() else tensor
