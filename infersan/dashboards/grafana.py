"""The Grafana dashboard, in its classic JSON model, built from a table of panels."""

import json
import re
from string import ascii_uppercase
from typing import Any, NamedTuple

_Json = dict[str, Any]
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS = 24  # of Grafana's grid


class Stat(NamedTuple):
    """One number on a background, whose colour changes at 1."""

    title: str
    description: str
    query: str
    colours: tuple[str, str] = ("green", "red")
    words: tuple[str, ...] = ()  # shown in place of 0, 1 and so on
    width: int = 4
    height: int = 4
    unit: str = "short"
    empty: str = ""  # shown while there is no series

    def model(self) -> _Json:
        texts = {str(value): {"text": word} for value, word in enumerate(self.words)}
        steps = [{"color": self.colours[0], "value": None}, {"color": self.colours[1], "value": 1}]
        defaults = {
            "unit": self.unit,
            "decimals": 0,
            "color": {"mode": "thresholds"},
            "mappings": [{"type": "value", "options": texts}] if texts else [],
            "thresholds": {"mode": "absolute", "steps": steps},
            **({"noValue": self.empty} if self.empty else {}),
        }
        options = {
            "colorMode": "background",
            "graphMode": "none",
            "textMode": "value",
            "reduceOptions": {"calcs": ["lastNotNull"], "fields": "", "values": False},
        }
        return _model(self, {self.title: self.query}, defaults, options)


class Graph(NamedTuple):
    title: str
    description: str
    queries: dict[str, str]  # by legend, to which the instance is added
    width: int = 12
    line: str = "stepAfter"
    unit: str = "short"
    empty: str = ""  # shown while there is no series
    height: int = 8

    def model(self) -> _Json:
        style = {"drawStyle": "line", "lineInterpolation": self.line, "fillOpacity": 10}
        defaults = {
            "unit": self.unit,
            "min": 0,
            "color": {"mode": "palette-classic"},
            "custom": style | {"showPoints": "auto"},
            **({"noValue": self.empty} if self.empty else {}),
        }
        legend = {"showLegend": True, "displayMode": "table", "placement": "bottom"}
        options = {
            "legend": legend | {"calcs": ["lastNotNull"]},
            "tooltip": {"mode": "multi", "sort": "desc"},
        }
        queries = {(name + " {{instance}}").lstrip(): query for name, query in self.queries.items()}
        return _model(self, queries, defaults, options)


class Table(NamedTuple):
    """A line for each series, and a column for each of `labels`."""

    title: str
    description: str
    query: str
    labels: tuple[str, ...]
    width: int = 12
    height: int = 4

    def model(self) -> _Json:
        columns = {"id": "filterFieldsByName", "options": {"include": {"names": self.labels}}}
        legend = " ".join(f"{{{{{label}}}}}" for label in self.labels)
        model = _model(self, {legend: self.query}, {}, {"cellHeight": "sm"})
        model["targets"][0]["format"] = "table"
        return model | {"transformations": [columns]}


_Panel = Stat | Graph | Table
_KINDS = {Stat: "stat", Graph: "timeseries", Table: "table"}
_SAMPLING = "model.replay|model.reference|output.text|kv.content|weights.content"


def _highest(title: str, meaning: str, counter: str, colour: str) -> Stat:
    return Stat(
        title,
        f"{meaning} The highest count since start-up that any one target showed in the time range.",
        f"max(sum by (job, instance) (max_over_time({counter}[$__range])))",
        ("green", colour),
    )


def _rate_once_counted(counter: str) -> str:
    return f"rate({counter}[$__rate_interval]) and {counter} > 0"


