"""A thread that looks at a scheduler from outside, so that it works while the engine is stuck."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from infersan.events import Pending, Poll
from infersan.events.process import PROCESS, Beat, Gone
from infersan.instrument.collectives import stacks
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder

_CENSUSES_PER_LIMIT = 8


def every(period: float, stopped: threading.Event) -> Iterator[float]:
    """Yields the seconds that each wait took. A process that was suspended, the calling thread with
    it, has not been stuck all that time."""
    before = time.monotonic()
    while not stopped.wait(period):
        now = time.monotonic()
        yield min(now - before, 4 * period)
        before = now


class Queues(Protocol):
    """A scheduler, as seen from another thread. Raises ReferenceError once it is gone."""

    thread: int
    workers: list[int]  # the ids of processes that are ranks of its model

    def poll(self, elapsed: float, limit: float) -> Poll: ...

    def has_work(self) -> bool: ...

    def census(self) -> Sequence[Pending]: ...


class Watchdog:
    def __init__(self, recorder: Recorder, link: SchedulerLink, queues: Queues) -> None:
        self.sources = [link.source]  # which end with the scheduler
        self._recorder, self._link, self._queues = recorder, link, queues
        self._limit = recorder.settings.stall_seconds
        self._period = min(1.0, max(0.02, self._limit / 16))
        self._stopped = threading.Event()
        self._steps, self._stuck_for, self._since_census = (0, 0), 0.0, 0.0
        self._beat(0)
        threading.Thread(target=self._run, name="infersan-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self, mark: int | None, busy: bool = False) -> None:
        self._link.channel.send(PROCESS, Beat(self._link.identity.engine, mark, busy))

    def _run(self) -> None:
        channel = self._link.channel
        for elapsed in every(self._period, self._stopped):
            try:
                self._poll(elapsed)
            except ReferenceError:
                channel.forget(self.sources)
                channel.send(PROCESS, Gone(self.sources))
                break
            except Exception as error:
                self._recorder.broke("the watchdog", error, ["step.progress"])
                break
        self._beat(None)

    def _poll(self, elapsed: float) -> None:
        queues = self._queues
        poll = queues.poll(elapsed, self._limit)
        steps, self._steps = self._steps, (poll.dispatched, poll.ended)
        is_stuck = poll.inside_step and steps == self._steps and not poll.has_turned
        self._stuck_for = self._stuck_for + elapsed if is_stuck else 0.0
        self._since_census += elapsed
        if self._stuck_for >= self._limit / 2:
            own = stacks.sample_stack(queues.thread)
            poll.is_excused, poll.places = bool(own.excuse), [f"stack: {' < '.join(own.stack)}"]
            poll.workers, poll.census = queues.workers, None if poll.in_flight else queues.census()
        elif self._since_census >= self._limit / _CENSUSES_PER_LIMIT:
            self._since_census, poll.census = 0.0, queues.census()
        self._beat(min(poll.worked, poll.ended), bool(poll.in_flight) or queues.has_work())
        self._link.send(poll)
