"""The metrics, as plain values that Prometheus and OpenTelemetry both export."""

import time
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, get_args

from infersan import catalog
from infersan.records import INTERVENTIONS, Severity
from infersan.trace import audits, health, incidents
from infersan.trace.counters import family
from infersan.trace.follower import Follower
from infersan.trace.process import CAUGHT_UP, LOST_TRACES
from infersan.trace.reader import Run
from infersan.trace.writer import LOSSES

Sample = tuple[dict[str, str], float]


class Metric(NamedTuple):
    name: str  # Prometheus adds `_total` to a counter's
    kind: Literal["counter", "gauge"]
    help: str


METRICS = (
    Metric("infersan_violations", "counter", "Violations, by rule and severity"),
    Metric("infersan_cause", "gauge", "1 if this rule's latest violations have this cause"),
    Metric("infersan_containments", "counter", "Violations that were contained, by action"),
    Metric("infersan_tokens_escaped", "counter", "Suspect tokens that were sent to clients"),
    Metric("infersan_affected_responses", "counter", "Requests that a violation hurt or held up"),
    Metric("infersan_last_violation_timestamp_seconds", "gauge", "When the last was found, or 0"),
    Metric("infersan_fix_interventions", "counter", "Times that a fix changed what the engine did"),
    Metric("infersan_steps", "counter", "Live steps that had work"),
    Metric("infersan_checks", "counter", "Checks made, by rule"),
    Metric("infersan_paths", "counter", "Times that an execution path ran live, over all ranks"),
    Metric("infersan_records_dropped", "counter", "What found no room in the trace, by kind"),
    Metric("infersan_internal_errors", "counter", "Errors that switched a part of infersan off"),
    Metric("infersan_checker_restarts", "counter", "Checkers that died, froze or fell behind"),
    Metric("infersan_checker_lag_seconds", "gauge", "How far the slowest checker is behind"),
    Metric("infersan_late_findings", "counter", "Findings that came too late to withhold output"),
    Metric("infersan_audits", "counter", "Requests that were replayed, by outcome"),
    Metric("infersan_audited_tokens", "counter", "Tokens that were compared, by path"),
    Metric("infersan_audit_error", "counter", "Their summed error; over the tokens, the drift"),
    Metric("infersan_audit_busy_seconds", "counter", "Time that replays took from a busy engine"),
    Metric("infersan_audit_rules_out", "gauge", "The share of wrong requests that audits exclude"),
    Metric("infersan_reference_ratio", "gauge", "The error against the reference, over rounding"),
    Metric("infersan_unhealthy", "gauge", "1 while `contain` fails the health route for this"),
    Metric("infersan_last_step_age_seconds", "gauge", "Time since a step with work last ended"),
    Metric("infersan_stalled", "gauge", "1 while an engine or a rank is stalled or frozen"),
    Metric("infersan_not_covered", "gauge", "1 if a live run has a gap in this rule's coverage"),
    Metric("infersan_processes", "gauge", "Live processes that write a trace"),
    Metric("infersan_info", "gauge", "1 for each live run, with its mode, versions and fixes"),
)
_UNHEALTHY = {"weights": health.DAMAGED, "replay": health.DISAGREES, "reference": health.DEPARTS}


