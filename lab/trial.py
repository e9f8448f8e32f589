"""Runs a scenario under infersan in its own process, and reads what was recorded."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from infersan import plugin
from infersan.dashboards.report import summarize
from infersan.records import INTERVENTIONS
from infersan.trace.counters import family
from infersan.trace.reader import Run, read
from lab.isolate import isolated

T = TypeVar("T")


@dataclass(frozen=True)
class Trial(Generic[T]):
    value: T
    report: dict[str, Any]  # as `infersan report --json` prints it
    records: list[Any]
    interventions: dict[str, int]  # by fix

    @property
    def violations(self) -> list[dict[str, Any]]:
        return self.report["violations"]


def trial(
    scenario: Callable[[], T],
    mode: str,
    env: Mapping[str, str] | None = None,
    *,
    internal_errors: int = 0,
) -> Trial[T]:
    """infersan swallows its own errors to spare its host; here they fail the test."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"INFERSAN": mode, "INFERSAN_DIR": folder, **(env or {})}
        value = isolated(_play, scenario, env=variables)
        runs = read(Path(folder), patience=60)
        report = summarize(runs)
        assert report["internal_errors"] == internal_errors, [run.errors for run in runs]
        records = [record for run in runs for record in run.records()]
        return Trial(value, report, records, interventions(runs))


def _play(scenario: Callable[[], T]) -> T:
    """The child runs no exit handlers, and a reader can only wait for a checker that has a file."""
    value = scenario()
    for recorder in plugin._attached.values():
        if recorder.is_open and not recorder.channel.is_up:
            recorder.sync()
    return value


def interventions(runs: Sequence[Run]) -> dict[str, int]:
    """By fix."""
    return family(sum((run.counters for run in runs), Counter[str]()), INTERVENTIONS)
