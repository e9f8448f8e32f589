"""A parameter that is read from the checkpoint when the model's code uses it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from infersan.reference.tensors import ALL

_ABSENT: Any = None
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_meta")
_METHODS = ("size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__")
_NEEDS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
}


class Supplier(Protocol):
    def values(self, weight: "Lazy") -> torch.Tensor: ...
    def lookup(self, weight: "Lazy", indices: torch.Tensor) -> torch.Tensor: ...
    def product(
        self, inputs: torch.Tensor, weight: "Lazy", bias: Any, transposed: bool
    ) -> torch.Tensor: ...


class Lazy(torch.Tensor):  # type: ignore[misc]
    """It has a parameter's shape, dtype and device, and takes no memory."""

    supplier: Supplier
    parameter: str
    rows: slice
    expert: int | None  # which of a stack of experts it is

    @classmethod
    def of(cls, supplier: Supplier, name: str, shape: Any, dtype: Any, device: Any) -> "Lazy":
        # Code that reaches the storage behind our back must not get a plausible result.
        unset = torch.nan if dtype.is_floating_point else 0
        storage = torch.full((), unset, dtype=dtype, device=device)
        lazy: Lazy = storage.expand(shape).as_subclass(cls)
        lazy.supplier, lazy.parameter, lazy.rows, lazy.expert = supplier, name, ALL, None
        return lazy

    def part(self, first: int, last: int) -> "Lazy":
        shape = (last - first, *self.shape[1:])
        part = self.of(self.supplier, self.parameter, shape, self.dtype, self.device)
        part.rows = slice(first, last)
        return part

    def _one_expert(self, number: int) -> "Lazy":
        one = self.of(self.supplier, self.parameter, self.shape[1:], self.dtype, self.device)
        one.rows, one.expert = slice(number, number + 1), number
        return one

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        first, second, third = (args[i] if i < len(args) else _ABSENT for i in range(3))
        if function is torch.Tensor.__getitem__ and isinstance(first, cls) and first.ndim == 3:
            single = isinstance(second, int) or getattr(second, "ndim", None) == 0
            if single and "expert" in first.parameter:
                return first._one_expert(int(second))
        elif isinstance(second, cls) and not isinstance(first, cls) and second.ndim == 2:
            if function is functional.embedding:
                return second.supplier.lookup(second, first)
            if function is functional.linear:
                return second.supplier.product(first, second, kwargs.get("bias", third), False)
            if function in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__):
                return second.supplier.product(first, second, None, True)
        elif function is torch.addmm and isinstance(third, cls) and not kwargs:
            return third.supplier.product(second, third, first, True)
        args, kwargs = tree_map_only(cls, _materialized, (args, kwargs))
        return function(*args, **kwargs)


def _materialized(weight: Lazy) -> torch.Tensor:
    # A copy, since the values that are held will be rounded in place.
    return weight.supplier.values(weight).to(weight.dtype, copy=True)
