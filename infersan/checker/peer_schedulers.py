"""For an engine whose ranks each have a scheduler, and so each come to their own findings.

A replica's first rank announces for all. The others mail it their violations, and announce any
that it does not take. Where they can contain a fault before any token of it leaves, they do;
any other containment is the first's.
"""

import contextlib
import time
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from infersan.events import Finding, process
from infersan.events.channel import CALM
from infersan.events.process import FIRST, Letter
from infersan.invariants.rule import quoted
from infersan.records import Victim, Violation
from infersan.trace import findings, reader

if TYPE_CHECKING:
    from infersan.checker.monitor import Monitor

_GRACE_SECONDS = 0.05  # in which the first rank may come to the same by itself
# A violation is mailed again and again, since the first rank's checker may be a new one.
_REPEAT_SECONDS, _UNCLAIMED_SECONDS, _LAST_SECONDS = 1.0, 5.0, 60.0
_REMEMBERED = 4096
_LONGEST_TEXT = 4096
_PREFIX = "ranks-"


@dataclass
class _Unclaimed:
    violation: Violation
    is_announced: bool
    since: float
    due: float = 0.0
    victims: bytes = b""


class PeerSchedulers:
    urgency = CALM
    rules = ("containment",)

    def __init__(
        self, monitor: "Monitor", place: process.PeerSchedulers, mail: Callable[[list[Any]], None]
    ) -> None:
        self.heard: deque[Finding] = deque(maxlen=_REMEMBERED)  # corruption, for the scheduler
        self._monitor, self._place, self._mail = monitor, place, mail
        self.leads = place.leads
        self.can_act = False  # all ranks carry out this one's orders
        self.contained: deque[str] = deque(maxlen=_REMEMBERED)  # violations that needed no order
        self.victims: deque[Victim] = deque(maxlen=_REMEMBERED)  # which only the first rank lists
        self._known: OrderedDict[str, Violation] = OrderedDict()
        self._inbox: deque[tuple[float, Letter]] = deque()
        self._passed: deque[str] = deque(maxlen=_REMEMBERED)
        self._unclaimed: dict[str, _Unclaimed] = {}
        self._is_over = False

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        return {Letter: self._receive}

    def otherwise(self, event: object) -> None:
        raise TypeError

    def identify(self, violation: Violation, finding: Finding) -> None:
        """Gives it the id that every rank comes to for the same fault."""
        if not finding.identifier:
            subject = finding.requests[0] if finding.requests else finding.message
            whose = zlib.crc32(subject.encode(errors="replace"))
            where = f"{self._place.engine}-{violation.step}"
            violation.id = f"{_PREFIX}{where}-{finding.invariant}-{whose:x}"
            if not violation.ranks and finding.severity != "stall":
                violation.ranks = [self._place.rank]
        if earlier := self._known.get(violation.id):
            violation.ranks = sorted({*violation.ranks, *earlier.ranks})
        self._remember(violation)

    def pass_on(self, violation: Violation) -> bool:
        """Returns whether it is left to the first rank to announce."""
        if self._place.leads:
            return False
        is_left = violation.id.startswith(_PREFIX)  # any other is announced by its own rank
        if violation.id not in self._passed and (is_left or violation.severity == "corruption"):
            self._passed.append(violation.id)
            its = _Unclaimed(self.as_kept(violation), not is_left, time.monotonic())
            if self._has_contained(violation):
                own = [each for each in self.victims if each.violation == violation.id]
                its.victims = msgspec.msgpack.encode(own)
            self._unclaimed[violation.id] = its
            self.tick()
        return is_left

    def as_kept(self, violation: Violation) -> Violation:
        """What another rank makes of its finding must not stand over the first rank's record."""
        if self._place.leads:
            return violation
        if self._has_contained(violation):
            return msgspec.structs.replace(violation, revision=0)
        changes = {"revision": 0, "action": "reported", "action_detail": "", "tokens_escaped": 0}
        counting = violation.severity == "corruption"
        return msgspec.structs.replace(violation, **changes, counting=counting)

    def _has_contained(self, violation: Violation) -> bool:
        """There is no action for a fault in a step that an earlier one has already voided."""
        could_act = self.can_act or violation.id in self.contained
        is_in_time = could_act and not (violation.tokens_escaped or violation.counting)
        is_judged = violation.action != "reported" or violation.id.startswith(_PREFIX)
        return is_in_time and is_judged and violation.severity == "corruption"

    def failed(self, identifier: str, names: list[str]) -> None:
        """Adds the action to another rank's violation, where the ledger had no part in it."""
        if names and (violation := self._known.get(identifier)):
            violation.action, violation.action_detail = "failed", f"failed {quoted(names)}"
            violation.revision += 1
            self._monitor.keep(violation)

    def tick(self) -> None:
        now = time.monotonic()
        while self._inbox and (self._is_over or now > self._inbox[0][0]):
            self._take(self._inbox.popleft()[1])
        for name, its in [*self._unclaimed.items()]:
            if not its.is_announced and (self._is_over or now > its.since + _UNCLAIMED_SECONDS):
                its.is_announced = True
                if not self._has_first_announced(name):
                    self._monitor.announce(its.violation, shared=True)
            if now > its.since + _LAST_SECONDS:
                del self._unclaimed[name]
            elif now > its.due:
                its.due, data = now + _REPEAT_SECONDS, findings.encode(its.violation, _LONGEST_TEXT)
                route = self._place.address, FIRST
                self._mail([Letter(*route, name, data, its.is_announced, its.victims)])

    def end(self) -> None:
        self._is_over = True
        self.tick()

    def _has_first_announced(self, identifier: str) -> bool:
        """It may have ended before it could reply, as under `strict`."""
        with contextlib.suppress(reader.TraceError):
            runs = reader.read(self._monitor.settings.directory / self._monitor.run, patience=0)
            firsts = (p for run in runs for p in run.processes if p.info.get("role") != "worker")
            kept = (record for first in firsts for record in first.kept)
            return any(isinstance(each, Violation) and each.id == identifier for each in kept)
        return False

    def _receive(self, letter: Letter) -> None:
        if self._place.leads:
            self._inbox.append((time.monotonic() + _GRACE_SECONDS, letter))
        else:
            self._unclaimed.pop(letter.identifier, None)

    def _take(self, letter: Letter) -> None:
        theirs = msgspec.msgpack.decode(letter.violation, type=Violation)
        if (ours := self._known.get(theirs.id)) is None:
            self._remember(theirs)
            if not letter.is_announced:
                self._monitor.announce(theirs)
            if letter.victims:
                for victim in msgspec.msgpack.decode(letter.victims, type=list[Victim]):
                    self._monitor.list_victim(victim)
            elif theirs.severity == "corruption":
                self.heard.append(_as_finding(theirs))
        elif not {*theirs.ranks} <= {*ours.ranks}:
            ours.ranks = sorted({*ours.ranks, *theirs.ranks})
            ours.revision += 1
            self._monitor.keep(ours)
        self._mail([Letter(FIRST, letter.sender, theirs.id)])

    def _remember(self, violation: Violation) -> None:
        self._known[violation.id] = violation
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)


def _as_finding(violation: Violation) -> Finding:
    return Finding(
        violation.invariant,
        violation.requests,
        violation.message,
        violation.expected,
        violation.actual,
        violation.details,
        ranks=violation.ranks,
        recorded=True,
        step=violation.step,
        identifier=violation.id,
    )
