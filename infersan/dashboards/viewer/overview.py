"""What the page opens on: the incidents, and the coverage."""

from collections.abc import Sequence
from typing import Any

from infersan import __version__, catalog
from infersan.dashboards import runbook, verdict
from infersan.dashboards.report import summarize
from infersan.dashboards.text import as_json
from infersan.dashboards.viewer.audits import pack_audits
from infersan.dashboards.viewer.responses import pack_responses
from infersan.trace.reader import Run


def overview(runs: Sequence[Run], absent: Sequence[list[str]]) -> dict[str, Any]:
    """`absent` says, for each run, whose files were not given."""
    affected, audits = pack_responses(runs), [pack_audits(run) for run in runs]
    summary = summarize(runs)
    sentence, code = verdict.judge(summary, "these traces")
    if code == 0 and (partial := [number for number, said in enumerate(absent) if said]):
        what = ", and ".join(absent[partial[-1]])
        sentence, code = f"Not the whole run: in {runs[partial[-1]].id}, {what}.", 3
    rules = {violation["invariant"] for violation in summary.pop("violations")}
    for number, run in enumerate(runs):
        summary["runs"][number] |= _findings(run) | audits[number] | {"absent": absent[number]}
    return summary | {
        "verdict": sentence,
        "exit_code": code,
        "version": __version__,
        "affected": affected,
        "rules": {name: rule.holds_when for name, rule in catalog.RULES.items()},
        "costs": {name: fix.cost for name, fix in catalog.FIXES.items()},
        "runbook": {rule: runbook.entry(rule) for rule in sorted(rules)},
    }


def _findings(run: Run) -> dict[str, Any]:
    violations, coverage = run.violations, summarize([run])
    del coverage["violations"], coverage["runs"]
    index = {violation.id: number for number, violation in enumerate(violations)}
    return {
        "coverage": coverage,
        "found": [as_json(v) | {"time": v.time // 1000} for v in violations],
        "incidents": [
            (incident.id, [index[each.id] for each in incident.violations])
            for incident in run.incidents
        ],
    }
