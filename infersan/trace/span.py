"""Narrows runs to a span of time."""

from collections.abc import Iterable
from dataclasses import replace

from infersan.records import Violation
from infersan.trace.health import PROGRESS
from infersan.trace.reader import Run

# A step is noted up to a second late, and `date +%s` rounds down by up to another.
_SLACK = 2 * 10**9


def within(runs: Iterable[Run], since: int, until: int) -> list[Run]:
    """The runs that started, worked or broke a rule in the span, less their violations outside it.

    One that was merely alive is left out: it must not vouch for a server that was never checked.
    """
    chosen = []
    for run in runs:
        times = {violation.id: violation.time for violation in run.violations}
        outside = {name for name, time in times.items() if not since <= time <= until}
        worked = max(process.counters.get(PROGRESS, 0) for process in run.processes)
        began_or_worked = run.started <= until and max(run.started, worked - _SLACK) >= since
        if began_or_worked or len(outside) < len(times) or _may_lie_in(run, since):
            chosen.append(_without(run, outside))
    return chosen


def _may_lie_in(run: Run, since: int) -> bool:
    """For a run whose times were lost with its headers."""
    try:
        return not run.started and any(p.path.stat().st_mtime_ns >= since for p in run.processes)
    except OSError:
        return True


def _without(run: Run, dropped: set[str]) -> Run:
    """Violations that were counted and not kept have no time, so they stay."""
    processes = []
    for process in run.processes:
        kept = [r for r in process.kept if not (isinstance(r, Violation) and r.id in dropped)]
        processes.append(
            replace(process, kept=kept, counters={**process.counters, "violations": 0})
        )
    processes[0].counters["violations"] = max(0, run.counters["violations"] - len(dropped))
    return Run(run.id, processes, [v for v in run.violations if v.id in dropped])
