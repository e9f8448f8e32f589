"""For an engine whose ranks each have a scheduler, and so each come to their own findings.

A replica's first rank announces for all. The others write their violations to their traces, where
it reads them, so that no collective is added.
"""

import math
import time
import zlib
from collections import OrderedDict, deque
from typing import TYPE_CHECKING

import msgspec

from infersan.events import Finding, process
from infersan.invariants.rule import quoted
from infersan.records import Violation
from infersan.trace.tail import Tail

if TYPE_CHECKING:
    from infersan.checker.monitor import Monitor

_PERIOD_SECONDS = 0.05
_REMEMBERED = 4096
_PREFIX = "ranks-"


class PeerSchedulers:
    def __init__(self, monitor: "Monitor", place: process.PeerSchedulers) -> None:
        self.heard: deque[Finding] = deque(maxlen=_REMEMBERED)  # corruption, for the scheduler
        self._monitor, self._place = monitor, place
        self._announces = place.leads or place.is_apart
        self._known: OrderedDict[str, Violation] = OrderedDict()
        self._tail = Tail(monitor.settings.directory / monitor.run)
        self._read: list[Violation] = []
        self._due = 0.0
        # What is older was an earlier checker's to announce and to contain.
        self._since = time.time_ns() if monitor.restarts else 0
        if place.is_apart:
            monitor.not_covered(["containment"], "what only a rank on another host finds")

    def identify(self, violation: Violation, finding: Finding) -> None:
        """Gives it the id that every rank comes to for the same fault."""
        if not finding.identifier:
            whose = zlib.crc32("".join(finding.requests[:1]).encode(errors="replace"))
            where = f"{self._place.engine}-{violation.step}"
            violation.id = f"{_PREFIX}{where}-{finding.invariant}-{whose:x}"
            if not violation.ranks and finding.severity != "stall":
                violation.ranks = [self._place.rank]
        if earlier := self._known.get(violation.id):
            violation.ranks = sorted({*violation.ranks, *earlier.ranks})
        self._remember(violation)

    def leaves_to_first(self, violation: Violation) -> bool:
        return not self._announces and violation.id.startswith(_PREFIX)

    def as_kept(self, violation: Violation) -> Violation:
        """What another rank makes of its finding must not stand over the first rank's record."""
        if self._announces:
            return violation
        changes = {"revision": 0, "action": "reported", "action_detail": "", "tokens_escaped": 0}
        counting = violation.severity == "corruption"
        return msgspec.structs.replace(violation, **changes, counting=counting)

    def failed(self, identifier: str, names: list[str]) -> None:
        """Adds the action to another rank's violation, where the ledger had no part in it."""
        if names and (violation := self._known.get(identifier)):
            violation.action, violation.action_detail = "failed", f"failed {quoted(names)}"
            violation.revision += 1
            self._monitor.keep(violation)

    def poll(self) -> None:
        """A violation waits one period, in which this rank may come to the same by itself."""
        if self._place.leads and time.monotonic() > self._due:
            self._due = time.monotonic() + _PERIOD_SECONDS
            waiting = self._read
            try:
                self._read = self._tail.news()
            except OSError as error:  # this rank's own checks go on
                self._due = math.inf
                self._monitor.broke("the look at the other ranks", error, ["containment"])
            for each in waiting:
                is_new = not each.revision and each.time > self._since
                if is_new and each.engine == self._place.engine:
                    self._hear(each)

    def _hear(self, theirs: Violation) -> None:
        if theirs.id.startswith(_PREFIX):  # any other was announced by its own rank
            if ours := self._known.get(theirs.id):
                if not {*theirs.ranks} <= {*ours.ranks}:
                    ours.ranks = sorted({*ours.ranks, *theirs.ranks})
                    ours.revision += 1
                    self._monitor.keep(ours)
                return
            self._remember(theirs)
            self._monitor.announce(theirs)
        if theirs.severity == "corruption":
            self.heard.append(_as_finding(theirs))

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
