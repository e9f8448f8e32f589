"""What the tests' engines checked, summed over pytest's processes, and the summary of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from infersan.dashboards.text import counted, printable
from infersan.records import Gap
from infersan.trace.counters import family
from infersan.trace.reader import Run


def by_reason(gaps: Iterable[Gap]) -> list[str]:
    """A line for each reason, with its rules."""
    rules: dict[str, list[str]] = {}
    for gap in gaps:
        rules.setdefault(gap.reason, []).append(gap.invariant)
    return [f"{', '.join(names)}: {reason}" for reason, names in rules.items()]


@dataclass
class Tally:
    # "tests" that ran, those "checked" and violations "expected"; "runs", and their own counters.
    counts: dict[str, int] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    hazards: list[str] = field(default_factory=list)  # that failed nothing
    strays: list[str] = field(default_factory=list)  # failures that no running test could take

    def count(self, name: str, number: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + number

    def add(self, other: "Tally") -> None:
        for name, number in other.counts.items():
            self.count(name, number)
        self.gaps += other.gaps
        self.hazards += other.hazards
        self.strays += other.strays

    def with_runs(self, runs: Iterable[Run]) -> "Tally":
        total = Tally()
        total.add(self)
        for run in runs:
            total.add(Tally({**run.counters, "runs": 1}, by_reason(run.gaps)))
        return total

    def ran(self, prefix: str) -> dict[str, int]:
        return {name: n for name, n in family(Counter(self.counts), prefix).items() if n}

    def lines(self) -> list[str]:
        counts, checks = Counter(self.counts), self.ran("checks/")
        lines = [
            f"{counted(sum(checks.values()), 'check')} of {counted(counts['steps'], 'step')} in "
            f"{counted(counts['runs'], 'run')}, during {counts['checked']:,} of "
            f"{counted(counts['tests'], 'test')}",
            f"Rules that made checks: {', '.join(checks) or 'none'}",
            f"Paths run live: {', '.join(self.ran('paths/')) or 'none'}",
            *(f"Not covered: {printable(gap)}" for gap in dict.fromkeys(self.gaps)),
        ]
        if counts["expected"]:
            lines.append(f"Expected: {counted(counts['expected'], 'violation')}")
        return lines + self.hazards
