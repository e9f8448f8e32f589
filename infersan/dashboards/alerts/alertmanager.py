"""The body of Alertmanager's `POST /api/v2/alerts`."""

import re
import time
from typing import Any

from infersan.dashboards.alerts.notice import Notice, timestamp
from infersan.dashboards.text import describe, printable

PATH = "/api/v2/alerts"
# A violation is an event and has no end of its own. Nor may its process live to send one.
FIRING_SECONDS = 1800
TEST_FIRING_SECONDS = 300
# Alertmanager forgets its alerts when it restarts, so it wants them again, even once resolved.
RESEND_FOR_SECONDS = FIRING_SECONDS + 300
# Its templates hand annotations to Slack unescaped, where these open a mention or a link.
_MARKUP = re.compile(r"<(?![ =])")


def body(notice: Notice) -> list[dict[str, Any]]:
    """Equal labels make one alert, so the labels are the notice's topic and nothing else."""
    violation = notice.violation
    labels = {
        "alertname": "InfersanTest" if notice.is_test else "InfersanViolation",
        "severity": notice.urgency,
        "rule": violation.invariant,
        "kind": violation.severity,
        "action": violation.action,
        "host": notice.origin.host,
        "run": violation.run,
        "engine": str(violation.engine),
    }
    lines = [notice.relatives, *map(describe, notice.told), notice.others, notice.where]
    lines.append(f"Next: {notice.view_command}")
    annotations = {
        "summary": notice.title,
        "description": _MARKUP.sub(r"\\x3c", "\n".join(filter(None, lines))),
        "violation": printable(violation.id),
        "incident": printable(notice.incident_id),
        "step": str(violation.step),
        "ranks": ",".join(map(str, violation.ranks)),
        "held_back": str(notice.held_back),
        "view_command": notice.view_command,
        "runbook": notice.runbook,
        "runbook_url": notice.runbook_url,
        "runbook_command": notice.runbook_command,
    }
    seconds = TEST_FIRING_SECONDS if notice.is_test else FIRING_SECONDS
    now = time.time_ns()
    return [
        {
            "labels": {name: printable(value) for name, value in labels.items()},
            "annotations": {name: text for name, text in annotations.items() if text},
            "startsAt": timestamp(min(violation.time, now)),  # another host's clock may be ahead
            "endsAt": timestamp(now + seconds * 10**9),
        }
    ]


def is_firing(notice: Notice) -> bool:
    """Whether its first alert still fires, and with these labels. Then posting pages nobody."""
    age = (time.time_ns() - notice.violation.time) / 1e9
    return notice.violation.action == "reported" and age < FIRING_SECONDS - 60
