"""Judges what a front end's clients got. That has left, so a finding is only reported."""

import os

from infersan.catalog import RULES
from infersan.checker.monitor import Monitor
from infersan.checker.rules import Rules
from infersan.events.output import Answer, Served
from infersan.records import Victim


class Answers:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._rules: Rules | None = None  # most processes are no front end

    def check(self, answer: Answer | Served) -> None:
        monitor = self._monitor
        if self._rules is None:
            others = [name for name, rule in RULES.items() if Answer not in rule.handlers]
            self._rules = Rules(monitor, monitor.writer, others)
        for finding in self._rules.check(answer):
            identifier = f"{os.urandom(4).hex()}-{finding.invariant}"
            violation = monitor.violation(identifier, 0, 0, finding, [answer.name])
            violation.tokens_escaped, violation.counting = finding.already_sent, False
            who = 0, 0, monitor.now, identifier, answer.name, 0, finding.invariant
            monitor.list_victim(Victim(*who, "hurt", None, finding.already_sent, False))
            monitor.announce(violation)
