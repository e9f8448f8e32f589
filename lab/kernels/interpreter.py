"""Repairs to Triton 3.9.0's interpreter, which runs vLLM's own Triton kernels on a CPU."""

from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter


def register() -> None:
    _type_comparisons_as_masks()
    _patch_language_once()


def _type_comparisons_as_masks() -> None:
    """A comparison keeps its operands' dtype, so a broadcast scalar is refused as a mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(self: Any, *args: Any) -> Any:
        result = binary_op(self, *args)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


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
