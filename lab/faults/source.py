"""Undoes an upstream fix by rewriting the real function's source, in this process."""

import inspect
import pkgutil
import textwrap
from types import CodeType


def rewrite(target: str, *changes: tuple[str, str]) -> None:
    """Makes each (old, new) change in `module:Class.method`. Each old text must occur once.

    The function keeps its identity, so its decorators and any hooks on it stay.
    """
    function = inspect.unwrap(pkgutil.resolve_name(target))
    source = inspect.getsource(function)
    for old, new in changes:
        if (count := source.count(old)) != 1:
            raise RuntimeError(f"{target} holds {old!r} {count} times")
        source = source.replace(old, new)
    closure = ", ".join(function.__code__.co_freevars)
    outer = f"def outer({closure}):\n{textwrap.indent(source, ' ')}"
    code = compile(outer, f"<{target}, rewritten>", "exec")
    for name in "outer", function.__code__.co_name:
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    function.__code__ = code
