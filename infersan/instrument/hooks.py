"""Attaches to someone else's code without ever raising into it."""

import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import wrapt

from infersan.instrument.recorder import Recorder

# Called with the original (already bound), its instance or None, and the call's arguments.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class Guard:
    """Runs our side of a hook. After one error it stays off, and says what is no longer checked."""

    def __init__(self, monitor: Recorder, where: str, invariants: Iterable[str]) -> None:
        self.on = True
        self.on_trip: Callable[[], None] = lambda: None
        self._monitor = monitor
        self._where = where
        self._invariants = list(invariants)

    def __call__(self, observer: Callable[..., Any], *args: Any) -> Any:
        if self.on:
            try:
                return observer(*args)
            except Exception as error:
                self.trip(error)
        return None

    def trip(self, error: Exception) -> None:
        self.on = False
        self.on_trip()
        self._monitor.broke(self._where, error, self._invariants)


def wrap_on_import(
    monitor: Recorder, module: str, name: str, wrapper: Wrapper, invariants: Iterable[str]
) -> None:
    """Wrap `module.name` now or when it is imported, so that a process imports nothing for us."""

    def attach(imported: ModuleType) -> None:
        try:
            wrapt.wrap_function_wrapper(imported, name, wrapper)
        except Exception:
            monitor.unhooked(invariants, f"this engine version has no {module}.{name}")

    wrapt.register_post_import_hook(attach, module)


def original(instance: object, name: str) -> Callable[..., Any]:
    """The method that an attribute `name` set on `instance` will hide.

    A hook on the instance is outside every subclass and every patch of the class, even a later
    one, so it sees what the caller really gets. It must not keep the instance alive: an engine
    that is dropped has to give its memory back at once.
    """
    cls, reference = type(instance), weakref.ref(instance)
    current: Callable[..., Any] = getattr(instance, name)  # a renamed method fails now, not later
    # Not by looking in `vars(instance)`, which slows every later access to its attributes.
    if getattr(current, "__self__", None) is not instance:
        return current  # someone else's hook on the instance
    return lambda *args, **kwargs: getattr(cls, name)(reference(), *args, **kwargs)
