"""A thread that looks at a scheduler from outside, so that it works while the engine is stuck."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from infersan.events import Pending, Poll
from infersan.events.process import PROCESS, Beat, Gone
from infersan.instrument.collectives import stacks
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder

_CENSUSES_PER_LIMIT = 8


class Flight(NamedTuple):
    """All but `tokens` are as in `Poll`."""

    dispatched: int
    ended: int
    worked: int
    names: dict[str, str]
    tokens: int  # of the last step
    has_turned: bool = False


class Queues(Protocol):
    """A scheduler, as seen from another thread. Raises ReferenceError once it is gone."""

    thread: int
    workers: list[int]  # the ids of processes that are ranks of its model

    def flight(self) -> Flight: ...

    def inside_step(self) -> bool: ...

    def has_work(self) -> bool: ...

    def has_room(self, tokens: int) -> bool: ...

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
        before, channel = time.monotonic(), self._link.channel
        while not self._stopped.wait(self._period):
            now = time.monotonic()
            # A process that was suspended, this thread with it, has not been stuck all that time.
            elapsed, before = min(now - before, 4 * self._period), now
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
        flight, is_inside = queues.flight(), queues.inside_step()
        poll = Poll(
            elapsed=elapsed,
            limit=self._limit,
            dispatched=flight.dispatched,
            ended=flight.ended,
            worked=flight.worked,
            in_flight=flight.names,
            inside_step=is_inside,
            has_room=queues.has_room(flight.tokens),
            has_turned=flight.has_turned,
        )
        steps, self._steps = self._steps, flight[:2]
        is_stuck = is_inside and steps == self._steps and not flight.has_turned
        self._stuck_for = self._stuck_for + elapsed if is_stuck else 0.0
        self._since_census += elapsed
        if self._stuck_for >= self._limit / 2:
            own = stacks.sample_stack(queues.thread)
            poll.is_excused, poll.places = bool(own.excuse), [f"stack: {' < '.join(own.stack)}"]
            poll.workers, poll.census = queues.workers, None if flight.names else queues.census()
        elif self._since_census >= self._limit / _CENSUSES_PER_LIMIT:
            self._since_census, poll.census = 0.0, queues.census()
        self._beat(min(poll.worked, poll.ended), bool(flight.names) or queues.has_work())
        self._link.send(poll)