# By row. Every metric in a query is narrowed to the chosen jobs and instances.
PANELS: dict[str, list[_Panel]] = {
    "The worst target": [
        _highest(
            "Corruptions",
            "Wrong data was used.",
            'infersan_violations_total{severity="corruption"}',
            "red",
        ),
        _highest(
            "Suspect tokens sent",
            "Tokens that left after a fault.",
            "infersan_tokens_escaped_total",
            "red",
        ),
        _highest(
            "Hazards",
            "A rule was broken with no sign of harm.",
            'infersan_violations_total{severity="hazard"}',
            "yellow",
        ),
        Stat(
            "Progress now",
            "Stalled: there is work and no progress, or a process is frozen. An idle server is OK.",
            "max(infersan_stalled)",
            words=("OK", "Stalled"),
        ),
        _highest(
            "Internal errors",
            "Each switched a part of infersan off.",
            "infersan_internal_errors_total",
            "orange",
        ),
        Stat(
            "Traced processes",
            "The fewest on any target. At 0, the other panels say nothing about that target.",
            "min(infersan_processes)",
            ("red", "green"),
        ),
        _highest(
            "Affected responses",
            "`infersan affected` lists them.",
            "infersan_affected_responses_total",
            "red",
        ),
        Stat(
            "Since the last violation",
            "Of any rule and severity, on any target.",
            "time() - max(infersan_last_violation_timestamp_seconds > 0)",
            ("blue", "blue"),
            unit="s",
            empty="None",
        ),
        Stat(
            "Fit to serve now",
            "Unfit: under INFERSAN=contain, the weights are damaged, audits keep failing, or the "
            "reference differs.",
            "max(infersan_unhealthy)",
            words=("Fit", "Unfit"),
        ),
        Table(
            "Servers",
            "The live runs. `infersan control status` says more.",
            "infersan_info",
            ("instance", "mode", "engine", "engine_version", "version", "fixes", "run"),
        ),
    ],
    "Violations": [
        Graph(
            "Violations since start-up",
            "Totals, so that a violation from before the first scrape shows. "
            "`infersan runbook RULE` says what to do.",
            {"{{rule}} ({{severity}})": "infersan_violations_total > 0"},
            width=14,
            empty="No violations",
        ),
        Graph(
            "Contained and escaped, since start-up",
            "Only INFERSAN=contain recomputes or fails requests.",
            {
                "{{action}}": "infersan_containments_total",
                "suspect tokens sent": "infersan_tokens_escaped_total",
            },
            width=10,
        ),
        Table(
            "Causes",
            "Each broken rule, and the rule under which Prometheus raises its alert.",
            "infersan_cause > 0",
            ("instance", "cause", "rule", "severity"),
            width=24,
        ),
        Graph(
            "Unfit to serve",
            "1 while the health route fails for this reason.",
            {"{{reason}}": "infersan_unhealthy"},
            width=14,
        ),
        Graph(
            "Interventions of fixes since start-up",
            "Each time that a fix changed what the engine would have done. One that acts always "
            "counts once in each process.",
            {"{{fix}}": "infersan_fix_interventions_total > 0"},
            width=10,
            empty="No fix has acted",
        ),
    ],
    "Progress": [
        Graph(
            "Steps a second",
            "Live steps that had work.",
            {"": "rate(infersan_steps_total[$__rate_interval])"},
            width=8,
            line="linear",
        ),
        Graph(
            "Time since the last step",
            "This also grows on an idle server.",
            {"engine {{engine}}": "infersan_last_step_age_seconds"},
            width=8,
            line="linear",
            unit="s",
        ),
        Graph(
            "Stalled or frozen",
            "1 while there is work and no progress, or a process is frozen.",
            {"": "infersan_stalled"},
            width=8,
        ),
    ],
    "Audits": [
        Graph(
            "Audits since start-up",
            "Requests that were run again as a cold prefill.",
            {"{{outcome}}": "infersan_audits_total"},
            width=8,
        ),
        Graph(
            "Audited tokens an hour",
            "The audits say nothing about a path at 0. If all are, on a busy server, they have "
            "stopped.",
            {"{{path}}": "increase(infersan_audited_tokens_total[1h])"},
            width=8,
            line="linear",
            empty="Nothing was audited",
        ),
        Graph(
            "Drift",
            "The mean relative error between served tokens and their replays, over an hour. "
            "Its level depends on the dtype: look for a step, or for one path above the others.",
            {
                "{{path}}": "increase(infersan_audit_error_total[1h]) "
                "/ (increase(infersan_audited_tokens_total[1h]) > 0)"
            },
            width=8,
            line="linear",
            empty="Nothing was audited",
        ),
        Graph(
            "Wrong requests that the audits rule out",
            "With 95% confidence. It is 1 before any audit, and after a mismatch.",
            {"": "infersan_audit_rules_out"},
            width=8,
            unit="percentunit",
        ),
        Graph(
            "Distance from the reference",
            "The last pass's error against transformers, in multiples of what rounding makes. "
            "About 1 is healthy. The limit of model.reference is 1.6, and higher for few tokens.",
            {"": "infersan_reference_ratio > 0"},
            width=8,
            empty="The reference has made no pass",
        ),
        Graph(
            "Time taken from customers",
            "INFERSAN_AUDIT bounds this.",
            {"": "rate(infersan_audit_busy_seconds_total[$__rate_interval])"},
            width=8,
            line="linear",
            unit="percentunit",
        ),
    ],
    "Coverage": [
        Graph(
            "Checks a second",
            "Rules that have made no check are left out.",
            {"{{rule}}": _rate_once_counted("infersan_checks_total")},
            line="linear",
            empty="Nothing was checked",
        ),
        Graph(
            "Execution paths a second",
            "Over all ranks. A clean run says nothing about a path that never ran.",
            {"{{path}}": _rate_once_counted("infersan_paths_total")},
            line="linear",
            empty="No path has run",
        ),
        Graph(
            "Rules with a gap in coverage",
            "`infersan report` gives each gap's reason.",
            {"{{rule}}": "infersan_not_covered > 0"},
            empty="No gaps",
        ),
        Graph(
            "Checks an hour, of the rules that sample or patrol",
            "These make too few to be seen beside the others.",
            {"{{rule}}": f'increase(infersan_checks_total{{rule=~"{_SAMPLING}"}}[1h])'},
            line="linear",
        ),
    ],
    "infersan's own health": [
        Graph(
            "Checker lag",
            "How far the slowest checker is behind its engine.",
            {"": "infersan_checker_lag_seconds"},
            width=8,
            line="linear",
            unit="s",
        ),
        Graph(
            "Trouble since start-up",
            "Requests go unchecked during a restart. A late finding came after its output had "
            "left. An internal error switches a part off. `infersan report` has the details.",
            {
                "internal errors": "infersan_internal_errors_total",
                "checker restarts": "infersan_checker_restarts_total",
                "late findings": "infersan_late_findings_total",
            },
            width=8,
        ),
        Graph(
            "Records lost since start-up",
            "What found no room in the trace. The checks go on.",
            {"{{kind}}": "infersan_records_dropped_total > 0"},
            width=8,
            empty="Nothing was lost",
        ),
    ],
}


