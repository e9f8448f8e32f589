"""The rounding of one run."""

import torch


class Rounding:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def weight(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return weight.to(dtype).to(weight.dtype)
