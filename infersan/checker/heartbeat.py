"""Keeps in a process's counters what tells another process whether it is making progress."""

import time

from infersan.trace import health
from infersan.trace.writer import BaseWriter


class Heartbeat:
    """For a watchdog's thread, so that a step pays nothing for it."""

    def __init__(self, writer: BaseWriter, limit: float, engine: int | None = None) -> None:
        self._counts = writer.counts
        self._slots = {name: writer.counter(name) for name in health.PULSE}
        self._mark = 0
        self._is_rank = engine is None
        if engine is not None:
            self._set(health.ENGINE, engine + 1)
        now = time.time_ns()
        self._offset = now - time.monotonic_ns()
        self._set(health.LIMIT, int(limit * 1e9))
        self._set(health.PROGRESS, now)
        self._set(health.HEARTBEAT, now)

    def beat(self, mark: int, *, busy: bool, is_vain: bool = False) -> None:
        """`mark` changes when work gets done, unless that `is_vain`. `busy`: there is work."""
        now = time.time_ns()
        self._follow_clock(now)
        if mark != self._mark and not is_vain:
            self._mark = mark
            self._set(health.PROGRESS, now)
        if not busy:
            self._set(health.IDLE, now)
        self._set(health.HEARTBEAT, now)

    def stop(self) -> None:
        """Or the silence would be taken for a frozen process."""
        self._set(health.HEARTBEAT, 0)

    def _follow_clock(self, now: int) -> None:
        """The times are compared with each other, so they move along when the clock is set."""
        before, self._offset = self._offset, now - time.monotonic_ns()
        if abs(jump := self._offset - before) > 10**9:
            for name in (health.PROGRESS, health.IDLE, health.STALL):
                if then := self._counts[self._slots[name]]:
                    self._set(name, max(1, min(then + jump, now - 1)))

    def _set(self, name: str, value: int) -> None:
        # A process that holds both a rank and a scheduler shows the scheduler's progress.
        if not (self._is_rank and self._counts[self._slots[health.ENGINE]]):
            self._counts[self._slots[name]] = value
