"""What the reference is asked, and what it answers."""

from typing import Any

import msgspec
from numpy.typing import NDArray


class NotCoveredError(Exception):
    """The reference cannot run this. The text is the reason, in plain words."""


class Choices(msgspec.Struct):
    """What the operator chose, by vLLM's names."""

    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str = ""  # at load; a quantized checkpoint's own settings take precedence
    overrides: dict[str, Any] = msgspec.field(default_factory=dict)  # --hf-overrides
    trust_remote_code: bool = False


class Passage(msgspec.Struct):
    """Positions `start` to `len(tokens) - 2` are scored, each by the logprob of the next token."""

    tokens: list[int]
    start: int
    adapter: str = ""  # a PEFT LoRA folder


class Run(msgspec.Struct):
    """One pass over a passage. Every array has a row for each scored position."""

    logprobs: NDArray[Any]
    hidden: NDArray[Any] | None = None
    modules: dict[str, NDArray[Any]] = msgspec.field(default_factory=dict)  # in order of ending


class Scores(msgspec.Struct):
    exact: Run  # in float32
    rounded: Run  # the yardstick: with the rounding that the operator chose
