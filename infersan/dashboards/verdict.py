"""What a report comes to: a sentence, and an exit code."""

import time
from collections.abc import Sequence
from typing import Any

from infersan.dashboards.text import counted, timestamp
from infersan.trace.reader import Run

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))
_MOST_NAMED = 6


def judge(summary: dict[str, Any], where: str) -> tuple[str, int]:
    if summary["violations_seen"]:
        return f"Found {counted(summary['violations_seen'], 'violation')}.", 1
    if not summary["complete"]:
        return "No violation in what could be read, but what could not may hold some.", 2
    if not summary["runs"]:
        doubt = "Was the server started with INFERSAN=1? Its log says if it could keep no trace."
        return f"Nothing was checked: no run in {where}. {doubt}", 3
    if failed := [run for run in summary["runs"] if not run["fully_checked"]]:
        more = f" So it is with {counted(len(failed) - 1, 'earlier run')}." * (len(failed) > 1)
        return f"Not fully checked: in run {failed[-1]['id']}, {_failure(failed[-1])}.{more}", 3
    if not any(summary["checks"].values()):
        return "Nothing was checked: no rule made a check in these runs.", 3
    if summary.get("missing_paths"):
        return f"Required, but never ran live: {', '.join(summary['missing_paths'])}.", 3
    return "No violation in what was checked.", 0


def caveats(summary: dict[str, Any]) -> list[str]:
    """What any verdict must be read with."""
    gaps, said = summary["not_covered"], []
    if number := len({(gap["invariant"], gap["reason"]) for gap in gaps}):
        said.append(f"Coverage has {counted(number, 'gap')}.")
    said += [f"Note that {gap['reason']}." for gap in gaps if gap["invariant"] == "engine"][-1:]
    if number := summary["lost"].get("affected"):
        said.append(f"The report is not complete: at least {number:,} affected requests are lost.")
    if run := summary["newest_run"]:
        age = run["age_seconds"]
        when = "at an unknown time" if age is None else f"{_spoken(age)} ago"
        said.append(f"The newest run started {when}{' and is live' * run['live']}.")
    return said


def newest(runs: Sequence[Run]) -> dict[str, Any] | None:
    if not runs:
        return None
    run = runs[-1]
    age = max(0, time.time_ns() - run.started) // 10**9 if run.started else None
    return {"id": run.id, "started": timestamp(run.started), "age_seconds": age, "live": run.live}


def _failure(run: dict[str, Any]) -> str:
    missed, errors = [name for name in run["missed"] if name != "checker"], run["internal_errors"]
    rest = len(missed) - _MOST_NAMED
    names = ", ".join(missed[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
    said = []
    if number := run["checker_restarts"]:
        times = "once" if number == 1 else f"{number:,} times"
        said.append(f"a checker was replaced {times}, so some requests went unchecked")
    elif "checker" in run["missed"]:
        said.append("a checker fell behind or was killed, so the last moments were not checked")
    if errors:
        what = names or "a part of infersan"
        said.append(f"{counted(errors, 'internal error')} switched off {what}")
    elif names or not said:
        said.append(f"{names or 'a rule'} should have run and did not")
    return ", and ".join(said)


def _spoken(seconds: int) -> str:
    unit, length = next((each for each in _UNITS if seconds >= 2 * each[1]), ("second", 1))
    return counted(seconds // length, unit)
