"""Streams a checkpoint through the passes of both runs, and holds only the weights in use."""

import ctypes
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from infersan.reference import network
from infersan.reference.files import expert_number
from infersan.reference.lazy import Lazy
from infersan.reference.lockstep import Lockstep, Stop
from infersan.reference.rounding import Rounding
from infersan.reference.sources import Sources

_BEFORE_EXPERTS, _AFTER_EXPERTS = -1, math.inf
_LIBC = ctypes.CDLL(None)


class Stream:
    """A stop is a layer, an expert and a run. At each, the exact passes go first, and the weights
    that they read are then rounded in place for the others."""

    def __init__(self, sources: Sources, on_layer: Callable[[int], None]) -> None:
        self.sources = sources
        self.lockstep = Lockstep(self._advance)
        self.stop: Stop = (-1, _BEFORE_EXPERTS, 0)
        # By parameter and first row: the values, and whether they have been rounded.
        self.layer: dict[tuple[str, int | None], tuple[torch.Tensor, bool]] = {}
        self.expert: dict[tuple[str, int | None], tuple[torch.Tensor, bool]] = {}
        self._on_layer = on_layer

    def release(self) -> None:
        self.layer.clear()
        self.expert.clear()
        # glibc keeps what each thread has freed, and every pass has a thread.
        if hasattr(_LIBC, "malloc_trim"):
            _LIBC.malloc_trim(0)

    def _advance(self, stop: Stop) -> None:
        if stop[0] != self.stop[0]:
            self.release()
            self._on_layer(int(stop[0]))
        elif stop[1] != self.stop[1]:
            self.expert.clear()
        self.stop = stop


class Feed:
    """Supplies one run's model with its weights."""

    def __init__(self, model: Any, stream: Stream, rounding: Rounding | None, device: str) -> None:
        self.model, self.rounding, self._stream = model, rounding, stream
        self._rounded = rounding is not None
        # The few parameters that transformers keeps in float32, such as a router's bias.
        kept = model._get_dtype_plan(rounding.dtype) if rounding else {}
        for name, empty in model.state_dict().items():
            wide = any(re.search(pattern.replace("*", ".*"), name) for pattern in kept)
            dtype = torch.float32 if wide and empty.is_floating_point() else empty.dtype
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            slots = owner._parameters if leaf in owner._parameters else owner._buffers
            slots[leaf] = Lazy.of(self, name, empty.shape, dtype, device)
        for number, layer in enumerate(network.layers(model)):
            layer.register_forward_pre_hook(partial(self._at_layer, number))
            for name, module in layer.named_modules():
                if name.rpartition(".")[2] == "experts":
                    module.register_forward_hook(lambda *_: self._at_expert(_AFTER_EXPERTS))

    def values(self, weight: Lazy) -> torch.Tensor:
        """In float32, with this run's rounding."""
        stream, name = self._stream, weight.parameter
        expert = expert_number(name) if weight.expert is None else weight.expert
        if expert is not None:
            self._at_expert(expert)
        held = stream.layer if expert is None else stream.expert
        key = name, weight.rows.start
        tensor, rounded = held.pop(key, (None, False))
        if tensor is None or rounded > self._rounded:
            tensor, rounded = stream.sources.read(name, weight.rows), False
            tensor = tensor if weight.expert is None else tensor[0]
        if self.rounding is not None and not rounded:
            tensor = self.rounding.weight(tensor, weight.dtype)
        held[key] = tensor, self._rounded
        return tensor

    def lookup(self, weight: Lazy, indices: torch.Tensor) -> torch.Tensor:
        distinct, places = indices.unique(return_inverse=True)
        read = partial(self._stream.sources.read, weight.parameter)
        rows = [read(slice(row, row + 1)) for row in distinct.tolist()]
        return torch.cat(rows).to(weight.dtype)[places]

    def product(
        self, inputs: torch.Tensor, weight: Lazy, bias: Any, transposed: bool
    ) -> torch.Tensor:
        """Sums in float32 and rounds once, as a GPU does. Many CPUs are slow in 16 bits."""
        matrix = self.values(weight)
        bias = None if bias is None else bias.float()
        outputs = functional.linear(inputs.float(), matrix.T if transposed else matrix, bias)
        return outputs.to(inputs.dtype)

    def _at_layer(self, number: int, *_: Any) -> None:
        self._stream.lockstep.wait((number, _BEFORE_EXPERTS, self._rounded))

    def _at_expert(self, number: float) -> None:
        stop = (self._stream.stop[0], number, self._rounded)
        if stop != self._stream.stop:
            self._stream.lockstep.wait(stop)
