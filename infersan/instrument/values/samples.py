"""A tensor's bytes as integers, whole or as a sample."""

from typing import Any

_SAMPLES = 1 << 16  # of each weight


def as_integers(tensor: Any) -> Any:
    import torch

    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    return tensor.view(kinds.get(tensor.element_size(), torch.int64))


def sample(weight: Any) -> Any:
    """Evenly spaced in memory, whatever its strides. An odd step visits every column."""
    data = as_integers(weight)
    room = data.untyped_storage().nbytes() // data.element_size() - data.storage_offset()
    length = max(0, min(data.numel(), room))
    stride = length // _SAMPLES | 1
    return data.as_strided((length // stride,), (stride,))
