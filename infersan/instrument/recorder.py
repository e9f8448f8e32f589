"""What all hooks of one process share: the settings, and the way to its checker."""

import atexit
import contextlib
import dataclasses
import itertools
import logging
import multiprocessing.util
import os
import pickle
import socket
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import infersan
from infersan import errors
from infersan.dashboards.otel.config import Config
from infersan.events.channel import COUNTERS
from infersan.events.process import (
    PROCESS,
    Broke,
    Bypassed,
    Counter,
    Expected,
    Gaps,
    Start,
    Switch,
    Sync,
)
from infersan.instrument.channel import LATE, Channel, stop
from infersan.records import FixState, Gap
from infersan.settings import Mode, Settings
from infersan.trace import reader
from infersan.trace.journal import Journal

_PATIENCE_SECONDS = 8.0  # at start-up and at shutdown, when alerts may be on their way
# Whether a hook is being bypassed. None while it is too early to tell.
Witness = Callable[[], bool | None]


class Follower(Protocol):
    def follow(self, mode: Mode) -> None: ...


class Recorder:
    """Starts its checker on first use, and again in a forked child."""

    def __init__(
        self, settings: Settings, run: str, engine: dict[str, str], log: logging.Logger
    ) -> None:
        self.settings = settings
        self.run = run
        self.log = log
        self.otel: Config | None = None
        self.doubt = ""  # why the engine must not be made to act, if there is a reason
        self.requests_in_flight: Callable[[], list[str]] = list  # a scheduler's hook sets it
        self._engine = engine
        self._fixes: list[FixState] = []
        self._standing_gaps: list[Gap] = []  # found before the checker began, or before a fork
        self._unhooked: list[Gap] = []  # each is missed if this process is to run its rule
        self._channel: Channel | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close)

    def _reset(self) -> None:
        if self._channel:
            self._channel.abandon()
        self._channel = None
        self._is_closed = self._has_outlived = False
        self.schedulers: set[str] = set()  # the replicas that this process schedules
        self.links: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._sources = itertools.count(PROCESS + 1)
        self._slots: dict[str, int] = {}
        self._gaps: set[tuple[str, str, bool]] = set()
        self._errors: set[tuple[str, str]] = set()
        self._duties: set[str] = set()
        self._witnesses: list[tuple[Witness, list[str], str]] = []
        self._lock = threading.RLock()

    def open(self, role: str) -> "Recorder":
        """The first call gives the process its role."""
        with self._lock:
            if self._channel is None:
                self._role = role
                limit = self.settings.wait_seconds
                channel = Channel(self._start, limit, self.log, self._tick)
                channel.open()
                self._channel = self.channel = channel
                self.counts, self.journal = channel.counts, Journal(channel.journal)
                for state in self._fixes:
                    channel.declare(PROCESS, state)
                for gap in self._standing_gaps:
                    self._note([gap.invariant], gap.reason, missed=gap.missed)
                # A forked child of multiprocessing runs no exit handlers.
                multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        return self

    def _start(self, journal: str, restarts: int, why: str) -> Start:
        info: dict[str, str | int] = {
            **self._engine,
            "role": self._role,
            "mode": self.settings.mode.value,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "infersan": infersan.__version__,
        }
        settings = pickle.dumps((self.settings, self.otel))
        return Start(self.run, info, settings, journal, restarts, why, self.doubt)

    @property
    def is_open(self) -> bool:
        return self._channel is not None

    def declare(self, event: object) -> int:
        """Introduces a scheduler, a worker or a connector. Returns the source of its events."""
        source = next(self._sources)
        self.channel.declare(source, event)
        return source

    def counter(self, name: str) -> int:
        """The slot in `counts` for `name`."""
        with self._lock:
            if name not in self._slots:
                self._slots[name] = slot = min(len(self._slots), COUNTERS - 1)
                self.channel.declare(PROCESS, Counter(slot, name))
            return self._slots[name]

    def add(self, counter: str, number: int = 1) -> None:
        self.open("other").counts[self.counter(counter)] += number

    def fix_state(self, state: FixState) -> None:
        self._fixes.append(state)
        if self._channel:
            self._channel.declare(PROCESS, state)

    def is_fixed(self, name: str) -> bool:
        return {state.name: state.applied for state in self._fixes}.get(name, False)

    def not_covered(self, invariants: Iterable[str], reason: str) -> None:
        """A gap by design, such as a mode that the rules cannot follow. It fails nothing."""
        self._note(invariants, reason, missed=False)

    def missed(self, invariants: Iterable[str], reason: str) -> None:
        """A gap that is a failure: what was meant to run does not. `infersan report` exits with 3,
        and `strict` stops. Like any gap, it is written once this process has a checker."""
        if names := [name for name in invariants if name not in self.settings.skip]:
            self._note(names, reason, missed=True)

    def unhooked(self, invariants: Iterable[str], reason: str) -> None:
        """A hook found nothing to attach to, before it is known which rules will be needed."""
        names = list(invariants)
        self._unhooked += [Gap(name, reason) for name in names]
        self.missed([name for name in names if name in self._duties], reason)
        self.not_covered([name for name in names if name not in self._duties], reason)

    def expect(self, rules: Iterable[str], occasion: str = "", number: int = 0) -> None:
        """This process is meant to run `rules`. With an `occasion`, each must have made a check by
        the time that this counter has grown by `number`, unless a gap is declared for it."""
        names = [rule for rule in rules if rule not in self.settings.skip]
        self._duties.update(names)
        if names:
            self.open("other").channel.declare(PROCESS, Expected(names, occasion, number))
        for gap in self._unhooked:
            if gap.invariant in names:
                self.missed([gap.invariant], gap.reason)

    def witness(self, rules: Iterable[str], reason: str, is_bypassed: Witness) -> None:
        """For a hook that would itself count its occasions: the engine's own count must tell."""
        self._witnesses.append((is_bypassed, list(rules), reason))

    def greet(self, rules: Iterable[str]) -> None:
        """The start-up line, for the rules that will make checks on this server."""
        said = "infersan: %s mode, checking %s; trace in %s"
        folder = self.settings.directory / self.run
        self.log.info(said, self.settings.mode.value, ", ".join(rules) or "nothing", folder)

    def broke(self, where: str, error: Exception, invariants: Iterable[str]) -> None:
        """An error of ours: the caller switches `where` off, and the host carries on."""
        with contextlib.suppress(Exception):  # whatever broke may be what we would tell with
            what = errors.describe(error)
            if (where, what) in self._errors:
                return
            self._errors.add((where, what))
            stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            said = "infersan: %s is switched off after an internal %s\n%s"
            self.log.error(said, where, what, stack)
            self.open("other").channel.declare(PROCESS, Broke(where, what, list(invariants)))
        self._stop_if_strict()

    def sync(self, event: object = None) -> bool:
        """Waits, outside any step, for the checker to catch up. Returns whether it did."""
        if (channel := self._channel) is None or self._is_closed:
            return False
        self._ask_witnesses()
        is_answered = self.ask(PROCESS, event or Sync()) is not LATE
        channel.hear()
        return is_answered

    def ask(self, source: int, event: object) -> object:
        """Outside any step. Returns the checker's answer, or LATE."""
        patience = max(_PATIENCE_SECONDS, self.settings.wait_seconds)
        return self.channel.ask(source, event, patience=patience)

    def flush(self) -> None:
        """Waits, briefly, for logs and alerts on their way. For a process that is about to end."""
        with contextlib.suppress(Exception):  # the engine's own shutdown comes next
            self.sync(Sync("flush"))

    def close(self) -> None:
        """Ends the trace, for a process that is about to end."""
        if self._channel and not self._is_closed:
            with contextlib.suppress(Exception):
                if self.journal.life == "running":
                    self.journal.beat("exited")  # or its peers would take it for dead
                self.sync(Sync("close"))
                self._is_closed = True
                self._channel.close()

    def outlive_children(self, *, is_first: bool) -> None:
        """A container ends with a run's first process, which so waits for the others' checkers.

        Under `strict`, each takes on the run's verdict: a server whose engine core has stopped
        shuts down in order, and would exit with 0."""
        pid, is_strict = os.getpid(), self.settings.mode is Mode.STRICT

        def read(runs: list[reader.Run]) -> None:
            if (folder := self.settings.directory / self.run).is_dir():
                runs += reader.read(folder)

        def at_exit() -> None:
            runs: list[reader.Run] = []
            if os.getpid() == pid and (is_first or is_strict) and not self._has_outlived:
                self._has_outlived = True  # both kinds of exit handler may run
                self.sync()
                files = threading.Thread(target=read, args=[runs], daemon=True)  # they may hang
                files.start()
                files.join(_PATIENCE_SECONDS)
            for run in runs:
                is_sound = all(each.severity == "hazard" for each in run.violations)
                if not (is_sound and run.is_fully_checked):
                    self._stop_if_strict()

        atexit.register(at_exit)
        multiprocessing.util.Finalize(None, at_exit, exitpriority=-1)

    def _note(self, invariants: Iterable[str], reason: str, *, missed: bool) -> None:
        new = [name for name in invariants if (name, reason, missed) not in self._gaps]
        if self._channel is None:
            self._standing_gaps += [Gap(name, reason, missed) for name in new]
        elif new:
            self._gaps.update((name, reason, missed) for name in new)
            self._channel.declare(PROCESS, Gaps(new, reason, missed))
            if missed:
                self._stop_if_strict()

    def switch(self, mode: Mode) -> None:
        """On any thread: each hook reads the mode anew for each step."""
        with self._lock:
            self.settings = dataclasses.replace(self.settings, mode=mode)
            for link in [*self.links]:
                link.follow(mode)
            self.channel.send(PROCESS, Switch(mode.value))

    def _tick(self) -> None:
        self._ask_witnesses()
        for order in self._channel.take(PROCESS) if self._channel else ():
            self.switch(Mode(order.mode) if order.mode else self.settings.mode)

    def _ask_witnesses(self) -> None:
        for entry in self._witnesses.copy():
            is_bypassed, rules, reason = entry
            answer: bool | None = False
            with contextlib.suppress(ReferenceError):  # the engine is gone
                answer = is_bypassed()
            if answer is not None:
                self._witnesses = [other for other in self._witnesses if other is not entry]
            if answer:
                self.channel.declare(PROCESS, Bypassed(rules, reason))

    def _stop_if_strict(self) -> None:
        if self.settings.mode is Mode.STRICT:
            self.close()
            if self._channel:
                self._channel.on_stop()
            stop(self.log)
