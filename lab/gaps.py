"""Tells a run's own gaps from those that its engine or its runner always has."""

from typing import Any

_STANDING = ("SGLang", "the V1 runner")


def particular(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [gap for gap in report["not_covered"] if gap["reason"] not in _STANDING]
