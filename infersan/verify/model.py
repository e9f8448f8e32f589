"""What the parts of `verify` hand to each other."""

from dataclasses import dataclass, field
from typing import Any

from infersan.probe.model import Answer, Case
from infersan.reference.settings import Choices

ALONE, CROWD = "alone", "in a crowd"


class NoVerdict(Exception):
    """The server cannot be compared with the checkpoint. The text is the reason."""


@dataclass(frozen=True)
class Options:
    checkpoint: str | None
    revision: str | None
    adapter: str | None
    choices: Choices
    tokenizer: str | None
    chat_template: str | None  # its text
    template_arguments: dict[str, Any]
    chunk: int | None  # the most tokens that the server prefills in a step
    prompts: tuple[Case, ...]
    chat: bool
    concurrency: int
    max_tokens: int
    prompt_tokens: int | None
    time_budget: float
    timeout: float
    device: str


@dataclass
class Exchange:
    """A request, and what became of it."""

    case: Case
    phase: str
    expected: list[int] | None  # the tokenizer's prompt, unless servers may render it otherwise
    answer: Answer = field(default_factory=Answer)
    prompt: list[int] = field(default_factory=list)  # the tokens that the server's model read
    decoded: list[int] = field(default_factory=list)  # those of the answer, as far as is known
    ratio: float | None = None  # its error over the yardstick

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.case.prompt, str)


@dataclass
class Evidence:
    """Filled in as far as a run gets."""

    url: str
    model: str = ""
    listed_path: str = ""  # what the server says that it loaded
    checkpoint: str = ""
    adapter: str = ""
    dtype: str = ""  # the checkpoint's
    has_code: bool = False  # of its own
    exchanges: list[Exchange] = field(default_factory=list)
    not_tested: list[str] = field(default_factory=list)
    values: dict[str, Any] | None = None  # the comparison of logprobs
    foreign: str | None = None  # why the checkpoint must be another model's
    dead: str | None = None
    stopped: str | None = None
