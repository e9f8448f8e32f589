"""What the checker must know of a model to judge its audits, as far as engines agree on it."""

from typing import Any

_FLOATS = "bfloat16", "float16", "float32"  # the coarsest first


def dtype_of(types: set[str], device: str, *, has_states: bool) -> tuple[str, bool]:
    """The coarsest of a model's and its cache's `types` that it computes in, and whether it loses
    more than that type does."""
    if device != "cpu":
        types = {*types, "float16"}  # kernels multiply float32 as TF32, which has as few digits
    dtype = next(name for name in _FLOATS if name in types)
    # A decode rounds a recurrent state at every token, and a prefill once a chunk.
    return dtype, bool(types - {*_FLOATS}) or (has_states and dtype == "bfloat16")


def obstacle_in_rope(config: Any, engine: str) -> str:
    """Why the reference would not be comparable."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    if not kinds & {"longrope", "dynamic"}:
        return ""
    return (
        f"{engine} scales this rotary embedding for the longest request, and transformers for each"
    )
