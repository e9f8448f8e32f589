"""Proves that infersan is silent on a scenario, and changes nothing in it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lab.isolate import isolated
from lab.trial import Trial, trial

T = TypeVar("T")

GENERATING = ("kv.written", "kv.ownership", "step.inputs", "device.slots", "device.finite")


def unchanged(
    scenario: Callable[[], T], env: Mapping[str, str], checked: tuple[str, ...] = GENERATING
) -> Trial[T]:
    """Runs it under `contain` and with infersan off. The values must be equal."""
    run = trial(scenario, "contain", env)
    assert_silent(run.report, checked)
    stock = isolated(scenario, env={"INFERSAN": "0", **env})
    assert run.value == stock, (run.value, stock)
    return run


def assert_silent(report: Mapping[str, Any], checked: tuple[str, ...] = GENERATING) -> None:
    assert report["violations"] == [], report["violations"]
    assert report["internal_errors"] == 0, report["not_covered"]
    assert all(report["checks"].get(rule) for rule in checked), report["checks"]
    gaps = [gap for gap in report["not_covered"] if gap["invariant"] in checked]
    assert gaps == [], gaps
