"""Alerts, posted straight to a real Alertmanager."""

import json
import time

import pytest

from infersan.cli import main
from infersan.dashboards.alerts import alertmanager
from infersan.dashboards.alerts.notice import Origin
from lab import debian
from tests.unit import receivers as local
from tests.unit.receivers import PATIENCE, announce, distinct

receiver, only_events_pass_time = local.receiver, local.only_events_pass_time


@pytest.fixture
def url(receiver):
    try:
        debian.program("prometheus-alertmanager")
    except debian.Unavailable as error:
        pytest.skip(str(error))
    route = {"receiver": "local", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
    hook = {"name": "local", "webhook_configs": [{"url": receiver.url}]}
    with debian.alertmanager({"route": route, "receivers": [hook]}) as address:
        yield f"{address}/api/v2/alerts"


def test_repeats_are_one_alert_that_fires_and_then_resolves(url, receiver, monkeypatch):
    monkeypatch.setattr(alertmanager, "FIRING_SECONDS", 4)
    violations = distinct(40)
    for each in violations:
        each.time = time.time_ns()
    lines = announce(url, *violations, origin=Origin(None, "https://wiki.example/r", "gpu-7"))
    assert not [line for line in lines if "could not" in line]

    (alert,) = json.loads(debian.get(url))
    assert (alert["labels"]["rule"], alert["labels"]["host"]) == ("kv.written", "gpu-7")
    assert (alert["annotations"]["step"], alert["annotations"]["held_back"]) == ("39", "38")
    assert alert["annotations"]["runbook_url"] == "https://wiki.example/r#kv.written"
    statuses = [receiver.bodies.get(timeout=PATIENCE)["status"] for _ in range(2)]
    assert statuses == ["firing", "resolved"]


def test_each_test_alert_is_passed_on_and_another_format_is_refused(url, receiver):
    for _ in range(2):
        assert main(["alert", url]) == 0
        assert receiver.bodies.get(timeout=PATIENCE)["commonLabels"]["alertname"] == "InfersanTest"
    assert main(["alert", url, "--format", "json"]) == 1
