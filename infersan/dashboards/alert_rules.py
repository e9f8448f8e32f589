"""The rules for Prometheus, built from a table of alerts."""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import NamedTuple

_HEAD = """\
# Prometheus rules for infersan. Keep them in one group: each uses those before it.
#
# An alert has `server`, the target's host, in place of `instance`. vLLM and its `infersan watch`
# sidecar thus raise one alert between them, if they are scraped under one job.
groups:
  - name: infersan
    rules:
"""
_OWN_RUNBOOK = (
    'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job '
    '$labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook'
)
_RULE = "{{ $labels.rule }}"
_VIOLATIONS, _INCIDENTS = "infersan:violations:new15m", "infersan:incidents:new15m"
_CORRUPTIONS, _STALLS = (f'{_INCIDENTS}{{severity="{its}"}}' for its in ("corruption", "stall"))
_CAUSES, _UNFIT = "infersan:cause:last15m", "infersan:unfit:last15m"
_UNHEALTHY, _UNCONTAINED = "infersan:unhealthy:last15m", "infersan:incidents:uncontained"
# The rule whose violation fails the health route, by the gauge's reason.
_REASONS = {"weights": "weights.content", "replay": "model.replay", "reference": "model.reference"}
_RESTARTING = "increase(infersan_checker_restarts_total[15m]) > 2.5"
_STALLED = "sum_over_time(infersan_stalled[5m]) > 1"


class Alert(NamedTuple):
    """One whose summary names a rule links to that rule's entry, and any other to its own."""

    severity: str
    query: str
    summary: str
    description: str
    held_for: str = ""
    merges: tuple[str, ...] = ()  # labels that make no alert of their own, besides the target's


def _with_server(*terms: str) -> str:
    """The union of `terms`, with the target's host as a label."""
    union = indent("\nor\n".join(terms), "  ")
    return f'label_replace(\n{union},\n  "server", "$1", "instance", "(.*?)(:[0-9]+)?")'


def _gain(counter: str) -> str:
    """What a counter gained in 15 minutes, if anything. increase() alone would miss a count that
    is already there at the first scrape."""
    peak, before = f"max_over_time({counter}[15m])", f"last_over_time({counter}[2h] offset 15m)"
    restarted = "resets(infersan_steps_total[15m]) > 0"
    return _with_server(
        f"{peak} - {before} > 0",  # it grew
        f"{peak} > 0 unless {peak} == {before}",  # it is new, or was reset
        f"ceil(increase({counter}[15m])) > 0",  # it grew after a reset
        f"last_over_time({counter}[15m]) > 0 and on (job, instance) {restarted}",  # the same count
    )


def _as_corruption(reason: str) -> str:
    """A failing health route, with the labels of the violation that caused it."""
    query = (
        f'max without (reason) (max_over_time(infersan_unhealthy{{reason="{reason}"}}[15m])) > 0'
    )
    for label, value in ("rule", _REASONS[reason]), ("severity", "corruption"):
        query = f'label_replace({query},\n  "{label}", "{value}", "", "")'
    return query


def _by_cause(series: str) -> str:
    """Gives each the rule of its incident's cause. One that has no known cause keeps its own."""
    same = "on (job, instance, rule, severity)"
    caused = f"{_CAUSES} and {same} {series}"
    # Prometheus refuses two series with the same labels, so `effect` parts them until the merge.
    for label, source in ("effect", "rule"), ("rule", "cause"):
        caused = f'label_replace({caused},\n  "{label}", "$1", "{source}", "(.*)")'
    return f"max without (cause, effect) ({caused})\nor ({series} unless {same} {_CAUSES})"


def _audits(outcomes: str, span: str) -> str:
    gains = f'increase(infersan_audits_total{{outcome=~"{outcomes}"}}[{span}])'
    return f"sum without (outcome) ({gains})"


