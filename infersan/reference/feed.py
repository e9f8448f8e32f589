"""Supplies one run's model with its weights, and does its matrix products."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from infersan.reference import network
from infersan.reference.adapters import Adapter
from infersan.reference.files import expert_number
from infersan.reference.lazy import Lazy
from infersan.reference.rounding import Rounding
from infersan.reference.stream import AFTER_EXPERTS, Stream


class Feed:
    def __init__(
        self,
        model: Any,
        stream: Stream,
        rounding: Rounding | None,
        adapter: Callable[[], Adapter | None],
        device: str,
    ) -> None:
        """`rounding` is None for the exact run. `adapter` gives that of the running pass."""
        self._stream, self._rounding, self._adapter = stream, rounding, adapter
        self._rounded = rounded = rounding is not None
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
            layer.register_forward_pre_hook(lambda *_, n=number: stream.at_layer(n, rounded))
            for name, module in layer.named_modules():
                if name.rpartition(".")[2] == "experts":
                    module.register_forward_hook(
                        lambda *_: stream.at_expert(AFTER_EXPERTS, rounded)
                    )

    def values(self, weight: Lazy, matrix: bool = False) -> torch.Tensor:
        """In float32, with this run's rounding."""
        stream, name = self._stream, weight.parameter
        expert = expert_number(name) if weight.expert is None else weight.expert
        if expert is not None:
            stream.at_expert(expert, self._rounded)
        held = stream.layer if expert is None else stream.expert
        key = name, weight.rows.start
        tensor, rounded = held.pop(key, (None, False))
        if tensor is None or rounded > self._rounded:
            tensor, rounded = stream.sources.read(name, weight.rows).contiguous(), False
            tensor = tensor if weight.expert is None else tensor[0]
        if self._rounding and not rounded:
            # Some models multiply with all their experts at once, and not through `product`.
            matrix |= weight.ndim == 3 and "expert" in name
            stored = stream.sources.key(name, weight.rows)
            self._rounding.weight(name, stored, tensor, weight.dtype, matrix)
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
        name, matrix, wide = weight.parameter, self.values(weight, matrix=True), inputs.float()
        if self._rounding:
            wide = self._rounding.inputs(name, self._stream.sources.key(name, weight.rows), wide)
        bias = None if bias is None else bias.float()
        outputs = functional.linear(wide, matrix.T if transposed else matrix, bias).to(inputs.dtype)
        adapter = self._adapter()
        return adapter.add(name, inputs, outputs, inputs.dtype) if adapter else outputs