def sample(follower: Follower) -> dict[str, list[Sample]]:
    """By metric. Every series that can be known in advance is there from the start, at zero."""
    runs, totals = follower.look()
    live = [run for run in runs if health.is_serving(run)]
    counters = totals.counters
    kinds = ((rule, severity) for rule in catalog.RULES for severity in get_args(Severity))
    violations = dict.fromkeys(kinds, 0) | totals.violations
    gaps = {gap.invariant: 1 for run in live for gap in run.gaps}
    vitals = [each for run in live for each in health.of_run(run)]
    processes = [each for run in live for each in run.processes]
    ages: dict[str, float] = {}
    for each in vitals:
        if each.engine is not None and each.state != "ended":
            ages[str(each.engine)] = max(each.since_progress, ages.get(str(each.engine), 0))

    # A checker that is starting has 1 here.
    times = (each.counters.get(CAUGHT_UP, 0) for each in processes if each.live)
    now, caught_up = time.time_ns(), [when for when in times if when > 1]
    ratios = [each.counters.get(audits.REFERENCE, 0) for each in processes]

    audited = audits.summary(counters)
    outcomes = {name: audited[name] for name in ("clean", "inconclusive", "mismatched")}
    errors = {path: drift * audited["tokens"][path] for path, drift in audited["drift"].items()}
    return {
        "infersan_violations": [
            ({"rule": rule, "severity": severity}, number)
            for (rule, severity), number in violations.items()
        ],
        "infersan_cause": _causes(runs),
        "infersan_containments": _by(
            "action", ("repaired", "recomputed", "failed"), totals.actions
        ),
        "infersan_tokens_escaped": [({}, totals.tokens_escaped)],
        "infersan_affected_responses": [({}, totals.affected)],
        "infersan_last_violation_timestamp_seconds": [({}, totals.last_violation / 1e9)],
        "infersan_fix_interventions": _by("fix", catalog.FIXES, family(counters, INTERVENTIONS)),
        "infersan_steps": [({}, counters["steps"])],
        "infersan_checks": _by("rule", catalog.RULES, family(counters, "checks/")),
        "infersan_paths": _by("path", catalog.PATHS, family(counters, "paths/")),
        "infersan_records_dropped": _by("kind", (*LOSSES, "traces"), family(counters, "lost/")),
        "infersan_internal_errors": [({}, counters["internal_errors"])],
        "infersan_checker_restarts": [({}, counters[health.RESTARTS])],
        "infersan_checker_lag_seconds": [({}, max(0, now - min(caught_up, default=now)) / 1e9)],
        "infersan_late_findings": [({}, counters[health.LATE])],
        "infersan_audits": _by(
            "outcome", (), outcomes | {"dropped": sum(audited["dropped"].values())}
        ),
        "infersan_audited_tokens": _by("path", catalog.STEP_PATHS, audited["tokens"]),
        "infersan_audit_error": _by("path", catalog.STEP_PATHS, errors),
        "infersan_audit_busy_seconds": [({}, audited["busy_seconds"])],
        "infersan_audit_rules_out": [({}, audited["rules_out"] or 1)],
        "infersan_reference_ratio": [({}, max(ratios, default=0) / audits.WHOLE)],
        "infersan_unhealthy": [
            ({"reason": reason}, any(run.counters[counter] for run in live))
            for reason, counter in _UNHEALTHY.items()
        ],
        "infersan_last_step_age_seconds": _by("engine", (), ages),
        "infersan_stalled": [({}, any(each.state in ("stalled", "frozen") for each in vitals))],
        "infersan_not_covered": _by("rule", catalog.RULES, gaps),
        "infersan_processes": [
            ({}, sum(each.live and LOST_TRACES not in each.counters for each in processes))
        ],
        "infersan_info": [(_info(run), 1) for run in live],
    }


def _causes(runs: Iterable[Run]) -> list[Sample]:
    """A cause that no longer holds is 0 and not absent, since the rules for Prometheus must go by
    each series' last value: the server may have died."""
    times: dict[tuple[str, str], dict[str, int]] = {}  # of a rule's last violation, by cause
    for incident in incidents.group(each for run in runs for each in run.violations):
        unset, cause = dict.fromkeys(incident.rules, 0), incident.cause.invariant
        for each in incident.violations:
            kind = each.invariant, each.severity
            times[kind] = its = unset | times.get(kind, {})
            its[cause] = max(its[cause], each.time)
    quiet = incidents.QUIET_SECONDS * 10**9
    return [
        ({"rule": rule, "severity": severity, "cause": cause}, last > max(0, latest - quiet))
        for (rule, severity), its in times.items()
        for latest in [max(its.values())]
        for cause, last in its.items()
    ]


def _info(run: Run) -> dict[str, str]:
    return {
        "run": run.id,
        "mode": run.mode,
        "version": run.info("infersan"),
        "engine": run.info("engine"),
        "engine_version": run.info("engine_version"),
        "fixes": ",".join(sorted({fix.name for fix in run.fixes if fix.applied})),
    }


def _by(label: str, known: Iterable[str], numbers: Mapping[str, float]) -> list[Sample]:
    return [({label: key}, numbers.get(key, 0)) for key in dict.fromkeys([*known, *numbers])]