_RECORDS = {
    # 1 for a target that answers, 0 for one that lately did. Links go to one that answers.
    "infersan:target:up": _with_server(
        "infersan_processes * 0 + 1", "last_over_time(infersan_processes[20m]) * 0"
    ),
    **{
        f"infersan:{name}:new15m": _gain(f"infersan_{name}_total")
        for name in ("violations", "containments", "tokens_escaped", "internal_errors")
    },
    _CAUSES: _with_server("last_over_time(infersan_cause[15m]) > 0"),
    _INCIDENTS: _by_cause(_VIOLATIONS),
    _UNHEALTHY: _with_server(*map(_as_corruption, _REASONS)),
    _UNFIT: _by_cause(_UNHEALTHY),
    # Targets that contained every recent corruption before a suspect token left.
    "infersan:target:contained": "sum by (job, instance) (infersan:containments:new15m)\n"
    f'  >= sum by (job, instance) ({_VIOLATIONS}{{severity="corruption"}})\n'
    "unless on (job, instance) infersan:tokens_escaped:new15m",
    _UNCONTAINED: f"{_CORRUPTIONS}\n  unless on (job, instance) infersan:target:contained",
}
_COMPARED = "clean|inconclusive|mismatched"
ALERTS = {
    # A failing health route prolongs its violation's alert, which so pages once and stays open.
    "InfersanCorruption": Alert(
        severity="critical",
        query=f"{_UNCONTAINED} or {_UNFIT}",
        summary="{{ $labels.rule }}: clients of {{ $labels.server }} may have been sent wrong "
        "tokens",
        description="In the last 15 minutes a step used wrong data, and it was not "
        "contained, or suspect tokens had already left, or the replica is still unfit to serve. "
        "`infersan affected` lists the responses.",
    ),
    "InfersanCorruptionContained": Alert(
        severity="warning",
        query=f"{_CORRUPTIONS}\n  and on (job, instance) infersan:target:contained\n"
        f"  unless ignoring (instance, container, endpoint) {_UNFIT}",
        summary="{{ $labels.rule }}: corruption on {{ $labels.server }} was contained",
        description="In the last 15 minutes a step used wrong data. The requests were recomputed "
        "or failed, and no suspect token was sent. The cause is still there.",
    ),
    "InfersanHazard": Alert(
        severity="info",
        query='infersan:violations:new15m{severity="hazard"}',
        summary="{{ $labels.rule }}: a rule was broken on {{ $labels.server }}, with no sign of "
        "harm",
        description="It happened in the last 15 minutes. `infersan report` has the evidence.",
    ),
    # The gauge rises only after INFERSAN_STALL_SECONDS. The range outlasts a restart by a probe.
    # Two scrapes: one stuck request raises the gauge too, but only until the next step ends.
    # A stall that a corruption has caused waits for as long as that one's alert pages.
    "InfersanStalled": Alert(
        severity="critical",
        query=f"{_with_server(_STALLED)}\n"
        "unless ignoring (instance, container, endpoint, rule, severity)\n"
        f"  ({_STALLS} and ignoring (severity) {_UNCONTAINED})",
        summary="{{ $labels.server }} has work and makes no progress",
        description="An engine or a rank is stalled or frozen, or was in the last 5 minutes. "
        "`infersan report` names the rank and has its stack.",
    ),
    # The range covers a stall that came as long after its cause as an incident allows.
    "InfersanStuckWork": Alert(
        severity="warning",
        query=f"{_STALLS}\n  unless ignoring (severity) max_over_time({_CORRUPTIONS}[10m])\n"
        "  unless ignoring (instance, container, endpoint, rule, severity)\n"
        + _with_server(f"max_over_time(({_STALLED})[20m:1m])"),
        held_for="2m",
        summary="{{ $labels.rule }}: work got stuck on {{ $labels.server }}",
        description="In the last 15 minutes a request, a transfer or a rank made no progress, and "
        "the server as a whole either went on or died.",
    ),
    "InfersanInternalError": Alert(
        severity="warning",
        query="infersan:internal_errors:new15m",
        summary="A part of infersan switched itself off on {{ $labels.server }}",
        description="The server goes on, and that part checks nothing until a restart.",
    ),
    # Three restarts or more: increase() extrapolates, so two may come to a little over 2.
    "InfersanCheckerRestarting": Alert(
        severity="warning",
        query=_with_server(_RESTARTING),
        summary="A checker of infersan keeps restarting on {{ $labels.server }}",
        description="The server goes on, but the requests that run during each restart are not "
        "checked.",
    ),
    # One that falls too far behind is replaced, and then the alert above says it all.
    "InfersanCheckerBehind": Alert(
        severity="warning",
        query=_with_server(f"infersan_checker_lag_seconds > 5 unless {_RESTARTING}"),
        held_for="10m",
        summary="A checker of infersan is far behind its engine on {{ $labels.server }}",
        description="For 10 minutes, faults have been found over 5 s late, which is too late to "
        "withhold an output.",
    ),
    # Only where audits are on, and the server has been up and has had work for long enough that
    # their budget allows one. A gap has its own reason, such as an internal error.
    "InfersanAuditsStopped": Alert(
        severity="warning",
        query=_with_server(
            f"{_audits(_COMPARED, '2h')} == 0\n"
            "  and sum without (outcome) (infersan_audits_total) > 0\n"
            "  and increase(infersan_steps_total[2h]) > 10000 and infersan_steps_total offset 2h\n"
            '  unless ignoring (rule) infersan_not_covered{rule="model.replay"} > 0'
        ),
        held_for="15m",
        summary="{{ $labels.server }} serves requests and completes no audit",
        description="For two hours no answer has been compared with a replay, so a wrong kernel "
        "or graph would go unseen.",
    ),
    "InfersanAuditsInconclusive": Alert(
        severity="info",
        query=_with_server(f"{_audits('inconclusive', '6h')} > 10\n  > {_audits('clean', '6h')}"),
        held_for="15m",
        summary="Most audits on {{ $labels.server }} are inconclusive",
        description="Over six hours, more than ten audits, and more than were clean, differed from "
        "their replays by an amount that rounding could explain.",
    ),
    "InfersanRecordsDropped": Alert(
        severity="info",
        query=_with_server("increase(infersan_records_dropped_total[15m]) > 0"),
        merges=("kind",),
        summary="The trace on {{ $labels.server }} had no room for some records",
        description="The checks go on, but the trace will hold less evidence.",
    ),
    # The watchdogs' two rules are left out: they count checks whatever happens to the others.
    "InfersanNothingChecked": Alert(
        severity="warning",
        query=_with_server(
            "rate(infersan_steps_total[5m]) > 0 unless on (job, instance)\n"
            'rate(infersan_checks_total{rule!~"step.progress|collective.stall"}[5m]) > 0'
        ),
        held_for="10m",
        summary="{{ $labels.server }} runs steps that no rule checks",
        description="For 10 minutes, silence from this server has meant nothing.",
    ),
    # A sidecar cannot tell a missing trace from a server that is still loading, so it gets an hour.
    "InfersanNoTrace": Alert(
        severity="warning",
        query=_with_server(
            "infersan_processes == 0 and on (job, instance)"
            " rate(vllm:generation_tokens_total[5m]) > 0",
            "max_over_time(infersan_processes[1h]) == 0"
            " and infersan_processes and infersan_processes offset 1h",
        ),
        held_for="5m",
        summary="No process on {{ $labels.server }} writes a trace",
        description="The other alerts cannot fire for this server, since the metrics come from "
        "the trace.",
    ),
}


def render(runbook_url: str | None = None) -> str:
    """YAML. With no URL, an alert links to the runbook of the server that fired."""
    records = [f"- record: {name}\n{_expr(query)}" for name, query in _RECORDS.items()]
    alerts = ["\n".join(_lines(name, runbook_url or _OWN_RUNBOOK)) for name in ALERTS]
    return _HEAD + indent("\n\n".join(records + alerts), " " * 6) + "\n"


def _lines(name: str, runbook_url: str) -> Iterator[str]:
    alert = ALERTS[name]
    merged = ", ".join(("instance", "container", "endpoint", *alert.merges))
    yield f"- alert: {name}"
    yield _expr(f"max without ({merged}) (\n{indent(alert.query, '  ')}\n)")
    if alert.held_for:
        yield f"  for: {alert.held_for}"
    yield f"  labels:\n    severity: {alert.severity}\n  annotations:"
    link = f"{runbook_url}#{_RULE if _RULE in alert.summary else name}"
    texts = {"summary": alert.summary, "description": alert.description, "runbook_url": link}
    for key, text in texts.items():
        yield f"    {key}: {json.dumps(text, ensure_ascii=False)}"


def _expr(query: str) -> str:
    return f"  expr: |\n{indent(query, '    ')}"
