"""The one way in which infersan replaces a function of an instance, a class or a module."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import wrapt

Call = Callable[..., Any]
# Is given the function to be replaced, and returns the hook. On a class, both take `self` first.
Wrapper = Callable[[Call], Call]

when_imported: Callable[[Callable[[Any], object], str], None] = wrapt.register_post_import_hook
_record: "weakref.WeakValueDictionary[int, Patch]" = weakref.WeakValueDictionary()
_shared: list["Patch"] = []  # of classes and modules; an instance's lives as long as its hook
_numbers = itertools.count()


class Patch:
    """Puts a hook in the place of `owner.name`, and raises AttributeError if there is none.

    A hook on an instance is outside every subclass and every patch of the class, even a later one,
    so it sees what the caller really gets. Nothing here keeps the instance alive: an engine that is
    dropped has to give its memory back at once.
    """

    def __init__(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self.owner, self.name = weakref.ref(owner), name
        current = getattr(owner, name)
        hook: Any
        self._is_shared = isinstance(owner, type | ModuleType)
        if self._is_shared:
            self._hidden = vars(owner).get(name)
            hook = _shared_hook(inspect.getattr_static(owner, name, current), current, wrapper)
            _shared.append(self)
        else:
            # Not by looking in `vars(owner)`, which slows every later access to its attributes.
            is_method = getattr(current, "__self__", None) is owner and hasattr(type(owner), name)
            self._hidden = None if is_method else current
            hook = wrapper(_method(type(owner), name, self.owner) if is_method else current)
            hook.patch = self
        self.hook = weakref.ref(hook)
        self.apply()
        _record[next(_numbers)] = self

    def apply(self) -> None:
        """After `undo`, only for a caller that has kept the hook alive."""
        setattr(self.owner(), self.name, self.hook())
        self.is_applied = True

    def is_outermost(self) -> bool:
        if (owner := self.owner()) is None:
            return False
        found = vars(owner).get(self.name) if self._is_shared else getattr(owner, self.name)
        return found is self.hook()

    def undo(self) -> None:
        """A hook that another has been put over goes on running, until that one comes off."""
        self.is_applied = False
        if not self.is_outermost():
            return
        if self._hidden is None:
            delattr(self.owner(), self.name)
            return
        setattr(self.owner(), self.name, self._hidden)
        if (
            isinstance(below := getattr(self._hidden, "patch", None), Patch)
            and not below.is_applied
        ):
            below.undo()


def applied() -> list[Patch]:
    """Oldest first."""
    return [patch for patch in _record.values() if patch.is_applied and patch.owner() is not None]


def undo(patches: Sequence[Patch]) -> None:
    for patch in reversed(patches):
        patch.undo()


def around(hook: Call, *leading: Any) -> Wrapper:
    """`hook` is given `leading`, the function that it replaces, and the call's arguments."""
    return partial(partial, hook, *leading)


def unbound(call: Call, name: str) -> tuple[Any, Callable[[], Any]]:
    """For a hook on an instance: `cls.name(alive(), ...)` is `call(...)`, with a frame less."""
    if parts := getattr(call, "unbound", None):
        return parts  # type: ignore[no-any-return]
    return SimpleNamespace(**{name: lambda _, *args, **kwargs: call(*args, **kwargs)}), type(None)


def _method(cls: type, name: str, alive: Callable[[], Any]) -> Call:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(cls, name)(alive(), *args, **kwargs)

    call.unbound = cls, alive  # type: ignore[attr-defined]
    return call


def _shared_hook(stock: Any, call: Call, wrapper: Wrapper) -> Any:
    """A plain function goes on as it is. Any other hook costs a frame more, behind a proxy that
    binds it and passes for the original, as Ray's actors and torch's operators need."""
    if isinstance(stock, classmethod):
        call = lambda cls, *args, **kwargs: stock.__get__(None, cls)(*args, **kwargs)  # noqa: E731
    hook = wrapper(call)
    if type(hook) is FunctionType and not isinstance(stock, classmethod | staticmethod):
        return update_wrapper(hook, call)

    # wrapt also names the `__self__` of what is bound already, such as a builtin or an operator.
    is_bound = hasattr(stock, "__self__")

    def bind(_: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if is_bound or instance is None:
            return hook(*args, **kwargs)
        return hook(instance, *args, **kwargs)

    return wrapt.FunctionWrapper(stock, bind)
