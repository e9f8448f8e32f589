"""What a case of the scorecard is made of."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FOLDER = "LAB_SCORECARD_FOLDER"
DTYPE = "LAB_SCORECARD_DTYPE"  # set in some plays of a case that has a `module`


@dataclass(frozen=True)
class Seen:
    """What the clients got. A case never looks at infersan to fill this in."""

    wrong: bool = False  # a client was sent something other than the oracle's answer
    hung: bool = False
    failed: bool = False  # a client got an error, or the engine died
    logged: bool = False  # the engine's own log warns of this very fault


@dataclass(frozen=True)
class Case:
    """`play(True)` runs the engine with the defect. `play(False)` is the control: the same traffic
    without it or, for a defect of the unmodified engine, with its trigger or its cause taken away.

    Each play has a process of its own, with `INFERSAN` and `INFERSAN_DIR` set.
    """

    report: int  # a key of `reports.REPORTS`
    engine: str  # a name of `scripts/engine`, or "gpu"
    how: str  # what was put back, or "unmodified" and what provokes it
    play: Callable[[bool], Seen]
    stand_in: str = ""  # the part of the defect's mechanism that is not the real one
    env: Mapping[str, str] = field(default_factory=dict)
    note: str = ""  # why it is not reproduced, missed or not contained
    # Only for a wrong model:
    module: str = ""  # the violation should name it, or a part of it
    first_try: str = ""  # what came of its first run, before any change to infersan
    control: str = ""  # cases with the same text here have the same control, which is played once


def folder() -> Path:
    """This play's own folder. Every trace under it is read."""
    return Path(os.environ[FOLDER])


def struck() -> None:
    """Call, in any process, when the defect takes effect. Steps are counted from the first call.

    Where the engine is unmodified, call it before sending the request that meets the defect.
    """
    with (folder() / "struck").open("a") as file:
        print(time.time_ns(), file=file)


def judged(answers: Iterable[tuple[Any, Sequence[int]]]) -> Seen:
    """From pairs of a result, with `tokens` and `finish_reason`, and the oracle's tokens."""
    wrong = failed = False
    for result, right in answers:
        ended = result.finish_reason == "error"
        failed |= ended
        wrong |= list(result.tokens) != list(right[: len(result.tokens)] if ended else right)
    return Seen(wrong=wrong, failed=failed)
