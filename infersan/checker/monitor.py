"""What all parts of one checker share: the settings, the trace, and the way to tell someone."""

import contextlib
import copy
import logging
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from infersan import errors, ids
from infersan.catalog import CURES
from infersan.checker.duties import Duties
from infersan.dashboards.alerts.announcer import Announcer
from infersan.events import Finding
from infersan.records import FixState, Gap, InternalError, Record, Victim, Violation
from infersan.settings import Mode, Settings
from infersan.trace import health, journal, reader
from infersan.trace.format import VICTIMS
from infersan.trace.incidents import is_between_ranks
from infersan.trace.process import CAUGHT_UP
from infersan.trace.writer import BaseWriter, NullWriter, Writer

if TYPE_CHECKING:
    from infersan.checker.peer_schedulers import PeerSchedulers
    from infersan.checker.telemetry import Telemetry

_FLUSH_SECONDS = 3.0
_AUDIT_SECONDS = 0.5


class Monitor:
    def __init__(
        self,
        settings: Settings,
        run: str,
        info: Mapping[str, str | int],
        log: logging.Logger,
        restarts: int = 0,
    ) -> None:
        """`info` describes the engine's process, which has had `restarts` checkers before this."""
        self.settings = settings
        self.run = run
        self.log = log
        self.restarts = restarts
        self.now = time.time_ns()  # when the event that is being checked happened
        # Told of each announced violation, on the thread that found it. They must not block.
        self.listeners: list[Callable[[Violation], None]] = []
        self.flushers: list[Callable[[float], None]] = []  # each is given the seconds it may wait
        self.stop: Callable[[], None] = lambda: None  # under `strict`
        self.telemetry: Telemetry | None = None
        self.peers: PeerSchedulers | None = None
        self.duties = Duties(self)
        self._info = dict(info)
        self._announcer = Announcer.from_settings(settings, log)
        self._fixes: list[FixState] = []
        self._gaps: dict[tuple[str, str, bool], None] = {}
        self._errors: set[tuple[str, str]] = set()
        self._is_stopping = False
        self._audited = 0.0
        self._open()

    def _open(self) -> None:
        settings, self._keeps, self._said_deleted = self.settings, True, False
        self._calls = b""
        self.writer: BaseWriter
        try:
            self.writer = Writer(settings.directory, self.run, self._info, settings.max_bytes)
        except OSError as error:
            said = "infersan: checks and alerts are on, but no trace can be kept in %s: %s"
            self.log.warning(said, settings.directory, error)
            self.writer = NullWriter()
            self.writer.leave_sign(settings.directory, self.run)

    def join(self, run: str) -> None:
        """For a worker that was started apart from its scheduler: go on in the scheduler's run."""
        self.writer.close()
        self.run = run
        self._open()
        for record in (*self._fixes, *self.duties.declared, *(Gap(*gap) for gap in self._gaps)):
            self.keep(record)

    def restarted(self, why: str) -> None:
        self.add(health.RESTARTS)
        self.lost(f"it was replaced because {why}")

    def lost(self, how: str) -> None:
        """The run is not fully checked, but even under `strict` the server goes on."""
        gap = "checker", f"{how}, so the requests of that time were not checked", True
        self._gaps[gap] = None  # so that it follows a worker into its scheduler's run
        self.add("missed")
        self.keep(Gap(*gap))

    def add(self, counter: str, number: int = 1) -> None:
        self.writer.counts[self.writer.counter(counter)] += number

    def set(self, counter: str, value: int) -> None:
        self.writer.counts[self.writer.counter(counter)] = value

    def fix_state(self, state: FixState) -> None:
        self._fixes.append(state)
        self.keep(state)
        outcome = "applied" if state.applied else "not applied"
        self.log.info("infersan: fix %s is %s: %s", state.name, outcome, state.reason)

    def is_fixed(self, name: str) -> bool:
        """A fix that is deferred here is for the workers to apply."""
        return {s.name: s.applied or s.is_deferred for s in self._fixes}.get(name, False)

    def not_covered(self, invariants: Iterable[str], reason: str) -> None:
        self.note(invariants, reason, missed=False)

    def missed(self, invariants: Iterable[str], reason: str) -> None:
        self.note(invariants, reason, missed=True)

    def note(self, invariants: Iterable[str], reason: str, *, missed: bool) -> None:
        """A gap. One that is `missed` was meant to be covered, and stops `strict`."""
        if new := [name for name in invariants if (name, reason, missed) not in self._gaps]:
            for name in new:
                self._gaps[name, reason, missed] = None
                self.keep(Gap(name, reason, missed))
            level = logging.WARNING if missed else logging.INFO
            self.log.log(level, "infersan: not covered: %s: %s", ", ".join(new), reason)
            if missed:
                self.add("missed")
                self._stop_if_strict()

    @property
    def excused(self) -> frozenset[str]:
        """The rules that have a gap."""
        return frozenset(name for name, _, _ in self._gaps.copy())

    def tick(self, collectives: memoryview, caught_up: int, *, is_thorough: bool) -> None:
        if is_thorough or time.monotonic() > self._audited + _AUDIT_SECONDS:
            self._audited = time.monotonic()
            self.duties.audit()
            contents = journal.contents(collectives)
            # A heartbeat alone is not worth writing down.
            if contents and (is_thorough or contents[journal.LANES :] != self._calls):
                self._calls = contents[journal.LANES :]
                self.writer.copy_journal(contents)
        elif self._calls:  # a reader must also wait for the next copy of the collectives
            return
        self.set(CAUGHT_UP, caught_up)

    def broke(self, where: str, error: Exception, invariants: Iterable[str]) -> None:
        """An error of the checker's own: the caller switches `where` off, and the rest goes on."""
        what = errors.describe(error)
        if (where, what) not in self._errors:
            stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            said = "infersan: %s is switched off after an internal %s\n%s"
            self.log.error(said, where, what, stack)
            self.switched_off(where, what, invariants)

    def switched_off(self, where: str, what: str, invariants: Iterable[str]) -> None:
        self._errors.add((where, what))
        with contextlib.suppress(Exception):  # whatever broke may be what we would tell with
            self.add("internal_errors")
            self.keep(InternalError(time.time_ns(), where, what))
            self.note(invariants, f"{where} was switched off after an internal error", missed=True)
        self._stop_if_strict()

    def violation(
        self, identifier: str, engine: int, step: int, finding: Finding, names: list[str]
    ) -> Violation:
        """The first revision of the record for a finding."""

        def brief(text: str) -> str:  # where a rule knew only the engine's id
            return ids.shorten_in(text, [*names, *finding.requests])

        fix = CURES.get((finding.invariant, finding.symptom), "")
        violation = Violation(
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
            fix="" if self.is_fixed(fix) else fix,  # then it is another defect
            counting=finding.severity == "corruption",
        )
        if self.peers:
            self.peers.identify(violation, finding)
        return violation

    def list_victim(self, victim: Victim) -> None:
        """Call again with the same object when it has changed."""
        if not victim.number:
            self.add(VICTIMS)
            victim.number = self.writer.counts[self.writer.counter(VICTIMS)]
        self.writer.write(victim)

    def keep(self, record: Record) -> None:
        """A violation's revision may bring the count of tokens that its alert could not give."""
        if self.peers and isinstance(record, Violation):
            self.peers.pass_on(record)  # now, in case the fault goes on to hang the step
            record = self.peers.as_kept(record)
        self._keep(record)
        if isinstance(record, Violation) and record.revision and record.escaped is not None:
            self._tell([self._announcer.conclude], copy.copy(record))

    def _keep(self, record: Record) -> None:
        """If the trace fails, checks, containment, logs and alerts go on without it."""
        try:
            if self._keeps:
                self.writer.keep(record)
                self._mention_deletion(self.writer)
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
        if self.peers and self.peers.pass_on(violation) and not shared:
            self.keep(violation)
            return
        if not shared:
            self.add("violations")
            self.add(f"violations/{violation.invariant}/{violation.severity}")
        if violation.action != "reported":
            self.add(f"actions/{violation.action}")
        if violation.severity == "stall":
            self.set(health.STALL, violation.time)
        self._keep(violation)
        if self.settings.alert_url and violation.severity == "stall":
            self._tell([self._overhear], violation)
        self._tell([self._announcer.announce, *self.listeners], violation)
        if violation.severity != "hazard":
            self._stop_if_strict()

    def _overhear(self, own: Violation) -> None:
        """A rank that hangs is reported by its peers' checkers, and by its scheduler's."""
        with contextlib.suppress(reader.TraceError):
            for run in reader.read(self.settings.directory / self.run, patience=0):
                others = (v for v in run.violations if v.id != own.id and v.time < own.time)
                self._announcer.overhear(v for v in others if is_between_ranks(v))

    def _tell(self, listeners: list[Callable[[Violation], None]], violation: Violation) -> None:
        for tell in listeners:
            try:
                tell(violation)
            except Exception as error:  # it must not cost the checks, or the containment
                self.broke("an announcement", error, [])

    def flush(self) -> None:
        """Waits, briefly, for logs and alerts on their way."""
        try:
            self._mention_deletion(self.writer)
            self.writer.restore()
            for flush in (self._announcer.flush, *self.flushers):
                flush(_FLUSH_SECONDS)
        except Exception as error:
            self.broke("the last flush", error, [])

    def close(self) -> None:
        self.flush()
        self.writer.close()

    def _stop_if_strict(self) -> None:
        if self.settings.mode is Mode.STRICT and not self._is_stopping:
            self._is_stopping = True
            self.stop()
