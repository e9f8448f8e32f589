"""Attaches to someone else's code without ever raising into it."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from infersan.instrument.recorder import Recorder
from infersan.patches import Call, Patch, Wrapper, around, when_imported


class Row(NamedTuple):
    """Of an engine's table of hooks: methods of one class, or functions of one module.

    `lacks` says what a sound engine may be without:
    - "module": a release that has no use for these hooks has no such module.
    - "object": every release has the methods, but not every platform's, model's or drafter's class.
    - "method": a release may lack any of them.
    """

    owner: str  # "module:Class" or "module"
    methods: str  # with spaces between
    rules: Sequence[str] = ()  # that rest on them
    lacks: Literal["", "module", "object", "method"] = ""

    def target(self, name: str) -> str:
        return f"{self.owner.replace(':', '.')}.{name}"

    def require(self, owner: Any, names: Iterable[str] = ()) -> None:
        """Raises, for the caller's guard to report, if `owner` lacks a method that it must have."""
        for name in names or self.methods.split():
            if name not in self.methods.split():
                raise KeyError(name)
            if not ((owner is not None and hasattr(owner, name)) or self._may_lack(name)):
                raise MissingError(self, name)

    def patch(self, owner: Any, each: Wrapper | None = None, /, **named: Wrapper) -> list[Patch]:
        """Hooks the named methods of `owner`, or each of the row's in the same way."""
        wrappers = dict.fromkeys(self.methods.split(), each) if each else named
        self.require(owner, wrappers)
        return [Patch(owner, name, its) for name, its in wrappers.items() if hasattr(owner, name)]

    def on_import(self, recorder: Recorder, each: Wrapper | None = None, **named: Wrapper) -> None:
        """Hooks the row's own class or module once it is imported: a process imports nothing for
        us."""
        module, _, cls = self.owner.partition(":")
        wrappers = dict.fromkeys(self.methods.split(), each) if each else named

        def attach(imported: Any) -> None:
            for name, wrapper in wrappers.items():
                try:
                    self.patch(getattr(imported, cls, None) if cls else imported, **{name: wrapper})
                except MissingError as error:
                    recorder.unhooked(self.rules, str(error))
                except Exception as error:
                    recorder.broke("the installation of hooks", error, self.rules)

        when_imported(attach, module)

    def _may_lack(self, name: str) -> bool:
        """Only the row's own class tells a renamed method from one that an object never had."""
        module, _, cls = self.owner.partition(":")
        own = getattr(sys.modules.get(module), cls, None)
        is_renamed = own is not None and not hasattr(own, name)
        return self.lacks == "method" or (self.lacks == "object" and not is_renamed)


class MissingError(AttributeError):
    def __init__(self, row: Row, name: str) -> None:
        super().__init__(f"this engine version has no {row.target(name)}")
        self.rules = row.rules


class Guard:
    """Runs our side of a hook. After one error it stays off, and says what is no longer checked."""

    def __init__(self, recorder: Recorder, where: str, invariants: Iterable[str]) -> None:
        self.on = True
        self.on_trip: list[Call] = []
        self._recorder = recorder
        self._where = where
        self._invariants = list(invariants)

    def __call__(self, observer: Call, *args: Any) -> Any:
        if self.on:
            try:
                return observer(*args)
            except Exception as error:
                self.trip(error)
        return None

    def before(self, observer: Call) -> Wrapper:
        """`observer` is given the call's arguments."""
        return around(self._before, observer)

    def after(self, observer: Call, *, replaces: bool = False) -> Wrapper:
        """`observer` is given the result and the arguments. With `replaces`, anything but None
        that it returns is the result instead."""
        return around(self._after, observer, replaces)

    def trip(self, error: Exception) -> None:
        self.on = False
        for stop in self.on_trip:
            with contextlib.suppress(Exception):  # it may be what has just failed
                stop()
        if isinstance(error, MissingError):
            with contextlib.suppress(Exception):
                self._recorder.missed(error.rules, str(error))
        self._recorder.broke(self._where, error, self._invariants)

    def _before(self, observer: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.on:
            try:
                observer(*args, **kwargs)
            except Exception as error:
                self.trip(error)
        return call(*args, **kwargs)

    def _after(
        self, observer: Call, replaces: bool, call: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = call(*args, **kwargs)
        if self.on:
            try:
                if (other := observer(result, *args, **kwargs)) is not None and replaces:
                    return other
            except Exception as error:
                self.trip(error)
        return result
