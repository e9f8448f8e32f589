"""Puts a fix's code around the engine's, so that an error in the fix stays out of the engine."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from infersan.patches import Call, Patch, around, undo, when_imported


class Refusal(RuntimeError):
    """Raised by a hook to stop start-up. It is the one error that reaches the engine."""


class Hook(NamedTuple):
    """Runs around `owner.name`. Both callbacks get the call's arguments, `self` first.

    `before` may return keyword arguments to set. `after` gets the result ahead of the arguments,
    and may return another in its place. An `owner` given as "module" or "module:Class" is hooked
    if and when the engine imports it: importing a worker's code can initialise CUDA. `then`
    gets the owner once the hook is on it. `finds` gets the call's arguments first, and returns
    hooks for classes that only a running engine can name, such as its connector's.
    """

    owner: Any
    name: str
    before: Callable[..., dict[str, Any] | None] | None = None
    after: Callable[..., Any] | None = None
    then: Callable[[Any], None] | None = None
    finds: Callable[..., "list[Hook]"] | None = None


def with_stand_in(stand_in: Any, *hooks: Hook) -> list[Hook]:
    """The hooks, and each once more on what a probe runs because it cannot run the real owner."""
    return [*hooks, *(hook._replace(owner=stand_in, then=None) for hook in hooks)]


class Patches:
    """One fix's hooks. The first error in any of them switches all of them off."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._active = True
        self._hooks: list[Hook] = []
        self._patches: list[Patch] = []

    def add(self, hook: Hook) -> None:
        if isinstance(hook.owner, str):
            module, _, name = hook.owner.partition(":")

            def attach(imported: Any) -> None:
                self.add(hook._replace(owner=getattr(imported, name) if name else imported))

            when_imported(lambda found: self._call(attach, (found,), {}), module)
            return

        self._patches.append(Patch(hook.owner, hook.name, around(self._run, hook)))
        self._hooks.append(hook)
        if hook.then:
            hook.then(hook.owner)

    def undo(self) -> None:
        self._active = False
        undo(self._patches)

    def _run(self, hook: Hook, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if hook.finds:
            self._call(self._add_found, (hook.finds, *args), kwargs)
        kwargs.update(self._call(hook.before, args, kwargs) or {})
        result = call(*args, **kwargs)
        replacement = self._call(hook.after, (result, *args), kwargs)
        return result if replacement is None else replacement

    def _add_found(self, finds: Callable[..., list[Hook]], /, *args: Any, **kwargs: Any) -> None:
        for hook in finds(*args, **kwargs):
            if hook not in self._hooks:
                self.add(hook)

    def _call(self, callback: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        if callback is None or not self._active:
            return None
        try:
            return callback(*args, **kwargs)
        except Refusal:
            raise
        except Exception as error:
            self._active = False
            with contextlib.suppress(Exception):
                self._on_error(error)
            return None
