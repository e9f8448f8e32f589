"""One prompt that is loaded again and again from a connector's store, on an engine whose prefix
cache is full and whose audits have no credit left. So the sample finds nothing by luck."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import infersan
from lab.engines import driver
from lab.engines.driver import Job, Result
from lab.scenarios import audits, stores
from lab.scenarios.defects import prompt

QUESTION = prompt(1, 150)
ANSWER = 24
VICTIM = (("victim", ANSWER),)
SMALL = {"num_gpu_blocks_override": 24, "max_model_len": 256}


def run(
    llm: Any,
    change: Callable[[], None] | None,
    answers: Iterable[tuple[str, int]] = VICTIM,
    unsaved: dict[str, Any] | None = None,
) -> dict[str, Result]:
    """The request "before" loads it ahead of the `change`, and those in `answers` after it.
    `unsaved` are the transfer parameters of the requests that push it out of the prefix cache."""
    results = driver.run(llm, [Job("stock", QUESTION, 2)])
    for turn, (name, tokens) in enumerate([("before", ANSWER), *answers]):
        for filler in (f"filler-{turn}-{n}" for n in range(4)):
            driver.run(llm, [stores.job(filler, prompt(filler, 224), 1, **(unsaved or {}))])
        check(llm)
        if turn == 1 and change:
            change()
        if _is_on():
            auditor = audits.auditor_of(llm)
            auditor.budget.credit, auditor.is_choosing = -0.5, False
        results |= driver.run(llm, [Job(name, QUESTION, tokens)])
        check(llm)
    return results


def check(llm: Any) -> None:
    """Completes the open audits."""
    if _is_on():
        infersan.check(llm)


def _is_on() -> bool:
    return os.environ.get("INFERSAN", "0") != "0"
