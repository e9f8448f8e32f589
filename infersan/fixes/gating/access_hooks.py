"""Notices the use of a layer's buffers, whoever the user is, with no work on the device.

While someone listens, the layer holds aliases of its tensors that announce each operation and then
run it on the real tensor. Views of an alias announce too. No code is patched, so nothing is traced
or cached by torch.compile.
"""

import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

_IN_PLACE = re.compile(r"(?!_|(un)?squeeze_|t_|transpose_)\w+_")


class Use(NamedTuple):
    function: Any
    is_target: bool  # the buffer is the first argument, or `out`
    result: Any


class Listener(NamedTuple):
    before: Callable[[], None] | None = None
    after: Callable[[Use], None] | None = None  # not for an operation that only makes a view


class AccessHooks:
    """The listeners of some aliases. Each alias holds this, so it lives as long as the last."""

    def __init__(self, *listeners: Listener) -> None:
        self.listeners = list(listeners)

    def lend(self, tensor: Any) -> Any:
        return _alias(_plain(tensor), self)


class LayerHooks(AccessHooks):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._layer = weakref.ref(layer)
        self._attributes = _holders(layer)

    def add(self, listener: Listener) -> None:
        if not self.listeners:
            self._replace(self.lend)
        self.listeners = [*self.listeners, listener]

    def remove(self, listener: Listener) -> None:
        self.listeners = [other for other in self.listeners if other is not listener]
        if not self.listeners:
            self._replace(_plain)

    def _replace(self, change: Callable[[Any], Any]) -> None:
        layer = self._layer()
        for name in self._attributes if layer is not None else ():
            setattr(layer, name, _each(getattr(layer, name), change))


_by_layer: "weakref.WeakKeyDictionary[Any, LayerHooks]" = weakref.WeakKeyDictionary()


def on(layer: Any) -> LayerHooks:
    """One object serves all listeners, which hear in the order in which they were added."""
    if layer not in _by_layer:
        _by_layer[layer] = LayerHooks(layer)
    return _by_layer[layer]


class _Alias(torch.Tensor):  # type: ignore[misc]
    source: Any
    hooks: AccessHooks

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        aliases: list[_Alias] = []

        def unwrap(tensor: Any) -> Any:
            if isinstance(tensor, _Alias) and tensor.hooks.listeners:
                aliases.append(tensor)
            return _plain(tensor)

        plain_args, plain_kwargs = _each(args, unwrap), _each(kwargs, unwrap)
        for alias in aliases:
            for listener in alias.hooks.listeners:
                if listener.before:
                    listener.before()
        result = function(*plain_args, **plain_kwargs)
        target = kwargs.get("out", args[0] if args else None)
        for alias in aliases:
            if alias is target and _storages(result) == {_storage(alias.source)}:
                result = _each(result, partial(_alias, hooks=alias.hooks))
                if not _IN_PLACE.fullmatch(getattr(function, "__name__", "")):
                    continue
            for listener in alias.hooks.listeners:
                if listener.after:
                    listener.after(Use(function, alias is target, result))
        return result


def _alias(tensor: Any, hooks: AccessHooks) -> Any:
    alias = tensor.as_subclass(_Alias)
    alias.source, alias.hooks = tensor, hooks
    return alias


def _plain(tensor: Any) -> Any:
    return tensor.source if isinstance(tensor, _Alias) else tensor


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to the tensors in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        items = {key: _each(item, change) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if not isinstance(value, list | tuple):
        return value
    changed = [_each(item, change) for item in value]
    if all(new is old for new, old in zip(changed, value, strict=True)):
        return value
    return getattr(type(value), "_make", type(value))(changed)


def _storage(tensor: Any) -> int:
    tensor = _plain(tensor)
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout is torch.strided else 0


def _storages(value: Any) -> set[int]:
    found: set[int] = set()

    def note(tensor: Any) -> Any:
        found.add(_storage(tensor))
        return tensor

    _each(value, note)
    return found


def _holders(layer: Any) -> list[str]:
    """`kv_cache`, and the attributes in which the layer keeps views of it."""
    memory = _storages(getattr(layer, "kv_cache", None)) - {0}
    attributes = {**vars(layer), **getattr(layer, "_buffers", {})}
    return [
        name
        for name, value in attributes.items()
        if not isinstance(value, dict) and (held := _storages(value)) and held <= memory
    ]
