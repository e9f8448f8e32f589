"""What is replayed, and what a rank answers in one step of a replay."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from infersan.events.replay import FirstNaN, Readings

RULES = ["model.replay", "model.reference"]
RECORDED_TOKENS = 64  # of a request
MOST_AUDITS = 8  # that are open at a time
LOOKING = "eager", "jittered", "decode", "search", "as loaded"  # the ways that look at each module


@dataclass
class Subject:
    """The input of a request, as far as it had come when its recording ended."""

    tokens: list[int]
    prompt_end: int
    admitted: int  # the step

    @property
    def is_text(self) -> bool:
        """Whether the model was given nothing but its tokens."""
        return True

    @property
    def adapter_folder(self) -> str:
        return ""

    def spans(self) -> Iterator[range]:
        """Of its media."""
        return iter(())


@dataclass
class Answer:
    refusal: str = ""  # all ranks refuse alike
    is_broken: bool = False
    seconds: float = 0.0
    readings: Readings | None = None  # from one rank of the last stage
    modules: dict[str, Any] = field(default_factory=dict)  # from one rank of each stage
    widths: dict[str, int] = field(default_factory=dict)
    nan: FirstNaN | None = None
    is_finite: bool = True


@dataclass
class Recording:
    readings: Readings | None
    paths: list[str]
    seconds: float  # that it took from the customers' steps


NO_SLOT = "no free slot"
