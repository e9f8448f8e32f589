"""A thread that looks at a scheduler from outside, so that it works while the engine is stuck."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from infersan.checker.distributed import stacks
from infersan.checker.distributed import workers as crew
from infersan.checker.heartbeat import Heartbeat
from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.events import Pending, Poll


class Flight(NamedTuple):
    """The first three are as in `Poll`."""

    dispatched: int
    ended: int
    worked: int
    names: dict[str, str]  # by request: the rows of the oldest step that has not ended
    tokens: int  # of the last step
    has_turned: bool = False


class Queues(Protocol):
    """A scheduler, as seen from another thread. Raises ReferenceError once it is gone."""

    thread: int
    workers: list[int]  # the ids of processes that are ranks of its model

    def inside_step(self) -> bool: ...

    def has_work(self) -> bool: ...

    def has_room(self, tokens: int) -> bool: ...

    def census(self) -> Sequence[Pending]: ...


class Watchdog:
    def __init__(
        self,
        monitor: Monitor,
        replica: Replica,
        queues: Queues,
        flight: Callable[[], Flight] | None = None,
    ) -> None:
        """`flight` is for an engine whose ledger learns of a step only once it has ended."""
        self._flight = flight or self._by_the_ledger
        self._monitor = monitor
        self._replica = replica
        self._queues = queues
        self._limit = monitor.settings.stall_seconds
        self._period = min(1.0, max(0.02, self._limit / 16))
        self._stopped = threading.Event()
        self._names: dict[str, str] = {}
        self._pulse = Heartbeat(monitor.open("engine core"), self._limit, replica.engine)
        threading.Thread(target=self._run, name="infersan-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        before = time.monotonic()
        while not self._stopped.wait(self._period):
            now = time.monotonic()
            # A process that was suspended, this thread with it, has not been stuck all that time.
            elapsed, before = min(now - before, 4 * self._period), now
            try:
                self._poll(elapsed)
            except ReferenceError:
                break
            except Exception as error:
                self._monitor.broke("the watchdog", error, ["step.progress"])
                break
        self._pulse.stop()

    def _by_the_ledger(self) -> Flight:
        replica = self._replica
        dispatched, in_flight = replica.ledger.step, replica.ledger.in_flight.copy()
        ended = in_flight[0].step - 1 if in_flight else dispatched
        names = {row.request: row.name for row in in_flight[0].rows.sequences} if in_flight else {}
        tokens = sum(replica.last.counts) if replica.last else 0
        return Flight(dispatched, ended, replica.recorder.worked, names, tokens)

    def _poll(self, elapsed: float) -> None:
        self._replica.response.incidents.flush()
        flight = self._flight()
        self._names = flight.names
        poll = Poll(
            elapsed=elapsed,
            limit=self._limit,
            dispatched=flight.dispatched,
            ended=flight.ended,
            worked=flight.worked,
            in_flight=list(flight.names),
            inside_step=self._queues.inside_step(),
            has_room=self._queues.has_room(flight.tokens),
            census=self._census,
            inspect=self._inspect,
            has_turned=flight.has_turned,
        )
        is_busy = bool(flight.names) or self._queues.has_work()
        self._pulse.beat(min(poll.worked, poll.ended), busy=is_busy)
        for finding in self._replica.rules.check(poll):
            names = [self._names[request] for request in finding.requests]
            self._replica.response.announce(finding, flight.dispatched, names)

    def _inspect(self) -> tuple[bool, list[str]]:
        own = stacks.sample_stack(self._queues.thread)
        is_excused, places = crew.look(self._monitor, self._queues.workers)
        return is_excused or bool(own.excuse), places or [f"stack: {' < '.join(own.stack)}"]

    def _census(self) -> Sequence[Pending]:
        census = self._queues.census()
        self._names.update((pending.request, pending.name) for pending in census)
        return census
