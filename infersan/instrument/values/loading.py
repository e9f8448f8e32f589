"""Finds the weights that the load of a checkpoint never wrote.

It goes by what is done to each tensor's memory, and not by the loader's list of names.
"""

import contextlib
import re
import weakref
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from infersan.instrument.hooks import Guard
from infersan.instrument.kernels.weight_sums import extent
from infersan.instrument.values.samples import sample
from infersan.patches import Call

# A checkpoint may leave out others, such as scales, which then keep their defaults.
_REQUIRED = ("weight", "bias", "qweight", "weight_packed", "w13_weight", "w2_weight")
# Of a language model. Some models have other weights that are neither loaded nor used.
_ALWAYS_READ = re.compile(r"(^|\.)(\d+\.|(embed_tokens|lm_head|norm)\.(base_layer\.)?weight$)")


class _Writes(TorchFunctionMode):  # type: ignore[misc]
    """Notes the memory that this thread writes in place."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()

    def __torch_function__(self, call: Call, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            name = getattr(call, "__name__", "")
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                with contextlib.suppress(Exception):  # it is no tensor, or has no memory
                    self.addresses.add(args[0].untyped_storage().data_ptr())
        return call(*args, **(kwargs or {}))


class _Mark(NamedTuple):
    address: int
    sum: int


class FirstLoad:
    """A weight counts as written if a write to it was seen, or if its bytes have changed."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._left: weakref.WeakKeyDictionary[Any, dict[str, _Mark]] = weakref.WeakKeyDictionary()
        self._written: set[int] = set()

    def load(self, model: Any, call: Call) -> Any:
        """`call` loads a checkpoint into `model`."""
        before = self._guard(_marks, model)
        if before is None or (writes := self._guard(_Writes)) is None:
            return call()
        with writes:
            result = call()
        self._guard(self._compare, before, writes.addresses)
        return result

    def _compare(self, before: list[tuple[Any, str, _Mark]], written: set[int]) -> None:
        unseen = [
            (module, key, mark) for module, key, mark in before if mark.address not in written
        ]
        left = [each for each in unseen if _mark(each[0]._parameters.get(each[1])) == each[2]]
        # If the loader has other ways to write, a norm may have been given the ones that it had.
        has_other_ways = len(left) < len(unseen)
        self._written |= written
        for module, key, mark in left:
            weight = module._parameters[key]
            is_default = key == "bias" and not mark.sum
            if not (is_default or (has_other_ways and weight.ndim < 2)):
                self._left.setdefault(module, {})[key] = mark

    def unwritten(self, model: Any) -> dict[str, bool]:
        """Those that are still the model's after what follows a load, and whether every step
        reads them. Reads the device."""
        names, language = {}, model
        with contextlib.suppress(Exception):  # only a multimodal model has one
            language = model.get_language_model()
        its_modules = set(language.modules())
        for prefix, module in model.named_modules():
            for key, mark in self._left.get(module, {}).items():
                now = _mark(module._parameters.get(key))
                is_repacked = (
                    now and now.address not in (mark.address, *self._written)
                ) and hasattr(module, "quant_method")
                if now == mark or is_repacked:
                    name = f"{prefix}.{key}".lstrip(".")
                    names[name] = module in its_modules and bool(_ALWAYS_READ.search(name))
        self._left.clear()
        return names


def _marks(model: Any) -> list[tuple[Any, str, _Mark]]:
    return [
        (module, key, mark)
        for module in model.modules()
        for key, weight in module._parameters.items()
        if key in _REQUIRED and (mark := _mark(weight))
    ]


def _mark(weight: Any) -> _Mark | None:
    if weight is None or not extent(weight):
        return None
    return _Mark(weight.untyped_storage().data_ptr(), int(sample(weight.data).sum()))
