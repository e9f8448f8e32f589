"""What all hooks of one process share: settings, the trace, and the way to tell someone."""

import atexit
import contextlib
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

import infersan
from infersan import errors
from infersan.dashboards.alerts import Announcer
from infersan.events import Finding
from infersan.records import FixState, Gap, InternalError, Record, Violation
from infersan.settings import Mode, Settings
from infersan.trace import health, reader
from infersan.trace.writer import BaseWriter, NullWriter, Writer

STRICT_EXIT_CODE = 1
_FLUSH_SECONDS = 3.0


class Monitor:
    """Opens its trace on first use, and again in a forked child."""

    def __init__(
        self, settings: Settings, run: str, engine: dict[str, str], log: logging.Logger
    ) -> None:
        self.settings = settings
        self.run = run
        self.log = log
        self._engine = engine
        self._announcer = Announcer.from_settings(settings, log)
        self._fixes: list[FixState] = []
        self._standing_gaps: list[Gap] = []  # found before the trace was opened, or before a fork
        self.requests_in_flight: Callable[[], list[str]] = list  # a scheduler's hook sets it
        # Told of each announced violation, on the thread that found it. They must not block.
        self.listeners: list[Callable[[Violation], None]] = []
        self.flushers: list[Callable[[float], None]] = []  # each is given the seconds it may wait
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._close)

    def _forget(self) -> None:
        self._writer: BaseWriter | None = None
        self._gaps: set[tuple[str, str]] = set()
        self._errors: set[tuple[str, str]] = set()
        self._keeps = True
        self._said_deleted = False

    def open(self, role: str) -> BaseWriter:
        if self._writer is None:
            self._writer = self._create_writer(role)
            for state in self._fixes:
                self._keep_fix(state)
            for gap in self._standing_gaps:
                self.not_covered([gap.invariant], gap.reason)
        return self._writer

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def join(self, run: str) -> None:
        """For a worker that was started apart from its scheduler: go on in the scheduler's run."""
        if self._writer is not None:
            self._writer.journal.beat("retired")  # its peers would go on reading the old file
            self._writer.close()
        self._standing_gaps += [Gap(*gap) for gap in self._gaps]
        self.run = run
        self._forget()

    def _create_writer(self, role: str) -> BaseWriter:
        settings = self.settings
        info: dict[str, str | int] = {
            **self._engine,
            "role": role,
            "mode": settings.mode.value,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "infersan": infersan.__version__,
        }
        try:
            return Writer(settings.directory, self.run, info, settings.max_bytes)
        except OSError as error:
            self.log.warning(
                "infersan: checks and alerts are on, but no trace can be kept in %s: %s",
                settings.directory,
                error,
            )
            writer = NullWriter()
            writer.leave_sign(settings.directory, self.run)
            return writer

    def add(self, counter: str) -> None:
        writer = self.open("other")
        writer.counts[writer.counter(counter)] += 1

    def fix_state(self, state: FixState) -> None:
        self._fixes.append(state)
        if self._writer is not None:
            self._keep_fix(state)

    def is_fixed(self, name: str) -> bool:
        return {state.name: state.applied for state in self._fixes}.get(name, False)

    def _keep_fix(self, state: FixState) -> None:
        self.keep(state)
        outcome = "applied" if state.applied else "not applied"
        self.log.info("infersan: fix %s is %s: %s", state.name, outcome, state.reason)

    def not_covered(self, invariants: Iterable[str], reason: str) -> None:
        new = [name for name in invariants if (name, reason) not in self._gaps]
        if self._writer is None:
            self._standing_gaps += [Gap(name, reason) for name in new]
        elif new:
            for name in new:
                self._gaps.add((name, reason))
                self.keep(Gap(name, reason))
            self.log.info("infersan: not covered: %s: %s", ", ".join(new), reason)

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
            self.add("internal_errors")
            self.keep(InternalError(time.time_ns(), where, what))
            self.not_covered(invariants, f"{where} was switched off after an internal error")

    def violation(
        self, identifier: str, engine: int, step: int, finding: Finding, names: list[str]
    ) -> Violation:
        """The first revision of the record for a finding."""
        return Violation(
            id=identifier,
            revision=0,
            time=time.time_ns(),
            invariant=finding.invariant,
            severity=finding.severity,
            run=self.run,
            engine=engine,
            step=finding.step or step,
            requests=list(dict.fromkeys(names)),
            ranks=finding.ranks,
            message=finding.message,
            expected=finding.expected,
            actual=finding.actual,
            details=finding.details,
            fix="" if self.is_fixed(finding.fix) else finding.fix,  # then it is another defect
        )

    def keep(self, record: Record) -> None:
        """If the trace fails, checks, containment, logs and alerts go on without it."""
        writer = self.open("other")
        try:
            if self._keeps:
                writer.keep(record)
                self._mention_deletion(writer)
        except Exception as error:
            self._keeps = False
            self.broke("the keeping of findings in the trace", error, [])

    def _mention_deletion(self, writer: BaseWriter) -> None:
        if not self._said_deleted and writer.is_deleted:
            self._said_deleted = True
            self.log.warning(
                "infersan: the trace in %s was deleted; checks and alerts go on, "
                "and a copy is put back if there are violations",
                self.settings.directory / self.run,
            )

    def announce(self, violation: Violation, *, shared: bool = False) -> None:
        """Record, log and post a violation. Under `strict`, a serious one ends the process.

        `shared`: another host may announce it too, so readers count it by its id.
        """
        if not shared:
            self.add("violations")
            self.add(f"violations/{violation.invariant}/{violation.severity}")
        if violation.action != "reported":
            self.add(f"actions/{violation.action}")
        if violation.severity == "stall":
            writer = self.open("other")
            writer.counts[writer.counter(health.STALL)] = violation.time
        self.keep(violation)
        for tell in (self._announcer.announce, *self.listeners):
            try:
                tell(violation)
            except Exception as error:  # it must not cost the checks, or the containment
                self.broke("an announcement", error, [])
        if self.settings.mode is Mode.STRICT and violation.severity != "hazard":
            self._stop()

    def flush(self) -> None:
        """Wait, briefly, for logs and alerts on their way. For a process that is about to end."""
        try:
            if self._writer is not None:
                self._mention_deletion(self._writer)
                self._writer.restore()
            for flush in (self._announcer.flush, *self.flushers):
                flush(_FLUSH_SECONDS)
        except Exception as error:  # the engine's own shutdown comes next
            self.broke("the last flush", error, [])

    def fail_at_exit_if_stopped(self) -> None:
        """Under `strict`, for the run's first process: a server whose engine core has stopped
        shuts down in order, and would exit with 0."""
        pid = os.getpid()

        def check() -> None:
            folder = self.settings.directory / self.run
            if os.getpid() == pid and folder.is_dir():
                runs = reader.read(folder)
                if any(v.severity != "hazard" for run in runs for v in run.violations):
                    self._stop()

        atexit.register(check)

    def _stop(self) -> NoReturn:
        # An exception would be caught by the engine, and cannot reach a thread that is stuck.
        self._close()
        self.log.error("infersan: stopping, because INFERSAN=strict")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(STRICT_EXIT_CODE)

    def _close(self) -> None:
        self.flush()
        if self._writer is not None:
            self._writer.close()
