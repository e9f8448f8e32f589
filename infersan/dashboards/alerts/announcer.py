"""Tells people about violations, off the engine's thread."""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

from infersan import settings
from infersan.dashboards.alerts import receivers
from infersan.dashboards.alerts.notice import Notice, Origin
from infersan.dashboards.alerts.poster import Poster, kind_of, remember
from infersan.dashboards.text import as_json, conclusion, counted, describe, printable
from infersan.records import Violation

# The allowance is per rule, so that a flood from one cannot hide the first of another.
BURST = 50
REFILL_SECONDS = 10.0
QUEUE_LENGTH = 256
SUMMARY_SECONDS = 30.0


class Announcer:
    """Logs each violation and posts it to `url`, if there is one.

    `format` is one of `settings.ALERT_FORMATS`; without it, the URL tells. Without an `origin`,
    plain JSON holds only the violation's own fields, and a count if others were held back.
    """

    def __init__(
        self,
        url: str | None,
        logger: logging.Logger,
        *,
        format: str | None = None,
        origin: Origin | None = None,
    ) -> None:
        self._url, self._form = receivers.choose(url or "", format)
        if origin is None and self._form is receivers.JSON:
            self._form = replace(self._form, body=_bare)
        self._origin = origin or Origin()
        self._logger = logger
        self._reset()

    @classmethod
    def from_settings(cls, given: settings.Settings, logger: logging.Logger) -> "Announcer":
        origin = Origin(given.directory, given.runbook_url)
        return cls(given.alert_url, logger, format=given.alert_format, origin=origin)

    @classmethod
    def from_environment(cls, logger: logging.Logger, directory: Path | None = None) -> "Announcer":
        """Works with INFERSAN unset. Raises SettingsError for a wrong value.

        `directory` is the trace folder that alerts name, if that is not INFERSAN_DIR.
        """
        folder = directory.absolute() if directory else settings.directory()
        origin = Origin(folder, settings.runbook_url())
        return cls(settings.alert_url(), logger, format=settings.alert_format(), origin=origin)

    def announce(self, violation: Violation, host: str | None = None) -> None:
        """Thread-safe, and never waits for the log or the receiver.

        `host` is where the violation happened, if not here.
        """
        if self._pid != os.getpid():
            self._reset()
        if violation.escaped is not None:
            remember(self._concluded, (violation.run, violation.id), 0)
        if self._log_allowance.take(kind_of(violation)):
            self._logs.put(violation)
        else:
            self._logs.hold(violation.invariant)
        if self._url:
            origin = replace(self._origin, host=host) if host else self._origin
            self._poster.offer(Notice(violation, origin))

    def conclude(self, violation: Violation) -> None:
        """Gives the final count of suspect tokens, unless the alert itself had it."""
        if self._pid != os.getpid():
            self._reset()
        key = violation.run, violation.id
        if violation.severity == "corruption" and key not in self._concluded:
            remember(self._concluded, key, 0)
            if self._count_allowance.take(violation.invariant):
                self._counts.put(violation)
            if self._url:
                self._poster.update(Notice(violation, self._origin))

    def flush(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for what was announced to be logged and posted."""
        if self._pid != os.getpid():
            return
        deadline = time.monotonic() + timeout
        self._logs.drain(deadline)
        self._counts.drain(deadline)
        waiting = self._poster.drain(deadline)
        self._failures.drain(deadline)
        if waiting:
            self._logger.warning(
                "%s not yet posted to INFERSAN_ALERT_URL", counted(waiting, "alert")
            )

    def _reset(self) -> None:
        """A forked child has its parent's queues and locks, and none of its threads."""
        self._pid = os.getpid()
        self._failure: str | None = None
        self._reason = ""
        self._log_allowance, self._count_allowance = _Allowance(), _Allowance()
        self._concluded: OrderedDict[Hashable, float] = OrderedDict()
        # Threads of their own, so that a slow receiver does not delay the next log line.
        self._logs = _Lane("infersan-log", self._log, self._log_held)
        self._counts = _Lane("infersan-counts", self._log_count, lambda _: None)
        self._failures = _Lane("infersan-unposted", self._log, self._log_unposted)
        self._poster = Poster(self._url, self._form, _Allowance().take, self._posted, QUEUE_LENGTH)

    def _log(self, violation: Violation) -> None:
        level = logging.WARNING if violation.severity == "hazard" else logging.ERROR
        self._logger.log(level, "%s", describe(violation))

    def _log_count(self, violation: Violation) -> None:
        self._logger.warning("%s", conclusion(violation))

    def _posted(self, notice: Notice, failure: str | None) -> None:
        previous, self._failure, self._reason = self._failure, failure, failure or self._reason
        if failure and failure == previous:
            self._failures.hold(notice.violation.invariant)
        elif failure:
            self._logger.warning("could not post an alert to INFERSAN_ALERT_URL: %s", failure)

    def _log_held(self, held: Counter[str]) -> None:
        rules = ", ".join(f"{rule}: {number:,}" for rule, number in held.items())
        self._logger.warning(
            "held back %s from the log (%s); see `infersan report`",
            counted(held.total(), "more violation"),
            printable(rules),
        )

    def _log_unposted(self, held: Counter[str]) -> None:
        self._logger.warning(
            "could not post %s to INFERSAN_ALERT_URL: %s",
            counted(held.total(), "more alert"),
            self._reason,
        )


def _bare(notice: Notice) -> dict[str, object]:
    ours = {"held_back": notice.held_back, "update": notice.is_update}
    return as_json(notice.violation) | {name: value for name, value in ours.items() if value}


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


class _Lane:
    """A bounded queue with its own thread, which also sums up what did not get through."""

    def __init__(
        self,
        name: str,
        deliver: Callable[[Violation], None],
        summarize: Callable[[Counter[str]], None],
    ) -> None:
        self._name = name
        self._deliver = deliver
        self._summarize = summarize
        self._changed = threading.Condition()
        self._queue: deque[Violation] = deque()
        self._held: Counter[str] = Counter()
        self._summary_due = 0.0
        self._busy = False
        self._started = False

    def put(self, violation: Violation) -> None:
        with self._changed:
            if len(self._queue) >= QUEUE_LENGTH:
                self.hold(violation.invariant)
                return
            self._queue.append(violation)
            self._wake()

    def hold(self, rule: str) -> None:
        with self._changed:
            if not self._held:
                self._summary_due = time.monotonic() + SUMMARY_SECONDS
                self._wake()
            self._held[rule] += 1

    def drain(self, deadline: float) -> None:
        with self._changed:
            while (self._queue or self._held or self._busy) and time.monotonic() < deadline:
                if self._held and self._summary_due and not self._queue:
                    self._summary_due = 0.0
                    self._wake()
                self._changed.wait(deadline - time.monotonic())

    def _wake(self) -> None:
        if not self._started:
            # Out of threads, or the interpreter is exiting. The trace has the violation anyway.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._started = True
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            work = self._next()
            with contextlib.suppress(Exception):  # a broken log handler must not end the lane
                if isinstance(work, Violation):
                    self._deliver(work)
                else:
                    self._summarize(work)

    def _next(self) -> Violation | Counter[str]:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            while True:
                wait = self._summary_due - time.monotonic() if self._held else None
                if wait is not None and wait <= 0:
                    self._busy = True
                    held, self._held = self._held, Counter()
                    return held
                if self._queue:
                    self._busy = True
                    return self._queue.popleft()
                self._changed.wait(wait)
