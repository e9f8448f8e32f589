"""Applies fixes in a process that has started no engine."""

import contextlib
import importlib

from infersan.catalog import FIXES
from infersan.fixes import installation
from infersan.records import FixState


def import_awaited(*names: str) -> None:
    """Imports what the fixes wait for, as an engine that had a use for them would."""
    for module in (module for name in names for module in FIXES[name].after_import):
        with contextlib.suppress(ModuleNotFoundError):  # not every release has every one
            importlib.import_module(module)


def install(*names: str) -> list[FixState]:
    import_awaited(*names)
    states: list[FixState] = []
    installation.install(names, states.append)
    return states
