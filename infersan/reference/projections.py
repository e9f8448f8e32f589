"""Reduces hidden states to a few numbers each, alike in an engine and in the reference."""

import functools
from typing import Any

import torch

_PROJECTIONS = 32


@functools.lru_cache(maxsize=32)
def _directions(width: int, device: torch.device) -> Any:
    generator = torch.Generator().manual_seed(width)
    drawn = torch.randn(width, _PROJECTIONS, generator=generator, device="cpu", dtype=torch.float32)
    return drawn.to(device).double()


def project(rows: Any) -> Any:
    """The same random directions for each tensor of one width, in every process."""
    rows = rows.flatten(1).double()  # a product in float32 may be rounded to TF32
    return (rows @ _directions(rows.shape[1], rows.device)).float()
