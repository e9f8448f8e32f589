"""Tells whether an operation on a cache buffer reads what the buffer holds."""

import re
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from infersan.fixes.gating.access_hooks import Use

_OVERWRITES = {"__setitem__", "copy_", "index_put_", "index_copy_", "scatter_", "fill_", "zero_"}
_TO_HOST = {"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__"}
_SHAPE_ONLY = re.compile(r"new_.*|.*_like|__get__")
_LIKE_ARGUMENT = re.compile(r"to|.*_as")
# vLLM writes the step's new tokens before the wait, from methods of these names.
_CACHE_UPDATE = re.compile(r"cache_update|update_kv_cache")
# A kernel shows nothing of what it does with a pointer, so its name and its caller's must tell.
_WRITER = re.compile(r"and_cache|insert|(?<!re)store|write|scatter|append|rope|prep", re.IGNORECASE)
_READER = re.compile(r"attention|attn|logits|gather|index|topk|score", re.IGNORECASE)
_PLUMBING = ("torch", "triton", "infersan.fixes.gating", "infersan.instrument")
_DEPTH = 24


class Access(NamedTuple):
    kind: Literal["read", "unknown"]
    by: str


def judge(use: "Use") -> Access | None:
    """None if the operation only writes, or looks only at the tensor's description."""
    import torch

    function = use.function
    name = getattr(function, "__name__", "").partition(".")[0]
    module = getattr(function, "__module__", None) or ""
    is_kernel = name == "data_ptr" or ("._ops" in module and not module.endswith(".aten"))
    if not is_kernel:
        result = (
            use.result[0] if isinstance(use.result, list | tuple) and use.result else use.result
        )
        if not (isinstance(result, torch.Tensor) or name in _TO_HOST):
            return None
        if use.is_target and name in _OVERWRITES:
            return None
        if _SHAPE_ONLY.fullmatch(name) or (not use.is_target and _LIKE_ARGUMENT.fullmatch(name)):
            return None
    frames = list(_stack())
    if any(_CACHE_UPDATE.search(frame.f_code.co_name) for frame in frames):
        return None
    if name == "data_ptr":
        name = _triton_kernel(frames)
        if not name:  # an address may be taken just to compare it
            return None
    caller = next((f for f in frames if not _module(f).startswith(_PLUMBING)), frames[-1])
    code = caller.f_code
    by = f"{name} in {code.co_name} ({PurePath(code.co_filename).name}:{caller.f_lineno})"
    if not is_kernel:
        return Access("read", by)
    if _WRITER.search(f"{name} {code.co_name}"):
        return None
    return Access("read" if _READER.search(f"{name} {code.co_name}") else "unknown", by)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    # Triton's argument binder is generated code, in no module.
    return str(frame.f_globals.get("__name__", "triton"))


def _triton_kernel(frames: list[FrameType]) -> str:
    for frame in frames:
        if not _module(frame).startswith(_PLUMBING):
            break
        if _module(frame).startswith("triton") and hasattr(frame.f_locals.get("self"), "fn"):
            return str(getattr(frame.f_locals["self"].fn, "__name__", "a Triton kernel"))
    return ""
