"""For an engine whose ranks each have a scheduler, and so each come to their own findings.

A replica's first rank speaks for all. The others write their violations to their traces, where it
reads them, so that no collective is added.
"""

import threading
import time
import zlib
from collections import OrderedDict, deque
from typing import Any, cast

import msgspec

from infersan.checker.monitor import Monitor
from infersan.events import Finding, process
from infersan.invariants.rule import quoted
from infersan.records import Violation
from infersan.trace.tail import Tail

_PERIOD_SECONDS = 0.05
_REMEMBERED = 4096
_PREFIX = "ranks-"


class PeerSchedulers:
    def __init__(self, monitor: Monitor, place: process.PeerSchedulers) -> None:
        engine, rank, leads, is_apart = place.engine, place.rank, place.leads, place.is_apart
        self.heard: deque[Finding] = deque(maxlen=_REMEMBERED)  # corruption, for the scheduler
        self.monitor = cast(Monitor, _Speaker(monitor, self))  # for this rank's books to use
        self._real = monitor
        self._prefix = f"{_PREFIX}{engine}-"
        self._engine, self._rank = engine, rank
        self._speaks = leads or is_apart
        self._own: OrderedDict[str, Violation] = OrderedDict()
        self._lock = threading.Lock()
        if is_apart:
            monitor.not_covered(["containment"], "what only a rank on another host finds")
        if leads:
            threading.Thread(target=self._follow, name="infersan-ranks", daemon=True).start()

    def violation(
        self, identifier: str, engine: int, step: int, finding: Finding, names: list[str]
    ) -> Violation:
        """With an id that every rank comes to for the same fault."""
        whose = zlib.crc32("".join(finding.requests[:1]).encode(errors="replace"))
        common = f"{self._prefix}{finding.step or step}-{finding.invariant}-{whose:x}"
        violation = self._real.violation(finding.identifier or common, engine, step, finding, names)
        if not violation.ranks and finding.severity != "stall":
            violation.ranks = [self._rank]
        with self._lock:
            if earlier := self._own.get(violation.id):
                violation.ranks = sorted({*violation.ranks, *earlier.ranks})
            self._remember(violation)
        return violation

    def keep(self, violation: Violation) -> None:
        """What a rank that does not speak makes of its finding must not stand over the first's."""
        self._real.keep(violation if self._speaks else _first_revision(violation))

    def announce(self, violation: Violation, *, shared: bool = False) -> None:
        if self._speaks or not violation.id.startswith(self._prefix):
            self._real.announce(violation, shared=shared)
        else:
            self.keep(violation)

    def failed(self, identifier: str, names: list[str]) -> None:
        """Adds the action to another rank's violation, where the books had no part in it."""
        if names and (violation := self._own.get(identifier)):
            violation.action, violation.action_detail = "failed", f"failed {quoted(names)}"
            violation.revision += 1
            self._real.keep(violation)

    def _remember(self, violation: Violation) -> None:
        self._own[violation.id] = violation
        if len(self._own) > _REMEMBERED:
            self._own.popitem(last=False)

    def _follow(self) -> None:
        monitor = self._real
        tail = Tail(monitor.settings.directory / monitor.run)
        try:
            while True:
                news = tail.news()
                time.sleep(_PERIOD_SECONDS)  # in which this rank may come to the same by itself
                for violation in news:
                    if violation.revision or violation.engine != self._engine:
                        continue
                    if violation.id.startswith(_PREFIX):
                        self._hear(violation)
                    elif violation.severity == "corruption":  # its own rank has announced it
                        self.heard.append(_as_finding(violation))
        except Exception as error:
            monitor.broke("the look at the other ranks", error, ["containment"])

    def _hear(self, theirs: Violation) -> None:
        with self._lock:
            ours = self._own.get(theirs.id)
            if ours is None:
                self._remember(theirs)
        if ours is None:
            self._real.announce(theirs)
            if theirs.severity == "corruption":
                self.heard.append(_as_finding(theirs))
        elif not {*theirs.ranks} <= {*ours.ranks}:
            ours.ranks = sorted({*ours.ranks, *theirs.ranks})
            ours.revision += 1
            self._real.keep(ours)


class _Speaker:
    """The monitor, with its violations passed through `PeerSchedulers`."""

    def __init__(self, monitor: Monitor, siblings: PeerSchedulers) -> None:
        self._monitor = monitor
        self.violation, self.keep = siblings.violation, siblings.keep
        self.announce = siblings.announce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._monitor, name)


def _first_revision(violation: Violation) -> Violation:
    changes = {"revision": 0, "action": "reported", "action_detail": "", "tokens_escaped": 0}
    return msgspec.structs.replace(
        violation, **changes, counting=violation.severity == "corruption"
    )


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