def render() -> str:
    source = {"name": "datasource", "label": "Data source", "type": "datasource"}
    variables = [
        source | {"query": "prometheus", "refresh": 1, "current": {}, "options": []},
        _variable("job", "infersan_processes"),
        _variable("instance", 'infersan_processes{job=~"$job"}'),
    ]
    dashboard: _Json = {
        "id": None,
        "uid": "infersan",
        "title": "infersan",
        "description": "Violations, audits and coverage of LLM servers that run infersan",
        "tags": ["infersan", "vllm"],
        "timezone": "browser",
        "editable": True,
        "graphTooltip": 1,
        "time": {"from": "now-6h", "to": "now"},
        "timepicker": {},
        "refresh": "30s",
        "schemaVersion": 39,
        "version": 1,
        "links": [],
        "annotations": {"list": []},
        "templating": {"list": variables},
        "panels": _laid_out(),
    }
    return json.dumps(dashboard, indent=2) + "\n"


def _variable(label: str, series: str) -> _Json:
    query = f"label_values({series}, {label})"
    return {
        "name": label,
        "label": label.title(),
        "type": "query",
        "datasource": _SOURCE,
        "query": query,
        "definition": query,
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".+",
        "current": {"text": "All", "value": "$__all"},
        "options": [],
    }


def _laid_out() -> list[_Json]:
    """Left to right, and then down. The panels that share a line have one height."""
    placed: list[_Json] = []
    x = y = 0

    def place(kind: str, title: str, width: int, height: int, rest: _Json) -> None:
        nonlocal x, y
        at = {"x": x, "y": y, "w": width, "h": height}
        placed.append({"id": len(placed) + 1, "type": kind, "title": title, "gridPos": at} | rest)
        x, y = (x + width, y) if x + width < _COLUMNS else (0, y + height)

    for row, panels in PANELS.items():
        place("row", row, _COLUMNS, 1, {"collapsed": False, "panels": []})
        for panel in panels:
            place(_KINDS[type(panel)], panel.title, panel.width, panel.height, panel.model())
    return placed


def _model(panel: _Panel, queries: dict[str, str], defaults: _Json, options: _Json) -> _Json:
    targets = [
        {
            "refId": letter,
            "datasource": _SOURCE,
            "expr": re.sub(r"(infersan_\w+)(?:\{(.*?)\})?", _narrowed, query),
            "legendFormat": legend,
            "instant": not isinstance(panel, Graph),
            "range": isinstance(panel, Graph),
        }
        for letter, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False)
    ]
    return {
        "description": panel.description,
        "datasource": _SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": options,
    }


def _narrowed(metric: re.Match[str]) -> str:
    labels = filter(None, ['job=~"$job"', 'instance=~"$instance"', metric[2]])
    return f"{metric[1]}{{{', '.join(labels)}}}"
