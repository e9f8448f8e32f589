"""Tells people about violations, without making the finder wait."""

import contextlib
import logging
import queue
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from infersan import settings
from infersan.dashboards.alerts import receivers
from infersan.dashboards.alerts.notice import URGENCIES, Notice, Origin
from infersan.dashboards.alerts.poster import Poster, kind_of, remember
from infersan.dashboards.text import conclusion, counted, describe, printable
from infersan.records import Violation
from infersan.trace.incidents import Grouping, Incident

# The allowance is per rule, so that a flood from one cannot hide the first of another.
BURST = 50
REFILL_SECONDS = 10.0
QUEUE_LENGTH = 256
SUMMARY_SECONDS = 30.0
FOLD_SECONDS = 180  # for which an alert stands for other rules, since they may be another fault


class Announcer:
    """Logs each violation and posts it to `url`, if there is one.

    `format` is one of `settings.ALERT_FORMATS`; without it, the URL tells.
    """

    def __init__(
        self,
        url: str | None,
        logger: logging.Logger,
        *,
        format: str | None = None,
        origin: Origin | None = None,
    ) -> None:
        self._url, form = receivers.choose(url or "", format)
        self._origin = origin or Origin()
        self._logger = logger
        self._failure: str | None = None
        self._allowance = _Allowance()
        self._concluded: OrderedDict[Hashable, float] = OrderedDict()
        self._form, self._placing, self._grouping = form, threading.RLock(), Grouping()
        self._alerts: WeakKeyDictionary[Incident, Violation] = WeakKeyDictionary()  # its latest
        self._log = _Log(logger)
        self._poster = Poster(self._url, form, _Allowance().take, self._posted, QUEUE_LENGTH)

    @classmethod
    def from_settings(cls, given: settings.Settings, logger: logging.Logger) -> "Announcer":
        origin = Origin(given.directory, given.runbook_url)
        return cls(given.alert_url, logger, format=given.alert_format, origin=origin)

    @classmethod
    def from_environment(cls, logger: logging.Logger, directory: Path) -> "Announcer":
        """Works with INFERSAN unset. Raises SettingsError for a wrong value."""
        origin = Origin(directory.absolute(), settings.runbook_url())
        return cls(settings.alert_url(), logger, format=settings.alert_format(), origin=origin)

    def announce(self, violation: Violation, host: str | None = None) -> None:
        """Thread-safe, and never waits for the log or the receiver.

        `host` is where the violation happened, if not here.
        """
        if violation.escaped is not None:
            remember(self._concluded, (violation.run, violation.id), 0)
        origin = replace(self._origin, host=host) if host else self._origin
        notice, earlier = self._place(violation, origin)
        level = logging.WARNING if violation.severity == "hazard" else logging.ERROR
        if self._log.has_room and self._allowance.take(kind_of(violation)):
            self._log.put(
                (level, "\n  ".join(filter(None, [describe(violation), notice.relatives])))
            )
        else:
            self._log.hold(violation.invariant)
        if self._url and earlier:
            self._poster.update(earlier)
        elif self._url:
            self._poster.offer(notice)

    def overhear(self, violations: Iterable[Violation]) -> None:
        """For those that other processes have announced, oldest first."""
        for violation in violations:
            self._place(violation, self._origin)

    def _place(self, violation: Violation, origin: Origin) -> tuple[Notice, Notice | None]:
        """Its notice, and the one that stands for it if a person need not be told again."""
        with self._placing:
            incident = self._grouping.place(violation)
            if violation.invariant not in incident.rules:  # one of each, so that it stays small
                incident.add(violation)
            notice = Notice(violation, origin, incident=incident)
            earlier = replace(notice, violation=self._alerts.setdefault(incident, violation))
            is_graver = URGENCIES.index(notice.urgency) > URGENCIES.index(earlier.urgency)
            if is_graver or violation.time > earlier.violation.time + FOLD_SECONDS * 10**9:
                self._alerts[incident] = violation
                return notice, None
        is_other_rule = earlier.violation.invariant != violation.invariant
        is_news = incident.cause.invariant == violation.invariant
        # A program may act on the requests of each violation.
        if self._form.each_request or not is_other_rule:
            return notice, None
        return notice, None if is_news and not self._form.takes_update(earlier) else earlier

    def conclude(self, violation: Violation) -> None:
        """Gives the final count of suspect tokens, unless the alert itself had it."""
        key = violation.run, violation.id
        if violation.severity == "corruption" and key not in self._concluded:
            remember(self._concluded, key, 0)
            if self._log.has_room and self._allowance.take(f"{violation.invariant} count"):
                self._log.put((logging.WARNING, conclusion(violation)))
            if self._url:
                with self._placing:
                    incident = self._grouping.find(violation)
                self._poster.update(Notice(violation, self._origin, incident=incident))

    def flush(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for what was announced to be logged and posted."""
        deadline = time.monotonic() + timeout
        self._log.drain(deadline)
        waiting = self._poster.drain(deadline)
        self._log.drain(deadline)
        if waiting:
            self._logger.warning(
                "%s not yet posted to INFERSAN_ALERT_URL", counted(waiting, "alert")
            )

    def _posted(self, failure: str | None) -> None:
        previous, self._failure = self._failure, failure
        if failure and failure == previous:
            self._log.hold(failure, is_unposted=True)
        elif failure:
            self._logger.warning("could not post an alert to INFERSAN_ALERT_URL: %s", failure)


class _Allowance:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._left: dict[str, tuple[float, float]] = {}

    def take(self, rule: str) -> bool:
        with self._lock:
            now = time.monotonic()
            allowance, then = self._left.get(rule, (BURST, now))
            allowance = min(allowance + (now - then) / REFILL_SECONDS, BURST)
            allowed = allowance >= 1
            self._left[rule] = (allowance - allowed, now)
            return allowed


class _Log:
    """Writes lines from a thread of its own, and sums up those that were held back."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        # A level and a line; an event to set after a summary; or None, which starts the wait.
        self._queue: queue.SimpleQueue[tuple[int, str] | threading.Event | None]
        self._queue = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._rules, self._failures = Counter[str](), Counter[str]()
        self._due: float | None = None
        self._started = False

    @property
    def has_room(self) -> bool:
        return self._queue.qsize() < QUEUE_LENGTH

    def put(self, item: tuple[int, str] | None) -> None:
        self._queue.put(item)
        # Out of threads, or the interpreter is exiting. The trace has the violation anyway.
        with self._lock, contextlib.suppress(RuntimeError):
            if not self._started:
                threading.Thread(target=self._run, name="infersan-log", daemon=True).start()
                self._started = True

    def hold(self, key: str, *, is_unposted: bool = False) -> None:
        with self._lock:
            (self._failures if is_unposted else self._rules)[key] += 1
            if self._due is None:
                self._due = time.monotonic() + SUMMARY_SECONDS
                self.put(None)

    def drain(self, deadline: float) -> None:
        if self._started:
            self._queue.put(done := threading.Event())
            done.wait(deadline - time.monotonic())

    def _run(self) -> None:
        while True:
            try:
                item = self._queue.get(timeout=self._due and max(self._due - time.monotonic(), 0))
            except queue.Empty:
                item = threading.Event()
            with contextlib.suppress(Exception):  # a broken log handler must not end the thread
                if isinstance(item, tuple):
                    self._logger.log(item[0], "%s", item[1])
                elif item:
                    self._summarize()
            if isinstance(item, threading.Event):
                item.set()

    def _summarize(self) -> None:
        with self._lock:
            rules, failures = self._rules, self._failures
            self._rules, self._failures, self._due = Counter(), Counter(), None
        if rules:
            self._logger.warning(
                "held back %s from the log (%s); see `infersan report`",
                counted(rules.total(), "more violation"),
                printable(", ".join(f"{rule}: {number:,}" for rule, number in rules.items())),
            )
        for reason, number in failures.items():
            more = counted(number, "more alert")
            self._logger.warning("could not post %s to INFERSAN_ALERT_URL: %s", more, reason)
