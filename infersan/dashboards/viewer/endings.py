"""Why each sequence left the batch. A step records only that it did."""

from collections import defaultdict
from collections.abc import Sequence

from infersan.dashboards.viewer.gather import Scheduler
from infersan.records import Request, Violation
from infersan.trace import archive
from infersan.trace.format import REQUESTS
from infersan.trace.reader import Run

_MOST_ARCHIVED = 8 << 20  # bytes of summaries; more take longer to read than the rest of the page
Summaries = dict[tuple[int, str], list[Request]]  # by engine and request


def read_summaries(run: Run) -> Summaries:
    """Empty if the trace has none, or too many."""
    found: Summaries = defaultdict(list)
    try:
        paths = [path for each in run.processes for path in archive.segments(each.path, REQUESTS)]
        if sum(path.stat().st_size for path in paths) > _MOST_ARCHIVED:
            return {}
    except OSError:  # a live archive has just dropped its oldest part
        return {}
    for summary in run.requests():
        found[summary.engine, summary.request].append(summary)
    return found


def endings(
    engine: int, scheduler: Scheduler, summaries: Summaries, violations: Sequence[Violation]
) -> dict[int, str]:
    """By sequence, a key of `ENDINGS` in `page/histories.js`."""
    table = scheduler.releases.table()
    released = dict(zip(table["sequence"].tolist(), table["step"].tolist(), strict=True))
    actions = defaultdict(list)
    for violation in violations:
        if violation.engine == engine and violation.action in ("recomputed", "failed"):
            for request in violation.requests:
                actions[request].append((violation.step, violation.action))
    found: dict[int, str] = {}
    later: dict[str, int] = {}  # the step of each request's next admission
    for sequence, (step, request, *_) in sorted(scheduler.admissions.items(), reverse=True):
        again, later[request] = later.get(request), step
        if (end := released.get(sequence)) is None:
            continue
        taken = {action for at, action in actions.get(request, ()) if step <= at < end}
        own = (s for s in summaries.get((engine, request), ()) if s.first_step <= step)
        summary = next((s for s in own if step <= s.last_step), None)
        if again is not None and not (summary and summary.last_step < again):
            is_paused = summary and not summary.preemptions
            found[sequence] = (
                "recomputed" if "recomputed" in taken else "paused" if is_paused else "preempted"
            )
        elif "failed" in taken:
            found[sequence] = "failed"
        elif summary:
            found[sequence] = "finished" if summary.finished else "preempted"
        else:
            found[sequence] = "unreturned"
    return found
