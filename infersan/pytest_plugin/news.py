"""Reads what the tests' engines have recorded, and tells what is new since the last look."""

import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from infersan import plugin
from infersan.dashboards.text import counted, describe, printable
from infersan.pytest_plugin.tally import by_reason
from infersan.records import Step, Violation
from infersan.trace.follower import Totals
from infersan.trace.format import SUFFIX
from infersan.trace.health import is_serving
from infersan.trace.process import CAUGHT_UP
from infersan.trace.reader import Run, TraceError, read

PATIENCE_SECONDS = 20.0


class Item(NamedTuple):
    text: str
    rule: str = ""  # empty if it is no violation, but says what went unchecked
    is_hazard: bool = False
    happened: int = 0  # nanoseconds since the epoch, if that may be long before it was found


class News:
    def __init__(self, tag: str) -> None:
        self.runs: dict[Path, Run] = {}
        self._tag = tag
        self._ended: set[Path] = set()  # the files of runs that are over
        self._behind: set[Path] = set()
        self._told: set[tuple[str, str]] = set()  # by run: violations' ids, and texts
        self._counted: Counter[tuple[str, str, str]] = Counter()  # by run, rule and severity
        self._victims: set[tuple[str, str, str, int]] = set()

    @property
    def checks(self) -> int:
        counters = (run.counters for run in self.runs.values())
        return sum(n for each in counters for name, n in each.items() if name.startswith("checks/"))

    def look(self, directory: Path) -> list[Item]:
        """Waits until the checkers have judged all that the engines have done so far."""
        moment = time.time_ns()
        plugin.sync()  # a checker that is still starting has no file to wait on
        items: list[Item] = []
        for folder in sorted(directory.glob(f"*{self._tag}")):
            # A run that seemed over goes on if one of its engines starts another.
            if not self._ended.issuperset(folder.glob(f"*{SUFFIX}")):
                items += self._read(folder, moment)
        return items

    def _read(self, folder: Path, moment: int) -> list[Item]:
        was_behind = folder in self._behind
        try:
            runs = read(folder, patience=0)
            if any(_lags(run, moment) for run in runs):
                runs = read(folder, patience=PATIENCE_SECONDS)
        except TraceError as error:
            return self._once(folder.name, [str(error)])
        items: list[Item] = []
        self._behind.discard(folder)
        for run in runs:
            self.runs[folder] = run
            items += self._violations(run, was_behind) + self._once(run.id, _lapses(run))
            if _lags(run, moment):
                self._behind.add(folder)
                late = f"a checker of run {run.id} did not catch up in {PATIENCE_SECONDS:g} s"
                items.append(Item(f"Not fully checked: {late}"))
            elif not is_serving(run):
                self._ended.update(process.path for process in run.processes)
        return items

    def _once(self, run: str, lapses: list[str]) -> list[Item]:
        new = [text for text in dict.fromkeys(lapses) if (run, text) not in self._told]
        self._told.update((run, text) for text in new)
        return [Item(f"Not fully checked: {printable(text)}") for text in new]

    def _violations(self, run: Run, was_behind: bool) -> list[Item]:
        items: list[Item] = []
        violations, harmed = run.violations, Counter[str]()
        for victim in run.victims()[0] if violations else ():
            key = run.id, victim.violation, victim.request, victim.time
            harmed[victim.violation] += victim.role != "exposed" and key not in self._victims
            self._victims.add(key)
        for each in violations:
            text, is_hazard = f"{describe(each)}\n  run: {run.id}", each.severity == "hazard"
            if (run.id, each.id) not in self._told:
                self._told.add((run.id, each.id))
                self._counted[run.id, each.invariant, each.severity] += 1
                when = _happened(run, each, was_behind)
                items.append(Item(text, each.invariant, is_hazard, when))
            elif number := harmed[each.id]:
                again = f"An earlier violation harmed {counted(number, 'more request')}."
                items.append(Item(f"{again}\n{text}", each.invariant, is_hazard))
        return items + self._unkept(run)

    def _unkept(self, run: Run) -> list[Item]:
        """After a flood, a trace only counts violations."""
        counters, totals, items = run.counters, Totals(), []
        if counters["lost/violations"] or counters["lost/revisions"]:
            totals.add(run)
        for (rule, severity), number in totals.violations.items():
            if (more := number - self._counted[run.id, rule, severity]) > 0:
                self._counted[run.id, rule, severity] = number
                text = f"{rule}: {counted(more, 'violation')} that run {run.id} had no room to keep"
                items.append(Item(text, rule, severity == "hazard"))
        return items


def _lags(run: Run, moment: int) -> bool:
    return any(each.live and each.counters.get(CAUGHT_UP, 0) < moment for each in run.processes)


def _lapses(run: Run) -> list[str]:
    """Why `strict` would not take the run for fully checked, and what may hide a violation."""
    lapses = [f"{each.where} was switched off by an internal {each.error}" for each in run.errors]
    lapses += by_reason(gap for gap in run.gaps if gap.missed)
    if not (lapses or run.is_fully_checked):
        lapses.append("a rule should have run and did not")
    damaged = (each for each in run.processes if not each.complete)
    return lapses + [f"{each.path}: {problem}" for each in damaged for problem in each.problems]


def _happened(run: Run, violation: Violation, was_behind: bool) -> int:
    """A violation's own time is that of its discovery. Numbers and ids recur from one engine of a
    process to the next, so the latest that fits is taken."""
    times: list[int] = []
    if violation.invariant.startswith("model."):  # an audit follows the request that it is of
        times = [
            request.last_time
            for request in run.requests()
            if request.request in violation.requests and request.last_time <= violation.time
        ]
    elif was_behind:
        times = [
            step.time
            for step in run.records()
            if isinstance(step, Step)
            and (step.engine, step.step) == (violation.engine, violation.step)
            and step.time <= violation.time
        ]
    return max(times, default=0)
