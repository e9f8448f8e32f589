"""Rounds values to what a narrow number format can hold, and keeps them in float32."""

from dataclasses import dataclass
from typing import Literal

import torch

Format = Literal["e4m3", "e5m2", "int8", "e2m1"]
_LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "int8": 127.0, "e2m1": 6.0}
_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Grid:
    format: Format
    # How many neighbours in a row share a scale that is computed from them.
    group: int | Literal["row", "tensor"] = "row"
    scale: float | None = None  # a fixed scale instead
    zero: float = 0.0

    def round(self, values: torch.Tensor) -> torch.Tensor:
        if not values.numel():
            return values
        shape, largest = values.shape, _LARGEST[self.format]
        if self.group == "tensor":
            values = values.reshape(1, -1)
        elif isinstance(self.group, int) and shape[-1] % self.group == 0:
            values = values.reshape(-1, self.group)
        scale = self.scale or values.abs().amax(-1, keepdim=True).clamp_min(1e-12) / largest
        steps = (values / scale).add_(self.zero).clamp_(-largest, largest)
        if self.format == "int8":
            steps.round_()
        elif self.format == "e2m1":  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6
            spacing = steps.abs().clamp_min_(1).log2_().floor_().exp2_() / 2
            steps.div_(spacing).round_().mul_(spacing)
        else:
            steps.copy_(steps.to(_FLOAT8[self.format]))
        return steps.sub_(self.zero).mul_(scale).reshape(shape)
