"""What a set of runs found, checked, missed and lost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from infersan import catalog
from infersan.dashboards.text import as_json, counted, describe, printable, timestamp
from infersan.records import INTERVENTIONS, Record, Violation
from infersan.trace import affected, audits, health
from infersan.trace.counters import family
from infersan.trace.format import VERSION
from infersan.trace.incidents import Incident
from infersan.trace.reader import Run

_SHOWN_PER_RULE = 5
_SHOWN_PER_SECTION = 40
_LOSSES = {
    "records": "records that the ring could not hold",
    "violations": "violations past the room kept for them",
    "revisions": "violation records with the action taken, past the room kept for them",
    "details": "findings that were shortened to fit",
    "notes": "coverage gaps, internal errors or fix states past the room kept for them",
    "histories": "copies of the steps around a violation",
    "counters": "counters past the room kept for them",
    "writes": "writes that the disk refused, or that were truncated away",
    "affected": "affected requests, at least, that `infersan affected` cannot list",
    "traces": "whole traces, of processes that could not write one",
}


def summarize(runs: Sequence[Run]) -> dict[str, Any]:
    """The JSON of `infersan report`."""
    counters: Counter[str] = Counter()
    for run in runs:
        counters.update(run.counters)
    summaries = [summarize_run(run) for run in runs]
    seen = sum(summary["violations"] for summary in summaries)
    violations = [as_json(violation) for run in runs for violation in run.violations]
    files = [process for run in runs for process in run.processes]
    # A scheduler's first record of a violation is a revision, and its loss is counted as one.
    counters["lost/violations"] = seen - len(violations)
    counters["lost/affected"] = sum(map(affected.lost, runs))
    return {
        "format": VERSION,
        "steps": counters["steps"],
        "internal_errors": sum(summary["internal_errors"] for summary in summaries),
        "violations": violations,
        "violations_seen": seen,
        "incidents": [_incident(each) for run in runs for each in run.incidents],
        "controls": [
            {"run": run.id} | msgspec.structs.asdict(each) for run in runs for each in run.controls
        ],
        "checks": family(counters, "checks/"),
        "paths": family(counters, "paths/"),
        "not_live": family(counters, "runs/"),
        "audits": audits.summary(counters, [each.counters for each in files]),
        "not_covered": [
            {name: value for name, value in gap.items() if value is not False}
            for gap in _distinct(gap for run in runs for gap in run.gaps)
        ],
        "errors": _distinct(error for run in runs for error in run.errors),
        "fixes": fixes(runs),
        "lost": {what: number for what, number in family(counters, "lost/").items() if number},
        "problems": [problem for run in runs for problem in run.problems],
        "complete": all(each.complete for each in files) and not counters["lost/affected"],
        "runs": summaries,
    }


def summarize_run(run: Run) -> dict[str, Any]:
    counters = run.counters
    kept = len(run.violations)
    return {
        "id": run.id,
        "started": timestamp(run.started),
        "live": run.live,
        "mode": run.mode,
        "steps": counters["steps"],
        "violations": max(counters["violations"], kept + counters["lost/violations"]),
        "internal_errors": max(counters["internal_errors"], len(run.errors)),
        "rules": run.rules,
        "missed": list(dict.fromkeys(gap.invariant for gap in run.gaps if gap.missed)),
        "fully_checked": run.is_fully_checked,
        "checker_restarts": counters[health.RESTARTS],
        "processes": [
            {**last.info, "file": str(last.path), "live": last.live}
            | ({"earlier_files": [str(each.path) for each in earlier]} if earlier else {})
            for *earlier, last in run.files_by_process
        ],
    }


def render(runs: Sequence[Run], summary: dict[str, Any]) -> str:
    """The report for a terminal. `summary` is `summarize(runs)`."""
    live = sum(run.live for run in runs)
    totals = [
        counted(len(runs), "run") + (f" ({live} live)" if live else ""),
        counted(summary["steps"], "step"),
        counted(sum(summary["checks"].values()), "check"),
        counted(summary["violations_seen"], "violation"),
        counted(summary["internal_errors"], "internal error"),
    ]
    checks = dict.fromkeys(catalog.RULES, 0) | summary["checks"] if runs else {}
    sections = {
        "Commands of `infersan control`": [
            f"{timestamp(each['time'])}  step {each['step']}: {each['command']}: {each['outcome']}"
            for each in summary["controls"]
        ],
        "Checks": _tally(checks),
        "Paths run live": _tally(summary["paths"]),
        "Forward passes that were not live": _tally(summary["not_live"]),
        "Audits": _audits(summary["audits"]),
        "Fixes": [
            f"{fix['name']}: {'applied' if fix['applied'] else 'not applied'}"
            + (f" ({fix['reason']})" if fix["reason"] else "")
            + (f"; {counted(fix['interventions'], 'intervention')}" if fix["applied"] else "")
            for fix in summary["fixes"]
        ],
        "Should have run, and did not": _gaps(summary, missed=True),
        "Not covered": _gaps(summary, missed=False),
        "Internal errors (each switched a part of infersan off)": list(
            dict.fromkeys(f"{error['where']}: {error['error']}" for error in summary["errors"])
        ),
        "Lost": [f"{_LOSSES.get(what, what)}: {n:,}" for what, n in summary["lost"].items()],
        "Damaged or unreadable": summary["problems"],
    }
    blocks = [", ".join(totals), *_incidents(runs)]
    blocks += [_section(title, lines) for title, lines in sections.items() if lines]
    return "\n\n".join(blocks)


def _audits(found: dict[str, Any]) -> list[str]:
    lines = []
    if found["inconclusive_share"] is not None:
        lines.append(
            f"{found['clean']:,} clean, {found['mismatched']:,} mismatched, "
            f"{found['inconclusive']:,} inconclusive ({found['inconclusive_share']:.1%})"
        )
    if found["rules_out"] is not None and found["rules_out"] < 1:
        share = f"{100 * found['rules_out']:.2g}%"
        lines.append(f"with 95% confidence, a replay would find under {share} of requests wrong")
    for path, drift in found["drift"].items():
        lines.append(f"{path}: {counted(found['tokens'][path], 'token')}, drift {drift:.2g}")
    if ratio := found["reference_ratio"]:
        lines.append(f"the error against the reference is {ratio:,.2f} times that of rounding")
    return lines + [f"dropped ({why}): {number:,}" for why, number in found["dropped"].items()]


def _gaps(summary: dict[str, Any], *, missed: bool) -> list[str]:
    gaps = (gap for gap in summary["not_covered"] if ("missed" in gap) == missed)
    return [f"{gap['invariant']}: {gap['reason']}" for gap in gaps]


def _incidents(runs: Sequence[Run]) -> Iterator[str]:
    """The first few violations of each rule, from the newest run back."""
    shown: Counter[tuple[str, str]] = Counter()
    hidden: Counter[str] = Counter()
    for run in reversed(runs):
        blocks: list[str] = []
        for incident in run.incidents:
            chosen: list[Violation] = []
            for violation in incident.violations:
                if shown[violation.invariant, violation.severity] < _SHOWN_PER_RULE:
                    shown[violation.invariant, violation.severity] += 1
                    chosen.append(violation)
                else:
                    hidden[violation.invariant] += 1
            for violation in chosen:
                when = timestamp(violation.time) or "an unknown time"
                title = f"Then, at {when}, as {violation.id}:"
                if violation is chosen[0]:
                    title = f"Incident {incident.id}, at {timestamp(incident.time) or when}"
                    if (number := len(incident.violations)) > 1:
                        title += f": {number:,} violations of {', '.join(incident.rules)}"
                blocks.append(f"{printable(title)}\n{describe(violation)}")
        if blocks:
            started = timestamp(run.started)
            yield f"Run {printable(run.id)}" + (f", started {started}" if started else "")
            yield from blocks
    if hidden:
        yield _section("More violations (--json lists them)", _tally(hidden))


def _incident(incident: Incident) -> dict[str, Any]:
    cause = incident.cause
    facts = {"id": incident.id, "run": cause.run, "time": incident.time, "cause": cause.id}
    return facts | {"rules": incident.rules, "violations": [v.id for v in incident.violations]}


def fixes(runs: Sequence[Run]) -> list[dict[str, Any]]:
    counters = sum((run.counters for run in runs), Counter())
    return [
        fix | {"interventions": counters[INTERVENTIONS + fix["name"]] if fix["applied"] else 0}
        for fix in _distinct(fix for run in runs for fix in run.fixes)
    ]


def _section(title: str, lines: list[str]) -> str:
    shown = [printable(line) for line in lines[:_SHOWN_PER_SECTION]]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown):,} more (--json lists them)")
    return "\n  ".join([title, *shown])


def _tally(numbers: dict[str, int]) -> list[str]:
    width = max(map(len, numbers), default=0)
    return [f"{name:<{width}}  {number:>11,}" for name, number in numbers.items()]


def _distinct(records: Iterable[Record]) -> list[dict[str, Any]]:
    return list({repr(record): msgspec.structs.asdict(record) for record in records}.values())
