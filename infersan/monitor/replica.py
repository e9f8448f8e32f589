"""Follows one scheduler: keeps its books, records its steps and runs its rules."""

import os
import time
from collections.abc import Iterable, Mapping

from infersan.events import CacheLayout, Finding, RequestId, Schedule, Stamp, Verdict
from infersan.invariants.facts import Delivered, Dispatched, Sampled
from infersan.invariants.ledger import Ledger
from infersan.invariants.sequence import Sequence
from infersan.monitor.containment import Levers
from infersan.monitor.process import Monitor
from infersan.monitor.response import Response
from infersan.monitor.rules import Rules
from infersan.records import Admitted, Phase, Step, StepDone

_RENAME_EVERY = 1024  # steps; see `Admitted`


class Replica:
    """The hooks call `dispatch` for each step, then, in step order, `sampled` and `delivered`."""

    def __init__(
        self,
        monitor: Monitor,
        engine: int,
        layout: CacheLayout,
        levers: Levers,
        *,
        relayed: bool,
        without: Iterable[str] = (),
    ) -> None:
        writer = monitor.open("engine core")
        self.engine = engine
        self.ledger = Ledger(layout)
        self.rules = Rules(monitor, writer, without)
        self._id = os.urandom(4).hex()
        self.response = Response(monitor, self.ledger, levers, self._id, engine)
        self.worked = 0  # the last step that had tokens
        self._monitor = monitor
        self._relayed = relayed
        self._write = writer.write
        self._counts = writer.counts
        self._steps = writer.counter("steps")
        self._was_empty = False
        self._awaits_workers = True

    def dispatch(self, schedule: Schedule) -> Stamp:
        step = self.ledger.dispatch(schedule)
        names = None
        if step.admitted:
            names = {sequence.request: sequence.name for sequence in step.admitted}
        self._record(step)
        if self.response.escaping:
            self.response.count_escapes({}, schedule.finished)
        for finding in self.rules.check(step):
            self.response.handle(finding, step)
        return Stamp(self._monitor.run, self._id, self.engine, step.step, names, self._relayed)

    def sampled(
        self, stamp: Stamp, tokens: Mapping[RequestId, list[int]], verdicts: list[Verdict] | None
    ) -> Sampled:
        """Call before the engine acts on the output: this is the last moment to withhold it."""
        ledger = self.ledger
        while ledger.in_flight[0].step < stamp.step:  # the engine discarded their outputs
            ledger.commit({})
            ledger.retire()
        findings = self._hear(verdicts) if verdicts else []
        output = ledger.commit(tokens)
        step = output.dispatched
        if step.rows:
            self._write(StepDone(self.engine, step.step, time.time_ns()))
            if self._awaits_workers:
                self._awaits_workers = False
                self._monitor.not_covered(["step.inputs"], "no worker's hooks answered")
        for finding in findings + self.rules.check(output):
            self.response.handle(finding, step)
        return output

    def delivered(self, output: Sampled, altered: list[tuple[RequestId, list[int]]]) -> None:
        if altered:
            for finding in self.rules.check(Delivered(output, altered)):
                self.response.handle(finding, output.dispatched)
        self.ledger.retire()

    def _hear(self, verdicts: list[Verdict]) -> list[Finding]:
        """Ranks that break a rule in the same step make one finding."""
        self._awaits_workers = False
        merged: dict[str, Finding] = {}
        for verdict in verdicts:
            for adapter, digest in verdict.adapters.items():
                self.ledger.adapters.setdefault(adapter, {})[verdict.rank] = digest
            for finding in verdict.findings:
                first = merged.setdefault(finding.invariant, finding)
                first.requests = list(dict.fromkeys(first.requests + finding.requests))
                first.spoiled = list({*first.spoiled, *finding.spoiled})
                first.ranks = sorted({*first.ranks, verdict.rank})
                first.taints |= finding.taints
                first.recorded |= finding.recorded
        return list(merged.values())

    def _record(self, step: Dispatched) -> None:
        if step.rows:
            self.worked = step.step
            self._counts[self._steps] += 1
        elif self._was_empty and not step.released:
            return  # an engine that spins must not push the steps before it out of the ring
        self._was_empty = not step.rows
        if step.admitted or not step.step % _RENAME_EVERY:
            self._name(step.admitted if step.step % _RENAME_EVERY else self.ledger.live.values())
        self._write(
            Step(
                self.engine,
                step.step,
                time.time_ns(),
                _phase(step),
                step.serials,
                step.starts,
                step.counts,
                step.drafts,
                step.appended,
                [sequence.serial for sequence in step.released] if step.released else [],
            )
        )

    def _name(self, sequences: Iterable[Sequence]) -> None:
        for s in sequences:
            self._write(Admitted(self.engine, s.admitted, s.serial, s.name, s.known, s.cached))


def _phase(step: Dispatched) -> Phase:
    if step.prefills:
        return "prefill" if step.prefills == len(step.rows) else "mixed"
    if step.drafts:
        return "verify"
    return "decode" if step.rows else "empty"
