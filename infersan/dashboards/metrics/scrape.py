"""A run's metrics for an API server, which a folder that hangs must not hold up."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infersan.dashboards.metrics.prometheus import TraceCollector
from infersan.dashboards.metrics.series import Sample, sample
from infersan.trace.follower import Follower

PATIENCE_SECONDS = 1.0


class RunCollector(TraceCollector):
    """Reads the traces on another thread, one read at a time, and else gives the last values.

    The patience is counted from the start of a read, so a read that hangs delays only the scrapes
    of its first second. `guard` calls a function, and gives None if that raises.
    """

    def __init__(self, folder: Path, guard: Callable[..., Any], log: logging.Logger) -> None:
        super().__init__(lambda: guard(self._latest))
        self._follower, self._guard, self._log = Follower(folder, past=True), guard, log
        self._lock = threading.Lock()
        self._reader = threading.Thread()
        self._deadline = 0.0
        self._samples: dict[str, list[Sample]] | None = None
        self._is_late = False

    def _latest(self) -> dict[str, list[Sample]] | None:
        with self._lock:
            if not self._reader.is_alive():
                self._deadline = time.monotonic() + PATIENCE_SECONDS
                self._reader = threading.Thread(None, self._read, "infersan-metrics", daemon=True)
                self._reader.start()
            reader, deadline = self._reader, self._deadline
        # vLLM answers `/metrics` on a worker thread, but `/metrics/` on its event loop.
        if asyncio._get_running_loop() is None:
            reader.join(deadline - time.monotonic())
            was_late, self._is_late = self._is_late, reader.is_alive()
            if self._is_late and not was_late:
                said = "infersan: reading %s is slow or hangs, so /metrics shows the last values"
                self._log.warning(said, self._follower.root)
        return self._samples

    def _read(self) -> None:
        self._samples = self._guard(sample, self._follower)
