"""Puts a fix's code around the engine's, so that an error in the fix stays out of the engine."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import wrapt


class Hook(NamedTuple):
    """Runs around `owner.name`. Both callbacks get the call's arguments, `self` first.

    `after` gets the result ahead of them, and may return another in its place.
    """

    owner: Any
    name: str
    before: Callable[..., None] | None = None
    after: Callable[..., Any] | None = None


class Patches:
    """One fix's hooks. The first error in any of them switches all of them off."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._active = True
        self._originals: list[tuple[Hook, Any]] = []

    def add(self, hook: Hook) -> None:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            arguments = args if instance is None else (instance, *args)
            self._call(hook.before, arguments, kwargs)
            result = wrapped(*args, **kwargs)
            replacement = self._call(hook.after, (result, *arguments), kwargs)
            return result if replacement is None else replacement

        original = inspect.getattr_static(hook.owner, hook.name)
        setattr(hook.owner, hook.name, wrapt.FunctionWrapper(original, wrapper))
        self._originals.append((hook, original))

    def undo(self) -> None:
        """Only safe before anyone else has wrapped the same names."""
        for hook, original in reversed(self._originals):
            setattr(hook.owner, hook.name, original)

    def _call(self, callback: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        if callback is None or not self._active:
            return None
        try:
            return callback(*args, **kwargs)
        except Exception as error:
            self._active = False
            with contextlib.suppress(Exception):
                self._on_error(error)
            return None
