"""What a live run is doing now."""

from collections.abc import Iterator
from typing import Any

import msgspec

from infersan import catalog
from infersan.dashboards.metrics.health import judge
from infersan.dashboards.report import fixes, summarize_run
from infersan.dashboards.text import as_json, counted, headline, printable, timestamp
from infersan.trace.reader import Run


def summarize(run: Run) -> dict[str, Any]:
    counters, health, violations = run.counters, judge([run]), run.violations
    own = summarize_run(run)
    return {
        "run": run.id,
        "started": own["started"],
        "mode": run.mode,
        "version": run.info("infersan"),
        "engine": run.info("engine"),
        "engine_version": run.info("engine_version"),
        "health": health.status,
        "health_reason": health.reason,
        "steps": own["steps"],
        "fixes": fixes([run]),
        "rules": [name for name in catalog.RULES if counters[f"checks/{name}"]],
        "not_covered": [msgspec.structs.asdict(gap) for gap in run.gaps],
        "fully_checked": own["fully_checked"],
        "violations": own["violations"],
        "last_violation": as_json(violations[-1]) if violations else None,
        "controls": [msgspec.structs.asdict(each) for each in run.controls],
    }


def render(run: Run) -> str:
    rows = (f"{title:<11} {printable(text)}" for title, text in _rows(run, summarize(run)))
    return "\n  ".join([f"Run {printable(run.id)}", *rows])


def _rows(run: Run, status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "mode", status["mode"]
    yield "version", "infersan {version} in {engine} {engine_version}".format_map(status)
    yield "started", f"{status['started']}; {counted(status['steps'], 'step')} since"
    yield "health", "ok" if status["health"] == "ok" else status["health_reason"]
    applied = [fix for fix in status["fixes"] if fix["applied"]]
    used = (f"{fix['name']} ({counted(fix['interventions'], 'intervention')})" for fix in applied)
    yield "fixes", ", ".join(used) or "none"
    whole = "" if status["fully_checked"] else "; not all that should run has run"
    yield (
        "coverage",
        f"{len(status['rules'])} of {len(catalog.RULES)} rules have made checks{whole}",
    )
    for gap in run.gaps:
        yield "not covered", f"{gap.invariant}: {gap.reason}"
    yield "violations", f"{status['violations']:,}"
    for last in run.violations[-1:]:
        yield "the last", f"{timestamp(last.time)}  {last.invariant}: {headline(last)}"
    for each in run.controls[-5:]:
        yield "control", f"{timestamp(each.time)}  {each.command}: {each.outcome}"
