"""Stand-ins for the containers that hold one buffer a layer, which tell when one is fetched.

Every accessor, whatever its name and whenever it was added, has to take its buffer from such a
container. Each stand-in is of its original's type, so code that only passes it on sees no change.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

# Given the item's place and the item, returns what the caller gets. No place: any layer's memory.
Fetch = Callable[[int | None, Any], Any]
Container = TypeVar("Container")


def watched(container: Any, fetch: Fetch) -> Any:
    """`container` is a list, a tuple, a dict, or a tensor whose first axis is the layer."""
    proxy: Any
    if isinstance(container, torch.Tensor):
        proxy = _bare(container).as_subclass(_Stack)
    elif isinstance(container, dict):
        proxy = _Dict(dict.items(container))
    else:
        proxy = (_List if isinstance(container, list) else _Tuple)(items(container))
    proxy.source, proxy.fetch = container, fetch
    return proxy


def items(container: Any) -> Iterator[Any]:
    """Without fetching them, should `container` be a stand-in already."""
    if isinstance(container, dict):
        return iter(dict.values(container))
    return list.__iter__(container) if isinstance(container, list) else tuple.__iter__(container)


class _Sequence:
    source: Any
    fetch: Fetch

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self.source))[index]
        if isinstance(places, range):
            kind = list if isinstance(self, list) else tuple
            return kind(self[place] for place in places)
        return self.fetch(places, self.source[places])

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self.source)))


def _writes_through(base: Any, *names: str) -> Callable[[type[Container]], type[Container]]:
    """The original is put back after the step, so it must get what the engine changes."""

    def both(name: str) -> Callable[..., Any]:
        def change(proxy: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(proxy.source, name)(*args, **kwargs)
            source = proxy.source
            base.clear(proxy)
            base.__init__(proxy, dict.items(source) if base is dict else items(source))
            return result

        return change

    def decorate(cls: type[Container]) -> type[Container]:
        for name in ("__setitem__", "__delitem__", "pop", "clear", *names):
            setattr(cls, name, both(name))
        return cls

    return decorate


@_writes_through(list, "append", "extend", "insert")
class _List(_Sequence, list[Any]):
    pass


class _Tuple(_Sequence, tuple[Any, ...]):
    pass


@_writes_through(dict, "setdefault", "update")
class _Dict(dict[Any, Any]):
    source: Any
    fetch: Fetch

    def __getitem__(self, key: Any) -> Any:
        return self.fetch(key, self.source[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self.source else default


class _Stack(torch.Tensor):  # type: ignore[misc]
    source: Any
    fetch: Fetch

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if type(first) is not int:
            return self.fetch(None, self.source)[index]
        layer = self.fetch(range(len(self.source))[first], self.source[first])
        return layer[tuple(rest)] if rest else layer

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        describes = getattr(function, "__name__", "") in ("__get__", "__len__", "dim", "size")

        def unwrap(stack: _Stack) -> Any:
            return stack.source if describes else stack.fetch(None, stack.source)

        args, kwargs = tree_map_only(_Stack, unwrap, (args, kwargs or {}))
        return function(*args, **kwargs)


def _bare(tensor: Any) -> Any:
    return _bare(tensor.source) if isinstance(tensor, _Stack) else tensor
