"""Tells which vLLM connectors load layer by layer, from the code of their wait.

They do not declare it: `requires_piecewise_for_cudagraph` is exactly what a faulty one forgets.
"""

import dis
import inspect
from types import CodeType
from typing import Any, NamedTuple

WAIT = "wait_for_layer_load"
_INERT = {"logger", "debug", "info", "AssertionError"}
_ADVANCES = {"next", "__next__", "send", "popleft"}


class Loader(NamedTuple):
    connector: Any
    counts: bool  # each wait is for the next layer, whatever name it is given


def members(connector: Any) -> list[Any]:
    """The connector, or those inside a MultiConnector."""
    inner = getattr(connector, "_connectors", None)
    if not isinstance(inner, list | tuple):
        return [connector]
    return [member for child in inner for member in members(child)]


def layerwise(connector: Any) -> list[Loader]:
    """Those of its members that have something to wait for."""
    waits = [(member, _working_waits(member)) for member in members(connector)]
    return [Loader(member, any(map(_counts, codes))) for member, codes in waits if codes]


def _working_waits(owner: Any) -> list[CodeType]:
    if not getattr(owner, "use_layerwise", True):  # LMCache's switch
        return []
    for cls in type(owner).__mro__:
        if WAIT not in vars(cls):
            continue
        function = inspect.unwrap(vars(cls)[WAIT])
        code = getattr(function, "__code__", None)
        if code is None:  # native, so all that is known is that it does something
            return [_native.__code__]
        names = set(code.co_names) - _INERT
        if names == {"super", WAIT}:
            continue
        if WAIT not in names:
            return [code] if names or code.co_freevars else []
        held = {name: getattr(owner, name, None) for name in names - {WAIT}}
        inner = [value for value in held.values() if hasattr(value, WAIT)]
        own = [code] if len(inner) < len(held) or not held else []
        return own + [found for value in inner for found in _working_waits(value)]
    return []


def _native(_: object, layer_name: str) -> str:
    return layer_name


def _counts(code: CodeType) -> bool:
    if _ADVANCES.intersection(code.co_names):
        return True
    if code.co_argcount < 2:
        return False
    name = code.co_varnames[1]
    # Since Python 3.13 one instruction may load two locals.
    return not any(
        name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
        for step in dis.get_instructions(code)
        if "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_CLOSURE")
    )
