"""What the page opens on: the violations by cause, and the coverage."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from infersan import __version__, catalog
from infersan.dashboards import runbook, verdict
from infersan.dashboards.report import summarize
from infersan.dashboards.text import as_json
from infersan.records import Violation
from infersan.trace.reader import Run

_PARTICULARS = re.compile(r'"[^"]*"|\d+(?:(?:[-.]|, )\d+)*|s\b')  # names, numbers and plurals


def overview(runs: Sequence[Run]) -> dict[str, Any]:
    summary = summarize(runs)
    del summary["violations"]
    causes: dict[tuple[str, ...], list[tuple[int, int]]] = defaultdict(list)
    # The newest run first, since an alert is about that; in it, the first is usually the cause.
    for number, run in reversed(list(enumerate(runs))):
        violations = run.violations
        summary["runs"][number]["found"] = [
            as_json(v) | {"time": v.time // 1000} for v in violations
        ]
        for index, violation in enumerate(violations):
            causes[cause(violation)].append((number, index))
    ordered = sorted(causes, key=lambda key: key[1] == "hazard")
    sentence, code = verdict.judge(summary, "these traces")
    return summary | {
        "verdict": sentence,
        "exit_code": code,
        "version": __version__,
        "causes": [causes[key] for key in ordered],
        "rules": {name: rule.holds_when for name, rule in catalog.RULES.items()},
        "costs": {name: fix.cost for name, fix in catalog.FIXES.items()},
        "runbook": {rule: runbook.entry(rule) for rule, *_ in causes},
    }


def cause(violation: Violation) -> tuple[str, ...]:
    """Equal for violations that differ only in whom they struck, where and when."""
    message = violation.message
    for request in sorted(violation.requests, key=len, reverse=True):
        message = message.replace(f'"{request}"', '""')
    # A known defect is one cause, however it shows.
    return violation.invariant, violation.severity, violation.fix or _PARTICULARS.sub("", message)
