"""Applies fixes in a process that has started no engine."""

import contextlib
import importlib
from collections import Counter
from types import SimpleNamespace

from infersan.catalog import FIXES
from infersan.fixes import installation, interventions
from infersan.records import INTERVENTIONS, FixState


def import_awaited(*names: str) -> None:
    """Imports what the fixes wait for, as an engine that had a use for them would."""
    for module in (module for name in names for module in FIXES[name].after_import):
        with contextlib.suppress(ModuleNotFoundError):  # not every release has every one
            importlib.import_module(module)


def counted() -> Counter[str]:
    """Returns the interventions from now on, by fix."""
    counts: Counter[str] = Counter()

    def add(name: str) -> None:
        counts[name.removeprefix(INTERVENTIONS)] += 1

    interventions.record_with(SimpleNamespace(is_open=True, add=add))
    return counts


def install(*names: str) -> list[FixState]:
    import_awaited(*names)
    states: list[FixState] = []
    installation.install(names, states.append)
    return states
