"""Counts each violation's victims and their tokens, and keeps its record up to date."""

import copy
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from infersan import ids
from infersan.checker.monitor import Monitor
from infersan.events import RequestId
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence
from infersan.records import Action, Role, Victim, Violation

MOST_LISTED = 100  # later victims are added to `requests` until it has this many
MOST_WATCHED = 16  # incidents that count one request's tokens; later ones never have a final count
_PROMPT_UPDATES, _PROMPT_CHANGES = 8, 16  # revisions that are written without a wait
# Later ones wait a share of the incident's age, so that a day of it takes about a hundred.
_LEAST_WAIT, _SHARE_OF_AGE = 1.0, 0.25


class Harm(NamedTuple):
    """What a request has suffered by the time that it is found."""

    position: int | None  # the first bad one. If it is not known, neither is `sent`
    sent: int = 0  # suspect tokens


class Incidents:
    """A victim costs the same whatever the batch's size and however many came before it."""

    def __init__(self, monitor: Monitor, ledger: Ledger) -> None:
        self._monitor, self._ledger = monitor, ledger
        # Requests left running on suspect data, and the incidents that count their tokens.
        self.escaping: dict[RequestId, dict[Incident, Victim]] = {}
        self._by_record: WeakValueDictionary[int, Incident] = WeakValueDictionary()
        self._unwritten: set[Incident] = set()
        monitor.flushers.append(lambda seconds: self.flush(everything=True))

    def of(self, violation: Violation) -> Incident:
        return self._by_record.setdefault(id(violation), Incident(violation))

    def watch(self, incident: Incident, sequence: Sequence, harm: Harm) -> bool:
        """Records a victim, and counts its tokens from now on. False if that is done already."""
        if incident in (watched := self.escaping.setdefault(sequence.request, {})):
            return False
        victim = self._victim(incident.violation, sequence.name, sequence.origin.serial, harm)
        self._write(victim)
        if len(watched) < MOST_WATCHED:
            watched[incident] = victim
        incident.open_requests += 1
        incident.violation.counting = True
        return True

    def join(self, incident: Incident, victim: Sequence, position: int) -> None:
        if not self.watch(incident, victim, Harm(position)):  # it has resumed after a preemption
            return
        violation = incident.violation
        violation.victims += 1
        if len(violation.requests) < MOST_LISTED and victim.name not in violation.requests:
            violation.requests = [*violation.requests, victim.name]  # copies share the old list
        self.update(incident)

    def record(
        self, violation: Violation, name: str, serial: int, harm: Harm, action: Action = "reported"
    ) -> None:
        """For a victim that will be sent no more suspect tokens."""
        victim = self._victim(violation, name, serial, harm)
        victim.action, victim.counting = action, harm.position is None
        self._write(victim)

    def expose(self, violation: Violation, names: Iterable[str]) -> None:
        for name in dict.fromkeys(names):
            if name not in violation.exposed:
                victim = self._victim(violation, name, 0, Harm(None), "exposed")
                victim.action = violation.action
                self._write(victim)
                violation.exposed = [*violation.exposed, name][:MOST_LISTED]

    def contained(self, request: RequestId, action: Action) -> None:
        """It was left running, and has now been dealt with."""
        for victim in self.escaping.get(request, {}).values():
            victim.action = action
        if action == "recomputed":  # its later tokens are sound
            self.count_escapes({}, [request])

    def _victim(
        self, violation: Violation, name: str, serial: int, harm: Harm, role: Role = "hurt"
    ) -> Victim:
        name = ids.encodable(name)
        who = violation.engine, self._ledger.step, self._monitor.now, violation.id, name, serial
        return Victim(*who, violation.invariant, role, harm.position, harm.sent)

    def _write(self, victim: Victim) -> None:
        if not (peers := self._monitor.peers) or peers.leads:
            self._monitor.list_victim(victim)
        else:
            peers.victims.append(victim)

    def count_escapes(self, sent: Mapping[RequestId, int], ended: Iterable[RequestId]) -> None:
        """The count is written at the first token and, as the limit allows, at requests' ends."""
        for request, tokens in sent.items():
            for incident, victim in self.escaping.get(request, {}).items():
                victim.tokens_escaped += tokens
                incident.violation.tokens_escaped += tokens
                if incident.violation.tokens_escaped == tokens > 0:
                    self.revise(incident)
        for request in ended:
            for incident, victim in self.escaping.pop(request, {}).items():
                victim.counting = victim.position is None
                self._write(victim)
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
