"""Knows which rules a process is meant to run, and notices one that does not."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from infersan.records import Duty
from infersan.trace.duties import neglected

if TYPE_CHECKING:
    from infersan.checker.monitor import Monitor


class Duties:
    def __init__(self, monitor: "Monitor") -> None:
        self.declared: list[Duty] = []
        self._monitor = monitor
        self._open: list[Duty] = []

    def declare(self, rules: Iterable[str], occasion: str, number: int) -> None:
        """After a restart, steps may run for long with no request that a rule could check."""
        if self._monitor.restarts:
            occasion, number = "", 0
        least = self._monitor.writer.counters().get(occasion, 0) + number
        for duty in (Duty(rule, occasion, least) for rule in rules):
            self.declared.append(duty)
            self._monitor.keep(duty)
            self._open += [duty] * bool(occasion)

    def bypassed(self, rules: Iterable[str], reason: str) -> None:
        excused = self._monitor.excused
        self._monitor.note([rule for rule in rules if rule not in excused], reason, missed=True)

    def audit(self) -> None:
        """Looks for rules that should have made a check by now."""
        if not self._open:
            return
        counters = self._monitor.writer.counters()
        gaps = neglected(self._open, counters, self._monitor.excused)
        self._open = [d for d in self._open if counters.get(d.occasion, 0) < d.least]
        if gaps:
            self._monitor.note([gap.invariant for gap in gaps], gaps[0].reason, missed=True)
