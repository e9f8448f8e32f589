"""Repairs to Triton 3.9.0's interpreter, which runs vLLM's own Triton kernels on a CPU."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy
from triton.language.extra import libdevice
from triton.runtime import interpreter


def register() -> None:
    _type_comparisons_as_masks()
    _supply_log1p()
    _patch_language_once()
    _skip_overflow_checks()


def _type_comparisons_as_masks() -> None:
    """A comparison keeps its operands' dtype, so a broadcast scalar is refused as a mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(self: Any, *args: Any) -> Any:
        result = binary_op(self, *args)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


def _supply_log1p() -> None:
    """libdevice's functions return None in the interpreter; 0.30 samples with this one."""

    def log1p(x: Any) -> Any:
        handle = interpreter.interpreter_builder.unary_op(x.handle, numpy.log1p)
        return interpreter.tl.tensor(handle, x.type)

    libdevice.log1p = log1p


def _patch_language_once() -> None:
    """For speed: the interpreter patches and restores triton.language around every call."""
    patch_language = interpreter._patch_lang
    seen: set[str] = set()

    def patch_once(kernel: Callable[..., object]) -> Any:
        if kernel.__module__ not in seen:
            seen.add(kernel.__module__)
            patch_language(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _skip_overflow_checks() -> None:
    """For speed: each integer operation is redone in 64 bits, for a check that is off."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
