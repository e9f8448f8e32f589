"""The violations that a test's markers ask for."""

import difflib

import pytest

from infersan import catalog
from infersan.pytest_plugin import MARKER


class Expectations:
    def __init__(self, item: pytest.Item) -> None:
        self._markers = list(item.iter_markers(MARKER))
        self._names = [str(name) for marker in self._markers for name in marker.args]
        self._takes_any = any(not marker.args for marker in self._markers)
        self._seen: set[str] = set()

    def mistake(self) -> str:
        """What is wrong with the markers, if anything."""
        if any(marker.kwargs for marker in self._markers):
            return f'{MARKER} takes only names of rules, as in {MARKER}("kv.written")'
        known = [*catalog.RULES, *map(_family, catalog.RULES)] if self._names else []
        for name in (name for name in self._names if name not in known):
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]}?" if near else "`infersan runbook` lists them."
            return f"{MARKER}: {name!r} is no rule or family of rules; {hint}"
        return ""

    def take(self, rule: str) -> bool:
        """Notes a violation, and returns whether it was expected."""
        self._seen |= {rule, _family(rule)}
        return self._takes_any or rule in self._names or _family(rule) in self._names

    def unmet(self) -> list[str]:
        missing = [f"a violation of {name}" for name in self._names if name not in self._seen]
        missing += ["a violation"] * (self._takes_any and not self._seen)
        return [f"The test expects {each}, and infersan found none." for each in missing]


def _family(rule: str) -> str:
    return rule.partition(".")[0]
