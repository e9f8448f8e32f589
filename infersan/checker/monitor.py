"""What all hooks of one process share: settings, the trace, and the way to tell someone."""

import atexit
import contextlib
import copy
import logging
import multiprocessing.util
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable

import infersan
from infersan import errors, ids
from infersan.checker.duties import Duties
from infersan.dashboards.alerts.announcer import Announcer
from infersan.events import Finding
from infersan.records import Duty, FixState, Gap, InternalError, Record, Violation
from infersan.settings import Mode, Settings
from infersan.trace import health, reader, remains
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
        self._unhooked: list[Gap] = []  # each is missed if this process is to run its rule
        self.requests_in_flight: Callable[[], list[str]] = list  # a scheduler's hook sets it
        # Told of each announced violation, on the thread that found it. They must not block.
        self.listeners: list[Callable[[Violation], None]] = []
        self.flushers: list[Callable[[float], None]] = []  # each is given the seconds it may wait
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close)

    def _reset(self) -> None:
        self._forget()
        self.duties = Duties(self)
        self._closes_at_end = False
        self._stopping = threading.RLock()
        self._is_stopping = False

    def _forget(self) -> None:
        self._writer: BaseWriter | None = None
        self._gaps: set[tuple[str, str, bool]] = set()
        self._errors: set[tuple[str, str]] = set()
        self._keeps = True
        self._said_deleted = False

    def open(self, role: str) -> BaseWriter:
        if self._writer is None:
            self._writer = self._create_writer(role)
            for state in self._fixes:
                self._keep_fix(state)
            for duty in self.duties.declared:
                self.keep(duty)
            for gap in self._standing_gaps:
                self._note([gap.invariant], gap.reason, missed=gap.missed)
            if not self._closes_at_end:  # a forked child of multiprocessing runs no exit handlers
                self._closes_at_end = True
                multiprocessing.util.Finalize(None, self.close, exitpriority=0)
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
        """A fix that is deferred here is for the workers to apply."""
        return {s.name: s.applied or s.is_deferred for s in self._fixes}.get(name, False)

    def _keep_fix(self, state: FixState) -> None:
        self.keep(state)
        outcome = "applied" if state.applied else "not applied"
        self.log.info("infersan: fix %s is %s: %s", state.name, outcome, state.reason)

    def not_covered(self, invariants: Iterable[str], reason: str) -> None:
        """A gap by design, such as a mode that the rules cannot follow. It fails nothing."""
        self._note(invariants, reason, missed=False)

    def missed(self, invariants: Iterable[str], reason: str) -> None:
        """A gap that is a failure: what was meant to run does not. `infersan report` exits with 3,
        and `strict` stops. Like any gap, it is written once this process has a trace."""
        if names := [name for name in invariants if name not in self.settings.skip]:
            self._note(names, reason, missed=True)

    def unhooked(self, invariants: Iterable[str], reason: str) -> None:
        """A hook found nothing to attach to, before it is known which rules will be needed."""
        names = list(invariants)
        self._unhooked += [Gap(name, reason) for name in names]
        self.missed([name for name in names if name in self.duties.rules], reason)
        self.not_covered([name for name in names if name not in self.duties.rules], reason)

    def expect(self, rules: Iterable[str], occasion: str = "", number: int = 0) -> None:
        """This process is meant to run `rules`. With an `occasion`, each must have made a check by
        the time that this counter has grown by `number`, unless a gap is declared for it."""
        names = [rule for rule in rules if rule not in self.settings.skip]
        least = self.open("other").counters().get(occasion, 0) + number
        self.duties.declare(Duty(name, occasion, least) for name in names)
        for gap in self._unhooked:
            if gap.invariant in names:
                self.missed([gap.invariant], gap.reason)

    def greet(self, rules: Iterable[str]) -> None:
        """The start-up line, for the rules that will make checks on this server."""
        said = "infersan: %s mode, checking %s; trace in %s"
        folder = self.settings.directory / self.run
        self.log.info(said, self.settings.mode.value, ", ".join(rules) or "nothing", folder)

    def audit(self) -> bool:
        """Looks for rules that should have made a check by now. Returns whether it could."""
        try:
            if writer := self._writer:
                self.duties.audit(writer, {name for name, _, _ in self._gaps.copy()})
        except Exception as error:
            self.broke("the look at idle rules", error, [])
            return False
        return True

    def _note(self, invariants: Iterable[str], reason: str, *, missed: bool) -> None:
        new = [name for name in invariants if (name, reason, missed) not in self._gaps]
        if self._writer is None:
            self._standing_gaps += [Gap(name, reason, missed) for name in new]
        elif new:
            for name in new:
                self._gaps.add((name, reason, missed))
                self.keep(Gap(name, reason, missed))
            level = logging.WARNING if missed else logging.INFO
            self.log.log(level, "infersan: not covered: %s: %s", ", ".join(new), reason)
            if missed:
                self.add("missed")
                self._stop_if_strict()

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
            self._note(invariants, f"{where} was switched off after an internal error", missed=True)
        self._stop_if_strict()

    def violation(
        self, identifier: str, engine: int, step: int, finding: Finding, names: list[str]
    ) -> Violation:
        """The first revision of the record for a finding."""

        def brief(text: str) -> str:  # where a rule knew only the engine's id
            return ids.shorten_in(text, [*names, *finding.requests])

        return Violation(
            id=identifier,
            revision=0,
            time=time.time_ns(),
            invariant=finding.invariant,
            severity=finding.severity,
            run=self.run,
            engine=engine,
            step=finding.step or step,
            requests=list(dict.fromkeys(map(ids.shorten, names))),
            ranks=finding.ranks,
            message=brief(finding.message),
            expected=brief(finding.expected),
            actual=brief(finding.actual),
            details=[*map(brief, finding.details)],
            fix="" if self.is_fixed(finding.fix) else finding.fix,  # then it is another defect
            counting=finding.severity == "corruption",
        )

    def keep(self, record: Record) -> None:
        """A violation's revision may bring the count of tokens that its alert could not give."""
        self._keep(record)
        if isinstance(record, Violation) and record.revision and record.escaped is not None:
            self._tell([self._announcer.conclude], copy.copy(record))

    def _keep(self, record: Record) -> None:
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
        self._keep(violation)
        self._tell([self._announcer.announce, *self.listeners], violation)
        if violation.severity != "hazard":
            self._stop_if_strict()

    def _tell(self, listeners: list[Callable[[Violation], None]], violation: Violation) -> None:
        for tell in listeners:
            try:
                tell(violation)
            except Exception as error:  # it must not cost the checks, or the containment
                self.broke("an announcement", error, [])

    def flush(self) -> None:
        """Wait, briefly, for logs and alerts on their way. For a process that is about to end."""
        self.audit()
        try:
            if self._writer is not None:
                self._mention_deletion(self._writer)
                self._writer.restore()
            for flush in (self._announcer.flush, *self.flushers):
                flush(_FLUSH_SECONDS)
        except Exception as error:  # the engine's own shutdown comes next
            self.broke("the last flush", error, [])

    def outlive_children(self, *, is_first: bool) -> None:
        """As it exits, a run's first process closes the traces of those that were killed.

        Under `strict`, each takes on the run's verdict: a server whose engine core has stopped
        shuts down in order, and would exit with 0."""
        pid = os.getpid()

        def at_exit() -> None:
            folder = self.settings.directory / self.run
            if os.getpid() != pid or not folder.is_dir():
                return
            if is_first:
                remains.close_all(folder)
            for run in reader.read(folder) if self.settings.mode is Mode.STRICT else ():
                is_sound = all(each.severity == "hazard" for each in run.violations)
                if not (is_sound and run.is_fully_checked):
                    self._stop_if_strict()

        atexit.register(at_exit)
        multiprocessing.util.Finalize(None, at_exit, exitpriority=-1)

    def _stop_if_strict(self) -> None:
        if self.settings.mode is not Mode.STRICT:
            return
        with self._stopping:
            if self._is_stopping:  # closing has itself run into something
                return
            self._is_stopping = True
            # An exception would be caught by the engine, and cannot reach a thread that is stuck.
            try:
                self.close()
                self.log.error("infersan: stopping, because INFERSAN=strict")
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
            finally:
                os._exit(STRICT_EXIT_CODE)

    def close(self) -> None:
        """Ends the trace, for a process that is about to end."""
        self.flush()
        if self._writer is not None:
            self._writer.close()
