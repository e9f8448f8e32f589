"""Tells people about violations, off the engine's thread."""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from infersan.dashboards import webhook
from infersan.dashboards.text import as_json, counted, describe, printable
from infersan.records import Violation

# The allowance is per rule, so that a flood from one cannot hide the first of another.
BURST = 50
REFILL_SECONDS = 10.0
QUEUE_LENGTH = 256
SUMMARY_SECONDS = 30.0


class Announcer:
    """Logs each violation and posts it to `url`, if there is one."""

    def __init__(self, url: str | None, logger: logging.Logger) -> None:
        self._url = url
        self._logger = logger
        self._reset()

    def announce(self, violation: Violation) -> None:
        """Thread-safe, and never waits for the log or the receiver."""
        if self._pid != os.getpid():
            self._reset()
        if not self._allow(violation.invariant):
            self._logs.hold(violation)
            return
        self._logs.put(violation)
        if self._url:
            self._posts.put(violation)

    def flush(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for what was announced to be logged and posted."""
        if self._pid != os.getpid():
            return
        deadline = time.monotonic() + timeout
        self._logs.drain(deadline)
        if waiting := self._posts.drain(deadline):
            self._logger.warning(
                "%s not yet posted to INFERSAN_ALERT_URL", counted(waiting, "alert")
            )

    def _reset(self) -> None:
        """A forked child has its parent's queues and locks, and none of its threads."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._allowances: dict[str, tuple[float, float]] = {}
        self._failure: str | None = None
        # Two threads, so that a slow receiver does not delay the next log line.
        self._logs = _Lane("infersan-log", self._log, self._log_held)
        self._posts = _Lane("infersan-alert", self._post, self._log_unposted)

    def _allow(self, rule: str) -> bool:
        with self._lock:
            now = time.monotonic()
            allowance, then = self._allowances.get(rule, (BURST, now))
            allowance = min(allowance + (now - then) / REFILL_SECONDS, BURST)
            allowed = allowance >= 1
            self._allowances[rule] = (allowance - allowed, now)
            return allowed

    def _log(self, violation: Violation) -> None:
        level = logging.WARNING if violation.severity == "hazard" else logging.ERROR
        self._logger.log(level, "%s", describe(violation))

    def _post(self, violation: Violation) -> None:
        assert self._url
        failure = webhook.post(self._url, as_json(violation))
        if failure and failure == self._failure:
            self._posts.hold(violation)
        elif failure:
            self._logger.warning("could not post an alert to INFERSAN_ALERT_URL: %s", failure)
        self._failure = failure

    def _log_held(self, held: Counter[str]) -> None:
        rules = ", ".join(f"{rule}: {number:,}" for rule, number in held.items())
        self._logger.warning(
            "held back %s from the log and alerts (%s); see `infersan report`",
            counted(held.total(), "more violation"),
            printable(rules),
        )

    def _log_unposted(self, held: Counter[str]) -> None:
        self._logger.warning(
            "could not post %s to INFERSAN_ALERT_URL: %s",
            counted(held.total(), "more alert"),
            self._failure or "the receiver is too slow",
        )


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
                self.hold(violation)
                return
            self._queue.append(violation)
            self._wake()

    def hold(self, violation: Violation) -> None:
        with self._changed:
            if not self._held:
                self._summary_due = time.monotonic() + SUMMARY_SECONDS
                self._wake()
            self._held[violation.invariant] += 1

    def drain(self, deadline: float) -> int:
        """Returns how many violations are still on their way at the deadline."""
        with self._changed:
            while (self._queue or self._held or self._busy) and time.monotonic() < deadline:
                if self._held and self._summary_due and not self._queue:
                    self._summary_due = 0.0
                    self._wake()
                self._changed.wait(deadline - time.monotonic())
            return len(self._queue) + self._busy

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
