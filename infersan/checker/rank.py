"""Follows one worker: records what it runs, checks it, and prepares its verdicts."""

import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence

from infersan import ids
from infersan.checker.duties import Occasions
from infersan.checker.monitor import Monitor
from infersan.checker.response import worker_violation_id
from infersan.checker.rules import Rules
from infersan.events import Finding, RankReport, RequestId, StepHeader, WorkerSchedule
from infersan.records import Aside, Forward, RunKind

_STEPS_KEPT = 256
_Past = tuple[int, Sequence[RequestId], Sequence[int]]  # a step, its rows and their starts


class Rank:
    """A worker never acts on a finding: a rank that acted alone would hang the others."""

    def __init__(
        self, monitor: Monitor, rank: int, engine: int, without: Collection[str] = ()
    ) -> None:
        self.kind: RunKind = "warmup"  # of what the model is being run for; the hooks set it
        self._monitor = monitor
        self._without = without
        self._open()
        self.number = rank
        self._engine = engine
        self._stamp: StepHeader | None = None
        self._names: dict[RequestId, str] = {}
        self._named: set[tuple[RequestId, str]] = set()
        self._history: deque[_Past] | None = None
        self._rows: Sequence[RequestId] = ()
        self._finished: deque[tuple[RequestId, str]] = deque(maxlen=4 * _STEPS_KEPT)
        self._late: deque[Finding] = deque(maxlen=_STEPS_KEPT)
        # The first verdict is sent even if empty: it tells the scheduler that we are here.
        self._verdict: RankReport | None = RankReport(rank)

    def _open(self) -> None:
        self._writer = self._monitor.open("worker")
        self._rules = Rules(self._monitor, self._writer, self._without)
        self._occasions = Occasions(self._writer)
        self._slots: dict[tuple[RunKind, str], int] = {}

    def ordered(self, orders: WorkerSchedule) -> None:
        header, rows, starts = orders.header, orders.running, orders.starts
        if self._stamp is None and header.sender.run != self._monitor.run:
            self._monitor.join(header.sender.run)
            self._open()
        self._stamp = header
        if self._occasions.are_wanted:
            self._occasions.count(orders)
        if orders.finished or orders.new_requests or header.names:
            self._turn_over(orders)
            rows = [*rows, *(each.request for each in orders.new_requests)]
            starts = [*starts, *(each.start for each in orders.new_requests)]
        if self._history is not None:
            # Steps share their rows: what is kept this long has left the caches when it is freed.
            if rows != self._rows:
                self._rows = rows
            self._history.append((header.step, self._rows, starts))
        self._rules.check(orders)

    def _turn_over(self, orders: WorkerSchedule) -> None:
        for request in orders.finished:
            name = self._names.pop(request, None)
            if self._history is not None and name:
                if (short := ids.shorten(request)) != request:  # it is kept long after its end
                    self._rename(request, short)
                self._finished.append((short, name))
        if orders.header.names:
            self._names.update(orders.header.names)
        if self._named:
            over = {*orders.finished, *(new_request.request for new_request in orders.new_requests)}
            self._named = {entry for entry in self._named if entry[0] not in over}

    def _rename(self, old: RequestId, new: RequestId) -> None:
        assert self._history is not None
        for index, (step, rows, starts) in enumerate(self._history.copy()):
            if old in rows:
                self._history[index] = step, [new if row == old else row for row in rows], starts

    def keep_history(self) -> None:
        """For the two methods below, which another thread calls about a step that may be over."""
        self._history = deque(maxlen=_STEPS_KEPT)

    def names_in(self, step: int) -> list[str]:
        requests = (request for _, rows, _ in self._since(step)[:1] for request in rows)
        names = dict(self._finished.copy()) | self._names.copy()
        return [names.get(request, request) for request in requests]

    def found_late(self, finding: Finding) -> None:
        """It reaches the scheduler with the next output."""
        finding.starts = self.starts_since(finding.step)
        finding.requests = list(finding.starts)
        if self._stamp and self._stamp.sender.relayed:
            self._late.append(finding)

    @property
    def rules(self) -> list[str]:
        return self._rules.names

    @property
    def has_late_findings(self) -> bool:
        return bool(self._late)

    def starts_since(self, step: int) -> dict[RequestId, int]:
        """Where each request was when it first ran in that step or a later one."""
        starts: dict[RequestId, int] = {}
        for _, rows, theirs in reversed(self._since(step) if step else self._since(0)[-1:]):
            starts.update(zip(rows, theirs, strict=True))
        return starts

    def _since(self, step: int) -> list[_Past]:
        history = self._history.copy() if self._history else ()
        return [past for past in history if past[0] >= step]

    def check(self, event: object, since: int = 0) -> None:
        """Judge something that the live step did. `since` is an earlier step that it may touch."""
        for finding in self._rules.check(event):
            assert self._stamp is not None
            if 0 < since < self._stamp.step and self._stamp.sender.relayed:
                finding.step, finding.ranks = since, [self.number]
                self.found_late(finding)
            elif self._report(finding, self._stamp):
                self._news().findings.append(finding)

    def judge(self, events: Iterable[object], header: StepHeader) -> list[Finding]:
        """For a step that has ended, on any thread. Returns what its verdict is to carry.

        The scheduler records these: only it can tell whether another rule has named the fault.
        """
        findings = [finding for event in events for finding in self._rules.check(event)]
        for finding in findings:
            finding.ranks = [self.number]
            if not header.sender.relayed:
                self._report(finding, header)
        return findings if header.sender.relayed else []

    def ran(
        self,
        path: str,
        rows: int,
        tokens: int,
        padded_rows: int,
        padded_tokens: int,
        key: str = "",
        reason: str = "",
    ) -> None:
        kind, writer = self.kind, self._writer
        slot = self._slots.get((kind, path))
        if slot is None:
            name = f"paths/{path}" if kind == "live" else f"runs/{kind}"
            slot = self._slots[kind, path] = writer.counter(name)
        writer.counts[slot] += 1
        step = self._stamp.step if self._stamp and kind == "live" else 0
        writer.write(
            Forward(self._engine, step, time.time_ns(), self.number, kind,
                    path, rows, tokens, padded_rows, padded_tokens, key, reason)
        )  # fmt: skip

    def ran_aside(self, role: str, replays: int) -> None:
        if self._stamp and self.kind != "capture":
            writer = self._writer
            writer.counts[writer.counter(f"paths/{role}-{'graph' if replays else 'eager'}")] += 1
            step = self._stamp.step
            writer.write(Aside(self._engine, step, time.time_ns(), self.number, role, replays))

    def can_shadow(self, ranks: int) -> None:
        self._news().shadows = ranks

    def loaded_adapter(self, adapter: int, digest: int) -> None:
        self._news().adapters[adapter] = digest

    def take_verdict(self, *, even_empty: bool = False) -> RankReport | None:
        while self._late:
            self._news().findings.append(self._late.popleft())
        verdict, self._verdict = self._news() if even_empty else self._verdict, None
        return verdict

    def _news(self) -> RankReport:
        if self._verdict is None:
            self._verdict = RankReport(self.number)
        return self._verdict

    def _report(self, finding: Finding, header: StepHeader) -> bool:
        """Returns whether the scheduler can be told."""
        finding.ranks = [self.number]
        named = {(request, finding.invariant) for request in finding.requests}
        if named and named <= self._named:
            return header.sender.relayed
        self._named = self._named | named
        finding.recorded = True
        # Written here and now, in case the fault goes on to crash or hang the step.
        identifier = worker_violation_id(header.sender.replica, header.step, finding.invariant)
        names = [self._names.get(request, request) for request in finding.requests]
        violation = self._monitor.violation(
            identifier, header.sender.engine, header.step, finding, names
        )
        if header.sender.relayed:
            self._monitor.keep(violation)
        else:
            self._monitor.announce(violation)
        return header.sender.relayed
