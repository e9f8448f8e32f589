"""Runs the rules, each behind its own guard."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol, get_args

from infersan.catalog import RULES, UNLOADED_RULES
from infersan.events import Finding
from infersan.invariants.rule import Routine, Rule
from infersan.settings import Settings


class Host(Protocol):
    """A checker's monitor; or for the rules on collectives, a rank's recorder."""

    settings: Settings

    def not_covered(self, invariants: Iterable[str], reason: str) -> None: ...

    def missed(self, invariants: Iterable[str], reason: str) -> None: ...

    def broke(self, where: str, error: Exception, invariants: Iterable[str]) -> None: ...


class Counters(Protocol):
    @property
    def counts(self) -> Any: ...

    def counter(self, name: str) -> int: ...


Handler = Callable[[Any], list[Finding]]


def rule_of(finding: Finding) -> type[Rule]:
    """A worker's host may have a rule that this one lacks. The defaults then apply."""
    return RULES.get(finding.invariant, Rule)


class Rules:
    """The catalog's rules, less those skipped, for one scheduler or one worker."""

    def __init__(self, monitor: Host, writer: Counters, without: Iterable[str] = ()) -> None:
        self._monitor = monitor
        self._handlers: dict[type, list[tuple[str, Handler]]] = {}
        skipped = monitor.settings.skip
        monitor.not_covered([name for name in RULES if name in skipped], "INFERSAN_SKIP")
        for name, reason in UNLOADED_RULES.items():
            monitor.missed([name], reason)
        self.names = [name for name in RULES if name not in skipped and name not in without]
        # The counters of the rules that each routine comparison stands for.
        self.routine: dict[Routine, list[int]] = {kind: [] for kind in get_args(Routine)}
        self._writer = writer
        for name in self.names:
            try:
                self._add(RULES[name](_counter(writer, name)))
            except Exception as error:
                self._switch_off(name, error)

    def _add(self, rule: Rule) -> None:
        if rule.routine:
            self.routine[rule.routine].append(self._writer.counter(f"checks/{rule.name}"))
        for kind, method in rule.handlers.items():
            self._handlers.setdefault(kind, []).append((rule.name, getattr(rule, method)))

    def wants(self, *kinds: type) -> bool:
        return any(self._handlers.get(kind) for kind in kinds)

    def check(self, event: object) -> list[Finding]:
        findings: list[Finding] = []
        for name, handler in self._handlers.get(type(event), ()):
            try:
                findings += handler(event)
            except Exception as error:
                self._switch_off(name, error)
        return findings

    def drop(self, names: Collection[str]) -> None:
        self.names = [name for name in self.names if name not in names]
        self._handlers = {
            kind: [entry for entry in handlers if entry[0] not in names]
            for kind, handlers in self._handlers.items()
        }
        stopped = [self._writer.counter(f"checks/{name}") for name in names]
        for slots in self.routine.values():
            slots[:] = [slot for slot in slots if slot not in stopped]

    def _switch_off(self, name: str, error: Exception) -> None:
        self.drop([name])
        self._monitor.broke(f"the rule {name}", error, [name])


def _counter(writer: Counters, rule: str) -> Callable[[int], None]:
    counts, slot = writer.counts, writer.counter(f"checks/{rule}")

    def count(checks: int) -> None:
        counts[slot] += checks

    return count
