"""Reads a trace's counters, whose names are paths such as `checks/kv.written`."""

from collections import Counter


def family(counters: Counter[str], prefix: str) -> dict[str, int]:
    """Those under `prefix`, by the rest of their names."""
    names = sorted(name for name in counters if name.startswith(prefix))
    return {name.removeprefix(prefix): counters[name] for name in names}
