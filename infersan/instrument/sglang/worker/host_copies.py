"""Brings device values to the host without waiting for them."""

from itertools import accumulate, pairwise
from typing import Any

import torch


class HostCopy:
    """The tensors as they are at this point of the current stream. Open it once it is ready."""

    __slots__ = ("_bounds", "_event", "_host")

    def __init__(self, tensors: list[Any]) -> None:
        self._bounds = [*pairwise(accumulate([each.shape[0] for each in tensors], initial=0))]
        is_alone = len(tensors) == 1  # which saves a launch
        joined = tensors[0] if is_alone else torch.cat(tensors)
        self._host = joined.to("cpu", non_blocking=True, copy=is_alone)
        self._event = recorded(joined.device)

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        """Only for a thread that no step waits for."""
        if self._event is not None:
            self._event.synchronize()

    def open(self) -> list[Any]:
        values = self._host.numpy()
        return [values[start:end] for start, end in self._bounds]

    def only(self, places: list[int]) -> "HostCopy":
        """Of the tensors in those places."""
        part = object.__new__(HostCopy)
        part._host, part._event = self._host, self._event
        part._bounds = [self._bounds[place] for place in places]
        return part


class FedCopy:
    """One copy of what a live forward pass is given, for all the hooks that read it. Each further
    one would hold up the pass on the device."""

    def __init__(self, batch: Any) -> None:
        fields = batch.out_cache_loc, batch.seq_lens, batch.positions, batch.input_ids
        self._tensors = [e for e in (*fields, batch.req_pool_indices) if e is not None]
        self._places = {id(each): place for place, each in enumerate(self._tensors)}
        self._copy = HostCopy([each.flatten() for each in self._tensors])

    def of(self, tensors: list[Any]) -> HostCopy:
        """The runner may have replaced one since, as when it pads a batch."""
        places = [self._places[key] for key in map(id, tensors) if key in self._places]
        return self._copy.only(places) if len(places) == len(tensors) else HostCopy(tensors)


def recorded(device: Any) -> Any:
    """An event at this point of the current stream, or None on a CPU. Unlike `torch.cuda.Event`,
    this class finds the stream without running any Python."""
    if device.type == "cpu":
        return None
    event = torch.Event(device)
    event.record()
    return event


def upload(values: list[int], device: Any) -> Any:
    pinned = device.type != "cpu"
    return torch.tensor(values, device="cpu", pin_memory=pinned).to(device, non_blocking=True)
