"""What the readers of the two model runners have in common."""

import weakref
from abc import ABC, abstractmethod
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.monitor.rank import Rank


class RunnerReader(ABC):
    """Reads host values only: looking at a device tensor would stall the step."""

    def __init__(self, runner: Any, rank: Rank, guard: Guard) -> None:
        self.runner = weakref.proxy(runner)
        self.rank = rank
        self.guard = guard
        self.checking = False  # a stamped step is being prepared and has not been seen yet

    @abstractmethod
    def before_step(self) -> None:
        """Called ahead of each live step, when the runner's buffers all exist."""

    @abstractmethod
    def prompt_of(self, new: Any) -> Any:
        """The tokens of a `NewRequestData` that this runner takes as its prompt."""

    def ran(self, graph_mode: Any, rows: int, tokens: int, padded: Any) -> None:
        """`padded` is the descriptor of the batch that the model really gets."""
        path = graph_mode.name.lower()
        if path == "none":
            path = "compiled" if self.runner.compilation_config.mode else "eager"
        self.rank.ran(path, rows, tokens, padded.num_reqs or rows, padded.num_tokens)
