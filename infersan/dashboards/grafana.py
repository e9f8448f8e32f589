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

    def model(self) -> _Json:
        texts = {str(value): {"text": word} for value, word in enumerate(self.words)}
        steps = [{"color": self.colours[0], "value": None}, {"color": self.colours[1], "value": 1}]
        defaults = {
            "unit": "short",
            "decimals": 0,
            "color": {"mode": "thresholds"},
            "mappings": [{"type": "value", "options": texts}] if texts else [],
            "thresholds": {"mode": "absolute", "steps": steps},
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
PANELS: dict[str, list[Stat | Graph]] = {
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
        ),
        Graph(
            "Drift",
            "The mean relative error between served tokens and their replays, over an hour.",
            {
                "{{path}}": "increase(infersan_audit_error_total[1h]) "
                "/ increase(infersan_audited_tokens_total[1h])"
            },
            line="linear",
            empty="Nothing was audited",
        ),
        Graph(
            "Wrong requests that the audits rule out",
            "With 95% confidence. It is 1 before any audit, and after a mismatch.",
            {"": "infersan_audit_rules_out"},
            unit="percentunit",
        ),
        Graph(
            "Time taken from customers",
            "INFERSAN_AUDIT bounds this.",
            {"": "rate(infersan_audit_busy_seconds_total[$__rate_interval])"},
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
            "infersan's own trouble, since start-up",
            "`infersan report` has the details.",
            {
                "records dropped": "sum by (job, instance) (infersan_records_dropped_total)",
                "internal errors": "infersan_internal_errors_total",
                "checker restarts": "infersan_checker_restarts_total",
                "late findings": "infersan_late_findings_total",
            },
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
        "description": "Violations, progress and coverage of LLM servers that run infersan",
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
            kind = "stat" if isinstance(panel, Stat) else "timeseries"
            place(kind, panel.title, panel.width, panel.height, panel.model())
    return placed


def _model(panel: Stat | Graph, queries: dict[str, str], defaults: _Json, options: _Json) -> _Json:
    targets = [
        {
            "refId": letter,
            "datasource": _SOURCE,
            "expr": re.sub(r"(infersan_\w+)(?:\{(.*?)\})?", _narrowed, query),
            "legendFormat": legend,
            "instant": isinstance(panel, Stat),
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
