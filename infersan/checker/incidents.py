"""Counts each violation's victims and their tokens, and keeps its record up to date."""

import copy
import time
from collections.abc import Iterable, Mapping
from weakref import WeakValueDictionary

from infersan.checker.monitor import Monitor
from infersan.events import RequestId
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.sequence import Sequence
from infersan.records import Victim, Violation

MOST_LISTED = 100  # later victims are added to `requests` until it has this many
MOST_WATCHED = 16  # incidents that count one request's tokens; later ones never have a final count
_PROMPT_UPDATES, _PROMPT_CHANGES = 8, 16  # revisions that are written without a wait
# Later ones wait a share of the incident's age, so that a day of it takes about a hundred.
_LEAST_WAIT, _SHARE_OF_AGE = 1.0, 0.25


class Incidents:
    """A victim costs the same whatever the batch's size and however many came before it."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        # Requests left running on suspect data, and the incidents that count their tokens.
        self.escaping: dict[RequestId, list[Incident]] = {}
        self._by_record: WeakValueDictionary[int, Incident] = WeakValueDictionary()
        self._unwritten: set[Incident] = set()
        monitor.flushers.append(lambda seconds: self.flush(everything=True))

    def of(self, violation: Violation) -> Incident:
        return self._by_record.setdefault(id(violation), Incident(violation))

    def watch(self, incident: Incident, request: RequestId) -> bool:
        """Counts the request's tokens from now on. False if that is done already."""
        if incident in (incidents := self.escaping.setdefault(request, [])):
            return False
        if len(incidents) < MOST_WATCHED:
            incidents.append(incident)
        incident.open_requests += 1
        incident.violation.counting = True
        return True

    def join(self, incident: Incident, victim: Sequence, step: int) -> None:
        if not self.watch(incident, victim.request):  # it has resumed after a preemption
            return
        violation = incident.violation
        violation.victims += 1
        if len(violation.requests) < MOST_LISTED and victim.name not in violation.requests:
            violation.requests = [*violation.requests, victim.name]  # copies share the old list
        self.record(violation, victim.name, step)
        self.update(incident)

    def record(self, violation: Violation, name: str, step: int) -> None:
        victim = Victim(violation.engine, step, self._monitor.now, violation.id, name)
        self._monitor.writer.write(victim)

    def count_escapes(self, sent: Mapping[RequestId, int], ended: Iterable[RequestId]) -> None:
        """The count is written at the first token and, as the limit allows, at requests' ends."""
        for request, tokens in sent.items():
            for incident in self.escaping.get(request, ()):
                incident.violation.tokens_escaped += tokens
                if incident.violation.tokens_escaped == tokens > 0:
                    self.revise(incident)
        for request in ended:
            for incident in self.escaping.pop(request, ()):
                incident.open_requests -= 1
                incident.violation.counting = incident.open_requests > 0
                self.update(incident)

    def update(self, incident: Incident) -> None:
        if incident.is_settled:  # a count that is called final must not stay too low
            is_prompt = True
        elif incident.open_requests:
            incident.updates += 1
            is_prompt = incident.updates <= _PROMPT_UPDATES
        else:
            incident.changes += 1
            is_prompt = incident.changes <= _PROMPT_CHANGES
        if is_prompt or time.monotonic() >= incident.due:
            self.revise(incident)
        else:
            self._unwritten.add(incident)

    def flush(self, *, everything: bool = False) -> None:
        """Writes the revisions that have waited long enough. Call it about once a second."""
        for incident in [*self._unwritten]:
            if everything or time.monotonic() >= incident.due:
                self.revise(incident)

    def revise(self, incident: Incident) -> None:
        self._unwritten.discard(incident)
        incident.violation.revision += 1
        violation = copy.copy(incident.violation)
        age = (time.time_ns() - violation.time) / 1e9
        incident.due = time.monotonic() + max(_LEAST_WAIT, age * _SHARE_OF_AGE)
        incident.is_settled = not violation.counting
        self._monitor.keep(violation)
