"""Knows which rules a process is meant to run, and notices one that does not."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from infersan.events import WorkerSchedule
from infersan.records import Duty
from infersan.trace.duties import DECODED, WORKED, neglected
from infersan.trace.writer import BaseWriter

if TYPE_CHECKING:
    from infersan.checker.monitor import Monitor

_PERIOD_SECONDS = 0.5
_MOST_COUNTED = 256  # more than any duty waits for
# Whether a hook is being bypassed. None while it is too early to tell.
Witness = Callable[[], bool | None]


class Duties:
    """Looks from a thread of its own and at shutdown, so that a step pays nothing."""

    def __init__(self, monitor: "Monitor") -> None:
        self.declared: list[Duty] = []
        self._monitor = monitor
        self._witnesses: list[tuple[Witness, list[str], str]] = []
        self._open: list[Duty] = []
        self._lock = threading.RLock()
        self._is_looking = False

    @property
    def rules(self) -> set[str]:
        return {duty.invariant for duty in self.declared}

    def declare(self, duties: Iterable[Duty]) -> None:
        for duty in duties:
            self.declared.append(duty)
            self._monitor.keep(duty)
            if duty.occasion:
                with self._lock:
                    self._open.append(duty)
                    self._start()

    def witness(self, rules: Iterable[str], reason: str, is_bypassed: Witness) -> None:
        """For a hook that would itself count its occasions: the engine's own count must tell."""
        with self._lock:
            self._witnesses.append((is_bypassed, list(rules), reason))
            self._start()

    def audit(self, writer: BaseWriter, excused: Collection[str]) -> None:
        with self._lock:
            counters = writer.counters()
            gaps = neglected(self._open, counters, excused)
            self._open = [d for d in self._open if counters.get(d.occasion, 0) < d.least]
            answers = [(_ask(entry[0]), entry) for entry in self._witnesses]
            self._witnesses = [entry for answer, entry in answers if answer is None]
        if gaps:
            self._monitor.missed([gap.invariant for gap in gaps], gaps[0].reason)
        for _, rules, reason in (entry for answer, entry in answers if answer):
            self._monitor.missed([rule for rule in rules if rule not in excused], reason)

    def _start(self) -> None:
        if not self._is_looking:
            self._is_looking = True
            threading.Thread(target=self._run, name="infersan-duties", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            if not self._monitor.audit():
                return
            with self._lock:
                self._is_looking = bool(self._open or self._witnesses)
                if not self._is_looking:
                    return


class Occasions:
    """Counts a worker's first steps, apart from the hooks that are to check them."""

    def __init__(self, writer: BaseWriter) -> None:
        self.are_wanted = True
        self._counts, self._left = writer.counts, _MOST_COUNTED
        self._worked, self._decoded = writer.counter(WORKED), writer.counter(DECODED)

    def count(self, orders: WorkerSchedule) -> None:
        tokens, rows = sum(orders.counts.values()), len(orders.counts)
        self._counts[self._worked] += tokens > 0
        if not orders.new_requests and 0 < tokens == rows + sum(map(len, orders.drafts.values())):
            self._counts[self._decoded] += 1
            self._left -= 1
            self.are_wanted = self._left > 0


def _ask(is_bypassed: Witness) -> bool | None:
    try:
        return is_bypassed()
    except ReferenceError:  # the engine is gone
        return False
