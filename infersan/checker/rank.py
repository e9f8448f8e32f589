"""Follows one worker: records what it runs, checks it, and passes its findings to the scheduler."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from infersan import ids
from infersan.checker import workers
from infersan.checker.monitor import Monitor
from infersan.checker.response import worker_violation_id
from infersan.checker.rules import Rules
from infersan.checker.sightings import Sightings
from infersan.events import (
    Finding,
    Gate,
    Prepared,
    Ran,
    RanAside,
    Relayed,
    RequestId,
    StepHeader,
    WorkerSchedule,
)
from infersan.events.channel import CALM
from infersan.events.content import Mismatch
from infersan.events.device import Sighting
from infersan.events.graphs import Moved
from infersan.events.process import Found, NewWorker
from infersan.records import Aside, Forward, RunKind, Violation
from infersan.trace.duties import DECODED, WORKED

if TYPE_CHECKING:
    from infersan.checker.scheduler import Scheduler

_STEPS_KEPT = 256
_UNCLAIMED_SECONDS = 5.0
_Past = tuple[int, Sequence[RequestId], Sequence[int]]  # a step, its rows and their starts


class Rank:
    """A worker never acts on a finding: a rank that acted alone would hang the others."""

    urgency = CALM

    def __init__(
        self,
        monitor: Monitor,
        new: NewWorker,
        mail: Callable[[list[Finding]], None],
        scheduler_of: "Callable[[str], Scheduler | None]",
    ) -> None:
        """`mail` hands findings to the worker, for a scheduler in another process."""
        self.number = new.rank
        self._monitor, self._new = monitor, new
        self._mail, self._scheduler_of = mail, scheduler_of
        self._open()
        self._header: StepHeader | None = None
        self._names: dict[RequestId, str] = {}
        self._named: set[tuple[RequestId, str]] = set()
        self._history: deque[_Past] = deque(maxlen=_STEPS_KEPT)
        self._finished: deque[tuple[RequestId, str]] = deque(maxlen=4 * _STEPS_KEPT)
        self._last_found: set[str] = set()
        self._unclaimed: list[tuple[float, Violation]] = []  # mailed, and on no output yet

    def _open(self) -> None:
        self._writer = writer = self._monitor.writer
        self._rules = Rules(self._monitor, writer, self._new.without)
        self._sightings = Sightings(self._rules)
        self._worked, self._decoded = writer.counter(WORKED), writer.counter(DECODED)
        self._slots: dict[tuple[RunKind, str], int] = {}

    @property
    def rules(self) -> list[str]:
        return self._rules.names

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        return {
            WorkerSchedule: self.ordered,
            Ran: self._ran,
            Prepared: self._prepared,
            RanAside: self._ran_aside,
            Moved: lambda moved: self.otherwise(moved, moved.since),
            Gate: lambda _: None,
            Relayed: self._relayed,
            Found: self._found,
            Mismatch: self._mismatch,
            **dict.fromkeys(get_args(Sighting), self._seen),
        }

    def ordered(self, schedule: WorkerSchedule) -> None:
        header, rows, starts = schedule.header, schedule.running, schedule.starts
        if self._header is None:
            self._scheduler_of(header.sender.replica)
            if header.sender.run != self._monitor.run:
                self._monitor.join(header.sender.run)
                self._open()
        self._header = header
        self._count(schedule)
        if schedule.finished or schedule.new_requests or header.names:
            self._turn_over(schedule)
            rows = [*rows, *(each.request for each in schedule.new_requests)]
            starts = [*starts, *(each.start for each in schedule.new_requests)]
        if self._history and rows == self._history[-1][1]:
            rows = self._history[-1][1]  # one copy of the ids
        self._history.append((header.step, rows, starts))
        self._rules.check(schedule)

    def _count(self, schedule: WorkerSchedule) -> None:
        """The occasions for a check, apart from the hooks that are to make it."""
        tokens, drafts = sum(schedule.counts.values()), sum(map(len, schedule.drafts.values()))
        is_decode = not schedule.new_requests and 0 < tokens == len(schedule.counts) + drafts
        self._writer.counts[self._worked] += tokens > 0
        self._writer.counts[self._decoded] += is_decode

    def _turn_over(self, schedule: WorkerSchedule) -> None:
        for request in schedule.finished:
            if name := self._names.pop(request, None):
                if (short := ids.shorten(request)) != request:  # it is kept long after its end
                    self._rename(request, short)
                self._finished.append((short, name))
        if schedule.header.names:
            self._names.update(schedule.header.names)
        if self._named:
            over = {*schedule.finished, *(each.request for each in schedule.new_requests)}
            self._named = {entry for entry in self._named if entry[0] not in over}

    def _rename(self, old: RequestId, new: RequestId) -> None:
        for index, (step, rows, starts) in enumerate(self._history.copy()):
            if old in rows:
                self._history[index] = step, [new if row == old else row for row in rows], starts

    def starts_since(self, step: int) -> dict[RequestId, int]:
        """Where each request was when it first ran in that step or a later one."""
        starts: dict[RequestId, int] = {}
        for _, rows, theirs in reversed(self._since(step) if step else self._since(0)[-1:]):
            starts.update(zip(rows, theirs, strict=True))
        return starts

    def _since(self, step: int) -> list[_Past]:
        return [past for past in self._history if past[0] >= step]

    def otherwise(self, event: object, since: int = 0) -> None:
        """Judges something that the live step did. `since` is an earlier step that it may touch."""
        header = self._header
        for finding in self._rules.check(event) if header else ():
            assert header is not None
            finding.ranks = [self.number]
            if 0 < since < header.step and header.sender.relayed:
                finding.step, finding.through = since, header.step
                self._found_late(finding)
            else:
                finding.step = header.step
                self._report(finding, header)

    def _seen(self, sighting: Sighting) -> None:
        """Only where the scheduler cannot be told, since it would judge this better."""
        for finding in self._sightings.judge([sighting], self.number) if self._header else ():
            assert self._header is not None
            finding.step = sighting.look.step
            self._report(finding, self._header)

    def _mismatch(self, seen: Mismatch) -> None:
        """Only where the scheduler cannot be told, whose ledger knows what was to be written."""
        if self._header is None:
            return
        sender, seen.ranks = self._header.sender, [self.number]
        for finding in self._rules.check(seen) if seen.flaw in ("changed", "restored") else ():
            identifier = worker_violation_id(sender.replica, seen.step, finding.invariant)
            names = [reader.name for reader in seen.readers]
            violation = self._monitor.violation(identifier, sender.engine, 0, finding, names)
            violation.counting = any(reader.is_running for reader in seen.readers)
            violation.tokens_escaped = sum(
                reader.tokens_from(min(reader.starts.values())) for reader in seen.readers
            )
            self._monitor.announce(violation, shared=True)

    def _found(self, found: Found) -> None:
        finding = found.finding
        requests = [r for _, rows, _ in self._since(finding.step)[:1] for r in rows]
        known = dict(self._finished) | self._names
        names = [known.get(request, request) for request in requests] if finding.step else []
        if found.announce == "for new requests":  # a rank may go on being wrong
            is_repeat, self._last_found = bool(names) and {*names} <= self._last_found, {*names}
            found.announce, finding.recorded = "" if is_repeat else "always", not is_repeat
        workers.announce(self._monitor, found, names)
        if found.contain:
            self._found_late(finding)

    def _found_late(self, finding: Finding) -> None:
        finding.starts = self.starts_since(finding.step)
        finding.requests = list(finding.starts)
        if self._header and self._header.sender.relayed:
            self._pass_on(finding, self._header)

    def _report(self, finding: Finding, header: StepHeader) -> None:
        sender, violation = header.sender, None
        named = {(request, finding.invariant) for request in finding.requests}
        if not (named and named <= self._named):
            self._named |= named
            finding.recorded = True
            # Written here and now, in case the fault goes on to crash or hang the step.
            identifier = worker_violation_id(sender.replica, finding.step, finding.invariant)
            names = [self._names.get(request, request) for request in finding.requests]
            violation = self._monitor.violation(identifier, sender.engine, 0, finding, names)
            (self._monitor.keep if sender.relayed else self._monitor.announce)(violation)
        if sender.relayed and self._pass_on(finding, header) and violation:
            self._unclaimed.append((time.monotonic(), violation))

    def _pass_on(self, finding: Finding, header: StepHeader) -> bool:
        """Returns whether it has yet to be taken."""
        if scheduler := self._scheduler_of(header.sender.replica):
            scheduler.replica.hear(finding)
        else:
            self._mail([finding])
        return scheduler is None

    def _relayed(self, taken: Relayed) -> None:
        self._unclaimed = [
            (when, v) for when, v in self._unclaimed if (v.invariant, v.step) not in taken.findings
        ]

    def tick(self) -> None:
        if self._unclaimed and time.monotonic() > self._unclaimed[0][0] + _UNCLAIMED_SECONDS:
            self.end()

    def end(self) -> None:
        """No output may come to carry a finding: its step was the last, or has hung or crashed."""
        while self._unclaimed:
            self._monitor.announce(self._unclaimed.pop(0)[1], shared=True)

    def _prepared(self, batch: Prepared) -> None:
        if batch.ran:
            self._ran(batch.ran)
        self.otherwise(batch)

    def _ran(self, ran: Ran) -> None:
        kind, path, writer = ran.kind, ran.path, self._writer
        slot = self._slots.get((kind, path))
        if slot is None:
            name = f"paths/{path}" if kind == "live" else f"runs/{kind}"
            slot = self._slots[kind, path] = writer.counter(name)
        writer.counts[slot] += 1
        step = self._header.step if self._header and kind == "live" else 0
        writer.write(
            Forward(self._new.engine, step, self._monitor.now, self.number, kind, path,
                    ran.rows, ran.tokens, ran.padded_rows, ran.padded_tokens, ran.key, ran.reason)
        )  # fmt: skip

    def _ran_aside(self, ran: RanAside) -> None:
        if self._header:
            self._monitor.add(f"paths/{ran.role}-{'graph' if ran.replays else 'eager'}")
            when = self._header.step, self._monitor.now
            self._writer.write(Aside(self._new.engine, *when, self.number, ran.role, ran.replays))
