"""Tells which violations are one fault, and which of them is its cause."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from infersan import catalog
from infersan.records import Violation

QUIET_SECONDS = 600  # after which the same symptom is another incident
_AT_ONCE_SECONDS = 2  # by which two processes differ in reporting one fault
_REMEMBERED = 4096


@dataclass(eq=False)
class Incident:
    id: str  # that of its earliest violation
    violations: list[Violation]  # the cause, and then the others as they were found

    @property
    def cause(self) -> Violation:
        return self.violations[0]

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(each.invariant for each in self.violations))

    @property
    def time(self) -> int:
        return min(each.time for each in self.violations)

    def add(self, violation: Violation) -> None:
        if _lateness(violation) < _lateness(self.cause):
            self.violations.sort(key=lambda each: each.time)
            self.violations.insert(0, violation)
        else:
            self.violations.append(violation)


class Grouping:
    """Takes violations as they come, and never moves one that it has placed."""

    def __init__(self) -> None:
        self._links: OrderedDict[Hashable, tuple[Incident, int]] = OrderedDict()

    def find(self, violation: Violation) -> Incident | None:
        """Of one that has been placed, and is still remembered."""
        return self._links.get(next(_links(violation)), (None, 0))[0]

    def place(self, violation: Violation) -> Incident:
        """Its incident, to which the caller adds it unless that has just been made of it."""
        links, earliest = [*_links(violation)], violation.time - QUIET_SECONDS * 10**9
        held = self._links.get((violation.run, "ranks"))
        if held and violation.severity != "stall" and is_between_ranks(violation):
            is_over = held[1] < violation.time - _AT_ONCE_SECONDS * 10**9
            if is_over and held[0].cause.severity == "stall":  # no fault causes an earlier stall
                del self._links[violation.run, "ranks"]
        known = (self._links[link] for link in links if link in self._links)
        incident = next((each for each, last in known if last >= earliest), None)
        incident = incident or Incident(violation.id, [violation])
        for link in links:
            self._links[link] = incident, violation.time
            self._links.move_to_end(link)
        while len(self._links) > _REMEMBERED:
            self._links.popitem(last=False)
        return incident


def group(violations: Iterable[Violation]) -> list[Incident]:
    """Oldest first."""
    grouping, incidents = Grouping(), []
    for violation in sorted(violations, key=lambda each: each.time):
        if (incident := grouping.place(violation)).cause is violation:
            incidents.append(incident)
        else:
            incident.add(violation)
    return incidents


def is_between_ranks(violation: Violation) -> bool:
    """Such a fault holds up other processes, which then have stalls of their own to report."""
    is_collective = violation.invariant in catalog.COLLECTIVE_RULES
    return violation.severity == "stall" or (is_collective and violation.severity != "hazard")


def _links(v: Violation) -> Iterator[Hashable]:
    """What it may share with another violation of the same fault, the most telling first."""
    yield v.run, "id", v.id
    if v.severity == "corruption":
        # A front end does not know which engine served a request.
        yield from ((v.run, "request", name) for name in v.requests)
    if v.severity != "hazard" and v.step:
        yield v.run, "step", v.engine, v.step
    if is_between_ranks(v):
        yield v.run, "ranks"
    yield v.run, "again", v.engine, v.invariant, v.severity, tuple(v.ranks), v.fix


def _lateness(v: Violation) -> tuple[object, ...]:
    """A patrol may name the cause long after other rules have seen its effects."""
    rule = catalog.RULES.get(v.invariant)
    names_no_culprit = v.severity == "stall" and not v.ranks
    is_effect = bool(rule and (rule.sees_effects or rule.reach == "a sample"))
    return v.severity == "stall", names_no_culprit, is_effect, v.step or math.inf, v.time
