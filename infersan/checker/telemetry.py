"""Hands steps and violations to OpenTelemetry.

Only for a process of infersan's own that does not fork: it takes over the OTEL_* variables and the
SDK's loggers.
"""

import contextlib
import fcntl
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from infersan import errors
from infersan.checker.monitor import Monitor
from infersan.dashboards.metrics import series
from infersan.dashboards.otel.config import Config
from infersan.dashboards.otel.warnings import Warnings
from infersan.records import Violation
from infersan.trace.follower import Follower

if TYPE_CHECKING:
    from infersan.dashboards.otel.meters import Meters
    from infersan.dashboards.otel.spans import Spans

QUEUE_LENGTH = 4096
_TICK_SECONDS = 1.0


class Telemetry:
    """Makes no thread and loads no SDK before `start`."""

    def __init__(self, monitor: Monitor, config: Config, service: str) -> None:
        self.config = config
        self.steps: deque[tuple[int, int, dict[str, Any]]] = deque(maxlen=QUEUE_LENGTH)
        # Each gives the traceparent headers that it knows of, by the clients' request ids.
        self.parents: list[Callable[[Collection[str]], dict[str, str]]] = []
        self._monitor, self._service = monitor, service
        self._warnings = Warnings(monitor.log)
        self._on, self._offers_metrics = False, True  # of the host's checkers, one exports them
        self._spans: Spans | None = None
        self._meters: Meters | None = None
        self._flushes: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._last_flush: threading.Event | None = None
        self._claim: int | None = None
        self._follower: Follower | None = None  # while this process exports the host's metrics
        monitor.flushers.append(self.flush)
        if config.traces:
            monitor.listeners.append(self._hear)

    def start(self) -> None:
        try:
            self._load()
        except Exception as error:  # the SDK's text may quote a variable
            self._warnings.say(
                f"OpenTelemetry is off: its SDK did not start ({errors.describe(error)}); "
                "install infersan's otel extra, and check the OTEL_* variables"
            )

    def flush(self, timeout: float) -> None:
        """A shutdown flushes several times, and waits only once for a collector that is slow."""
        if self._on and (self._last_flush is None or self._last_flush.is_set()):
            self._last_flush = done = threading.Event()
            self._flushes.put(done)
            if not done.wait(timeout):
                self._warnings.say("the OpenTelemetry collector is too slow; not all was sent")

    def _load(self) -> None:
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            del os.environ[name]
        os.environ.update(self.config.variables)
        self._warnings.take_over()
        from infersan.dashboards.otel import exporters, meters, spans

        resource = exporters.resource(self._service)
        self._spans = spans.Spans(self.config.traces, resource)
        self._meters = meters.Meters(self.config.metrics, resource, self._sample)
        self._on = True
        threading.Thread(target=self._run, name="infersan-otel", daemon=True).start()

    def _broke(self, error: Exception) -> None:
        self._on = self._offers_metrics = False
        self._resign()
        self._monitor.broke("the OpenTelemetry export", error, [])

    def _hear(self, violation: Violation) -> None:
        if self._on and self._spans:
            names = set(violation.requests)
            parents = {k: v for source in self.parents for k, v in source(names).items()}
            self._spans.violation(violation, parents)

    def _run(self) -> None:
        """The SDK's flush takes as long as the collector does, so it has this thread."""
        while self._on and self._spans and self._meters:
            done = None
            with contextlib.suppress(queue.Empty):
                done = self._flushes.get(timeout=_TICK_SECONDS if self.config.traces else None)
            try:
                for _ in range(len(self.steps)):
                    self._spans.step(*self.steps.popleft())
                if done:
                    self._spans.flush()
                    self._meters.flush()
                    done.set()
            except Exception as error:
                self._broke(error)

    def _sample(self) -> Mapping[str, list[series.Sample]]:
        try:
            if self._offers_metrics:
                self._stand_for_election()
            return series.sample(follower) if (follower := self._follower) else {}
        except Exception as error:
            self._broke(error)
            return {}

    def _stand_for_election(self) -> None:
        """Whoever locks the run's folder exports for the host. If it dies, another takes over."""
        folder = self._monitor.settings.directory / self._monitor.run
        if self._follower and self._follower.root == folder:
            return
        self._resign()  # a worker that was started apart has joined its scheduler's run
        try:
            self._claim = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # with no locks here, twice is better than never
            if self._claim is None or isinstance(error, BlockingIOError):
                return
        self._follower = Follower(folder, past=True)

    def _resign(self) -> None:
        self._follower = None
        claim, self._claim = self._claim, None
        if claim is not None:
            os.close(claim)
