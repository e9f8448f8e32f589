"""Brings device values to the host without waiting for them."""

from itertools import accumulate, pairwise
from typing import Any

import torch


class HostCopy:
    """The tensors as they are at this point of the current stream. Open it once it is ready."""

    __slots__ = ("_event", "_host", "_sizes")

    def __init__(self, tensors: list[Any]) -> None:
        self._sizes = [tensor.shape[0] for tensor in tensors]
        is_alone = len(tensors) == 1  # which saves a launch
        joined = tensors[0] if is_alone else torch.cat(tensors)
        self._host = joined.to("cpu", non_blocking=True, copy=is_alone)
        self._event = None
        if joined.device.type != "cpu":
            self._event = torch.get_device_module(joined.device).Event()
            self._event.record()

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        """Only for a thread that no step waits for."""
        if self._event is not None:
            self._event.synchronize()

    def open(self) -> list[Any]:
        values = self._host.numpy()
        return [values[start:end] for start, end in pairwise(accumulate(self._sizes, initial=0))]


def upload(values: list[int], device: Any) -> Any:
    pinned = device.type != "cpu"
    return torch.tensor(values, device="cpu", pin_memory=pinned).to(device, non_blocking=True)
