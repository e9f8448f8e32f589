"""Time that passed on the wall clock and not for this process: a pause, or a jump of the clock.

A server on the same machine has missed it too, so its silence in that time means nothing.
"""

import os
import threading
import time
from collections import deque

_TICK_SECONDS = 0.25
_LEAST = 10**9  # nanoseconds between two ticks that make a pause


class Pauses:
    def __init__(self) -> None:
        self._pid = self._ticked = 0
        self._spans: deque[tuple[int, int]] = deque(maxlen=1024)
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Starts a thread, once in each process."""
        if self._pid != os.getpid():
            self._pid, self._ticked, self._lock = os.getpid(), time.time_ns(), threading.Lock()
            threading.Thread(target=self._run, name="infersan-pauses", daemon=True).start()

    def awake_since(self, moment: int) -> float:
        """For how many seconds this process has been running since then."""
        now = self._tick()  # the caller may have woken before the thread
        spans = self._spans.copy()
        paused = sum(max(0, min(end, now) - max(start, moment)) for start, end in spans)
        return max(0, now - moment - paused) / 1e9

    def _tick(self) -> int:
        if self._pid != os.getpid():
            return time.time_ns()
        with self._lock:
            before, self._ticked = self._ticked, time.time_ns()
            if self._ticked - before > _LEAST:
                self._spans.append((before, self._ticked))
            elif self._ticked < before:  # the clock will pass through those times again
                self._spans.clear()
            return self._ticked

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._tick()


PAUSES = Pauses()
