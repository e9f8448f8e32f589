"""The scorecard's results, and the table that they make. No engine is imported here."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from lab.scorecard.reports import REPORTS

GPU = "gpu"
TARGET = 0.9
_COLUMNS = (
    *("Report", "Engine", "Put back", "Stand-in"),
    *("Output", "Engine noticed", "Caught by", "Steps", "Contained"),
)
_MODEL_COLUMNS = (
    *("Report", "Put back", "Stand-in", "Output", "Caught by"),
    *("Module named", "Right one", "First try", "In bfloat16"),
)


@dataclass
class Row:
    report: int
    engine: str
    how: str
    stand_in: str = ""
    note: str = ""
    output: str = ""  # with infersan off: wrong, hang, error or right
    noticed: str = ""
    rule: str = ""
    severity: str = ""
    message: str = ""
    steps: int | None = None
    contained: str = ""
    seconds: int = 0
    problems: list[str] = field(default_factory=list)  # with any, the row proves nothing
    # Only for a wrong model:
    expected: str = ""  # the module to blame
    first_try: str = ""
    module: str = ""  # that the violation names
    size: str = ""  # of the error, in the violation's words
    coarse_module: str = ""  # these two are the same in bfloat16, and empty for a miss
    coarse_size: str = ""

    @property
    def reproduced(self) -> bool:
        return self.output in ("wrong", "hang")

    @property
    def caught(self) -> bool:
        return bool(self.rule) and not self.problems


@dataclass(frozen=True)
class Tally:
    """Of reports. One is caught only if each of its reproduced cases is."""

    reproduced: set[int]
    missed: set[int]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Tally":
        shown = [row for row in rows if row.reproduced]
        return cls({row.report for row in shown}, {row.report for row in shown if not row.caught})

    def __str__(self) -> str:
        total = len(self.reproduced)
        missed = f" (missed: {_numbers(self.missed)})" if self.missed else ""
        return f"{total - len(self.missed)} caught of {total} reproduced{missed}"


def passes(rows: Sequence[Row]) -> bool:
    tally = Tally.of(rows)
    enough = len(tally.missed) <= (1 - TARGET) * len(tally.reproduced) + 1e-9
    return enough and not any(row.problems for row in rows)


def table(rows: Sequence[Row], reports: Collection[int]) -> str:
    """Markdown, with a line for each of `reports` that has no row."""
    lines, model_lines, notes = [], [], []
    for number in sorted(reports):
        report = REPORTS[number]
        title = f"[{number}]({report.url})" if report.url else str(number)
        title += f" {report.defect}"
        own = [row for row in rows if row.report == number]
        for row in own:
            if row.expected:
                model_lines.append(_line([title, row.how, row.stand_in, *_model_results(row)]))
            else:
                lines.append(_line([title, row.engine, row.how, row.stand_in, *_results(row)]))
            title = str(number)
            notes += [f"- {number}: {text}" for text in (row.note, *row.problems) if text]
        if not own:
            lines.append(_line([title, "", "", "", "not run", "", "", "", ""]))
            notes += [f"- {number}: {report.obstacle}"] * bool(report.obstacle)
    tables = [*_headed(_COLUMNS, lines), *_headed(_MODEL_COLUMNS, model_lines)]
    return "\n".join([*tables, *dict.fromkeys(notes), "", *_totals(rows, reports)])


def _headed(columns: Sequence[str], lines: list[str]) -> list[str]:
    return [_line(columns), _line(["---"] * len(columns)), *lines, ""] if lines else []


def _model_results(row: Row) -> list[str]:
    output, _, rule, *_ = _results(row)
    rule += f", {row.size}" * bool(row.size)
    named = [f"`{row.module}`", _aim(row.module, row.expected)] if row.module else ["", ""]
    coarse = "**missed**" * row.reproduced
    if row.coarse_module:
        coarse = row.coarse_size + f", at `{row.coarse_module}`" * (row.coarse_module != row.module)
    return [output, rule, *named, row.first_try, coarse]


def _aim(named: str, expected: str) -> str:
    if f"{named}.".startswith(f"{expected}."):
        return "yes"
    layer = re.match(r"\w+\.\d+\.", expected)
    return "the layer only" if layer and f"{named}.".startswith(layer[0]) else "**no**"


def _results(row: Row) -> list[str]:
    if not row.output:
        return ["did not finish", "", "", "", ""]
    if not row.rule:
        return [row.output, row.noticed, "**missed**" if row.reproduced else "", "", ""]
    rule = f"`{row.rule}`" + " (hazard)" * (row.severity == "hazard")
    return [row.output, row.noticed, rule, str(row.steps), row.contained]


def _totals(rows: Sequence[Row], reports: Collection[int]) -> list[str]:
    real = Tally.of([row for row in rows if not row.stand_in])
    others = [row for row in rows if row.stand_in and row.report not in real.reproduced]
    every, tried = Tally.of(rows), {row.report for row in rows}
    return [
        f"- Reports, in all: {every}",
        f"- With no stand-in: {real}",
        f"- Only with a stand-in: {Tally.of(others)}",
        f"- Tried, with no wrong output and no hang: {_numbers(tried - every.reproduced)}",
        f"- Not run: {_numbers(set(reports) - tried)}",
    ]


def _numbers(numbers: Collection[int]) -> str:
    return ", ".join(map(str, sorted(numbers))) or "none"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
