"""Tells who took a buffer from an SGLang pool ahead of its layer's wait, and if it was to read."""

import re
import sys
import weakref
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from infersan.fixes.gating import access_hooks, reads

# The step stores its new tokens before it waits, in slots that no load touches.
_STORES = re.compile(r"_*(set|store|write|clear|reset)_")
_MAY_STORE = re.compile(r"(?<![a-z])(raw|infos?|set|store|write|save|fused|update)(?![a-z])")
_PLUMBING = ("infersan.", "torch.")
_DEPTH = 32


class Taker(NamedTuple):
    accessor: str  # the outermost method of the pool, or "" where its container was indexed bare
    caller: str
    codes: Collection[CodeType]  # of the accessor, what it calls, and its caller
    stores: bool
    is_getter: bool


def taker(holders: Collection[int]) -> Taker:
    owner = method = ""
    codes: list[CodeType] = []
    frame = _outside(sys._getframe())
    while len(codes) < _DEPTH:
        code = frame.f_code
        codes.append(code)
        if code.co_name not in ("<listcomp>", "<genexpr>", "<dictcomp>"):
            first: Any = code.co_argcount and frame.f_locals.get(code.co_varnames[0])
            name = _method_name(first.__class__, code) if id(first) in holders else None
            if not name:
                break
            owner, method = type(first).__name__, name
        if frame.f_back is None:
            break
        frame = _outside(frame.f_back)
    code = frame.f_code
    caller = f"{code.co_name} ({PurePath(code.co_filename).name}:{frame.f_lineno})"
    is_getter = bool(method) and not _MAY_STORE.search(f"{method} {code.co_name}")
    return Taker(
        method and f"{owner}.{method}", caller, codes, bool(_STORES.match(method)), is_getter
    )


class Loan:
    """A buffer that left the pool early. What is done with it decides whether that was a read."""

    def __init__(self, by: Taker, safely: Callable[..., Any]) -> None:
        self._by, self._safely = by, safely
        self._read = ""
        self._written = self._only_looked_at = False

    def lend(self, buffer: Any) -> Any:
        line = access_hooks.AccessHooks(
            access_hooks.Listener(self._touched, lambda use: self._safely(self._used, use))
        )
        self._line = weakref.ref(line)
        return line.lend(buffer)

    def settle(self) -> str:
        """Who has read it up to now, or ""."""
        by, line = self._by, self._line()
        if line is not None:
            line.listeners = []
        if self._read:
            return f"{self._read}, through {by.accessor}" if by.accessor else self._read
        # A native kernel takes a tensor unseen. If the tensor is gone, its use is over too.
        if by.is_getter and line is None and not (self._written or self._only_looked_at):
            return f"{by.caller}, which took it from {by.accessor} and passed it on"
        return ""

    def _touched(self) -> None:
        self._only_looked_at = False

    def _used(self, use: access_hooks.Use) -> None:
        if self._read:
            return
        access = reads.judge(use)
        user = _outside(sys._getframe())
        if access is not None:
            if access.kind == "read":
                self._read = access.by
        elif _writes(use, user):
            self._written = True
        elif user.f_code in self._by.codes:
            self._only_looked_at = True


def _writes(use: access_hooks.Use, user: FrameType) -> bool:
    """Of an operation that is known not to read."""
    name = getattr(use.function, "__name__", "")
    if name == "data_ptr" and user.f_globals.get("__name__", "triton").startswith("triton"):
        return True
    return bool(
        name == "__setitem__"
        or (name.endswith("_") and not name.endswith("__") and use.is_target)
        or "._ops" in (getattr(use.function, "__module__", None) or "")
        or _MAY_STORE.search(user.f_code.co_name)  # a kernel's wrapper, checking its arguments
    )


def _outside(frame: FrameType) -> FrameType:
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
        frame = frame.f_back
    return frame


@lru_cache(maxsize=1024)
def _method_name(cls: type, code: CodeType) -> str | None:
    """As callers know it: a function that was patched onto a class may have any name of its own."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if getattr(member, "__code__", None) is code:
                return name
    return code.co_name if code.co_varnames[0] == "self" else None
