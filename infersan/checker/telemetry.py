"""Hands a process's steps and violations to OpenTelemetry, on a thread of its own."""

import concurrent.futures.thread  # noqa: F401  (so that its exit handler runs after ours)
import contextlib
import fcntl
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from infersan import errors
from infersan.checker.monitor import Monitor
from infersan.dashboards.metrics import series
from infersan.dashboards.otel import quiet
from infersan.dashboards.otel.config import Config
from infersan.records import Violation
from infersan.trace.follower import Follower

if TYPE_CHECKING:
    from infersan.dashboards.otel.meters import Meters
    from infersan.dashboards.otel.spans import Spans

QUEUE_LENGTH = 4096
_TICK_SECONDS = 0.25
_LOAD_SECONDS = 3.0
_WHERE = "the OpenTelemetry export"


class Telemetry:
    """Makes no thread and loads no SDK before `start`, and starts afresh in a forked child."""

    def __init__(self, monitor: Monitor, config: Config, service: str) -> None:
        self.config = config
        self._monitor = monitor
        self._service = service
        self._complaints = quiet.Complaints(monitor.log)
        self._claim: int | None = None
        self._follower: Follower | None = None  # while this process exports the host's metrics
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        monitor.flushers.append(self.flush)
        # The SDK cannot start as late as `atexit`, and a short program may not have started it.
        with contextlib.suppress(AttributeError, RuntimeError):
            threading._register_atexit(self._finish_loading)  # type: ignore[attr-defined]
        if config.traces:
            monitor.listeners.append(self._hear)

    def _forget(self) -> None:
        self._resign()
        self._on = True
        self._unstarted = threading.Lock()
        self._wake = threading.Event()
        self._offers_metrics = False
        self._flushes: deque[threading.Event] = deque()
        self._late_flush: threading.Event | None = None
        self._violations: deque[tuple[Violation, dict[str, str]]] = deque()
        self._spans: Spans | None = None
        self._meters: Meters | None = None
        self.steps: deque[tuple[int, int, dict[str, Any]]] = deque(maxlen=QUEUE_LENGTH)
        # Each gives the traceparent headers that it knows of, by the clients' request ids.
        self.parents: list[Callable[[Collection[str]], dict[str, str]]] = []

    def start(self, *, offers_metrics: bool = False) -> None:
        """Call once the process has forked its workers. Of those on a host that offer to export
        the metrics, one does."""
        self._offers_metrics |= offers_metrics and bool(self.config.metrics)
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name="infersan-otel", daemon=True).start()

    def flush(self, timeout: float) -> None:
        """A shutdown flushes several times, and waits only once for a collector that is slow."""
        is_behind = self._late_flush and not self._late_flush.is_set()
        if self._on and self._unstarted.locked() and not is_behind:
            done = threading.Event()
            self._flushes.append(done)
            self._wake.set()
            if self._on and not done.wait(timeout):
                self._late_flush = done
                self._complaints.say("the OpenTelemetry collector is too slow; not all was sent")

    def _finish_loading(self) -> None:
        if not (self._spans or self._meters):
            self.flush(_LOAD_SECONDS)

    def broke(self, error: Exception) -> None:
        self._on = False
        self._monitor.broke(_WHERE, error, [])

    def _hear(self, violation: Violation) -> None:
        if not self._on or len(self._violations) >= QUEUE_LENGTH:
            return
        try:
            names = set(violation.requests)
            parents = {k: v for source in self.parents for k, v in source(names).items()}
            self._violations.append((violation, parents))
            self.start()
            self._wake.set()
        except Exception as error:
            self.broke(error)

    def _run(self) -> None:
        try:
            while self._on:
                self._wake.wait(_TICK_SECONDS)
                self._wake.clear()
                flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
                try:
                    with quiet.silenced():
                        self._work(flushes=bool(flushes))
                finally:
                    for done in flushes:
                        done.set()
        except Exception as error:
            self.broke(error)
        self._resign()
        for done in self._flushes.copy():
            done.set()

    def _work(self, *, flushes: bool) -> None:
        if self._offers_metrics:
            self._stand_for_election()
        wants_spans = not self._spans and bool(self.config.traces) and self._monitor.is_open
        wants_meters = not self._meters and self._follower is not None
        if wants_spans or wants_meters:
            self._load(wants_spans, wants_meters)
        if spans := self._spans:
            for _ in range(len(self._violations)):
                spans.violation(*self._violations.popleft())
            for _ in range(len(self.steps)):
                spans.step(*self.steps.popleft())
            if flushes:
                spans.flush()
        if flushes and self._meters:
            self._meters.flush()

    def _load(self, wants_spans: bool, wants_meters: bool) -> None:
        try:
            with quiet.silenced() as held:
                from infersan.dashboards.otel import exporters, meters, spans

                shared = self.config, exporters.resource(self._service), self._complaints
                if wants_spans:
                    self._spans = spans.Spans(*shared)
                if wants_meters:
                    self._meters = meters.Meters(*shared, self._sample)
            self._complaints.of_settings(held)
        except Exception as error:  # the SDK raises for some wrong values, and may quote them
            self._on = False
            self._complaints.say(
                f"OpenTelemetry is off: its SDK did not start ({errors.describe(error)}); "
                "check the OTEL_* variables and the SDK's version"
            )

    def _stand_for_election(self) -> None:
        """Whoever locks the run's folder exports for the host. If it dies, another takes over."""
        folder = self._monitor.settings.directory / self._monitor.run
        if self._follower and self._follower.root == folder:
            return
        self._resign()  # a worker that was started apart has joined its scheduler's run
        if not self._monitor.is_open:
            return
        try:
            self._claim = os.open(folder, os.O_RDONLY)
        except OSError:
            return  # there is no trace to read
        with contextlib.suppress(OSError):  # with no locks here, twice is better than never
            try:
                fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._resign()
                return
        self._follower = Follower(folder, past=True)

    def _resign(self) -> None:
        self._follower = None
        claim, self._claim = self._claim, None
        if claim is not None:
            os.close(claim)

    def _sample(self) -> Mapping[str, list[series.Sample]]:
        try:
            return series.sample(follower) if (follower := self._follower) else {}
        except Exception as error:
            self.broke(error)
            return {}
