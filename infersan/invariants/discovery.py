"""Finds the rules: those in the folders beside this module, and those of other packages."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from importlib import metadata

from infersan import invariants
from infersan.invariants.rule import Rule, Runbook

GROUP = "infersan.rules"


@functools.cache
def discover() -> tuple[dict[str, type[Rule]], dict[str, str]]:
    """By name: the rules in their order, and the reason for each that could not be loaded."""
    rules: dict[str, type[Rule]] = {}
    unloaded: dict[str, str] = {}
    for name, source, load in _candidates():
        try:
            for rule in load():
                rules[name] = _validated(name, rule, is_taken=name in rules)
        except (Exception, SystemExit) as error:  # no request has arrived, so it quotes none
            reason = f"{source} could not be loaded: {type(error).__name__}: {error}"
            unloaded[f"{name} ({source})" if name in rules else name] = reason
    return dict(sorted(rules.items(), key=lambda item: (item[1].order, item[0]))), unloaded


def _candidates() -> Iterator[tuple[str, str, Callable[[], list[object]]]]:
    prefix = f"{invariants.__name__}."
    for found in pkgutil.walk_packages(invariants.__path__, prefix):
        name = found.name.removeprefix(prefix)
        if "." in name and not name.startswith("shadow."):
            yield name, found.name, functools.partial(_defined_in, found.name)
    for entry in metadata.entry_points(group=GROUP):
        yield entry.name, entry.value, functools.partial(_named_by, entry)


def _defined_in(module: str) -> list[object]:
    """A family also has shared modules and base classes, which have no name of a rule."""
    return [
        each
        for each in vars(importlib.import_module(module)).values()
        if isinstance(each, type)
        and issubclass(each, Rule)
        and each.__module__ == module
        and hasattr(each, "name")
    ]


def _named_by(entry: metadata.EntryPoint) -> list[object]:
    return [entry.load()]


def _validated(name: str, rule: object, *, is_taken: bool) -> type[Rule]:
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise TypeError("it is no subclass of infersan.invariants.rule.Rule")
    if is_taken:
        raise ValueError(f"another rule is named {name}")
    # INFERSAN_SKIP ignores case, and takes `_` and `-` for the dot.
    if not re.fullmatch(r"[a-z0-9]+\.[a-z0-9]+", name):
        raise ValueError(f"{name} is not FAMILY.NAME, in lower-case letters and digits")
    if rule.name != name:
        raise ValueError(f"it is registered as {name}, but its name is {rule.name}")
    for field, kind in (("holds_when", str), ("runbook", Runbook), ("order", int)):
        if not isinstance(getattr(rule, field, None), kind):
            raise TypeError(f"it must declare `{field}`, of type {kind.__name__}")
    if not rule.handlers:
        raise TypeError("it has no `on_*` method, so no event would reach it")
    return rule
