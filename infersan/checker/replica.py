"""Follows one scheduler: keeps its books, records its steps and runs its rules."""

import os
import time
from collections.abc import Callable, Collection, Iterable

from infersan.catalog import DEVICE_RULES
from infersan.checker.containment import Actions
from infersan.checker.graphs import GraphPolicy
from infersan.checker.monitor import Monitor
from infersan.checker.response import Response
from infersan.checker.rules import Rules
from infersan.checker.steps import StepRecorder
from infersan.events import (
    Batch,
    CacheLayout,
    Finding,
    Identity,
    RankReport,
    RequestId,
    Schedule,
    StepHeader,
    Touched,
)
from infersan.events.collectives import Fingerprints
from infersan.invariants.shadow.facts import Altered, Dispatched, Notes
from infersan.invariants.shadow.ledger import Ledger
from infersan.settings import Mode
from infersan.trace.writer import NullWriter


class Replica:
    """The hooks call `dispatch` for each step. Then, in step order, `sampled` and `delivered`."""

    def __init__(
        self,
        monitor: Monitor,
        engine: int,
        layout: CacheLayout,
        actions: Actions,
        *,
        relayed: bool,
        without: Iterable[str] = (),
        leads: bool = True,
        workers: int = 1,
    ) -> None:
        """Where each rank has a scheduler, the one that `leads` records the steps for all.

        `workers` is how many are to answer the first step that has tokens.
        """
        writer = monitor.open("engine core")
        self.identity = Identity(monitor.run, os.urandom(4).hex(), engine, relayed)
        self.ledger = Ledger(layout)
        self.rules = Rules(monitor, writer, without)
        self.response = Response(monitor, self.ledger, actions, self.identity)
        self.recorder = StepRecorder(writer if leads else NullWriter(), engine, self.ledger)
        self.engine = engine
        self.on_verdicts: Callable[[list[RankReport], Dispatched], None] | None = None
        self.last: Dispatched | None = None
        self.touched: Touched = ""  # the workers are told with the next step
        self._monitor = monitor
        self._counts = writer.counts
        self._steps = writer.counter("steps" if leads else "steps/followed")
        self._per_row = self.rules.routine["row"]
        self._after_delivery: list[Finding] = []
        settings = monitor.settings
        contains = settings.mode is Mode.CONTAIN
        self._graphs = GraphPolicy(settings.deep, contains=contains, workers=workers)
        self._marks_steps = self._graphs.is_active
        self._awaits_workers = True
        self._workers, self._heard = workers, set[int]()
        self._worker_rules = ["step.inputs"]
        if any(group.kind == "recurrent" for group in layout.groups):
            self._worker_rules.append("state.continuity")

    def dispatch(self, schedule: Schedule) -> StepHeader:
        self.last = step = self.ledger.dispatch(schedule)
        update = schedule.batch_update
        self.recorder.record(step, time.time_ns(), update.finished if update else ())
        if rows := len(step.counts):
            counts = self._counts
            counts[self._steps] += 1
            for slot in self._per_row:
                counts[slot] += rows
        header = StepHeader(self.identity, step.step)
        if notes := step.notes:
            for slot in self.rules.routine["table change"]:
                self._counts[slot] += len(notes.appended) + len(notes.released)
            if schedule.batch_update:
                self._reshuffled(notes, schedule.batch_update.finished, header)
            if notes.facts:
                self._judge(notes.facts, step)
        if self.touched:
            header.touched, self.touched = self.touched, ""
        if self._marks_steps:
            self._graphs.mark(header)
            self._marks_steps = self._graphs.is_active
        return header

    def sampled(
        self,
        header: StepHeader,
        requests: list[RequestId],
        tokens: list[list[int]],
        verdicts: list[RankReport] | None,
    ) -> None:
        """Call before the engine acts on the output: this is the last moment to withhold it."""
        ledger = self.ledger
        while (step := ledger.in_flight[0]).step < header.step:  # the engine discarded its output
            ledger.commit(step, [], [])
            ledger.retire()
        if verdicts or self._awaits_workers:
            heard = self._hear(verdicts or [], step)
            self._judge(ledger.commit(step, requests, tokens), step, heard)
        elif facts := ledger.commit(step, requests, tokens):
            self._judge(facts, step)

    def delivered(self, outputs: Collection[Batch]) -> None:
        """Call with what the engine is about to send to its clients."""
        ledger = self.ledger
        step = ledger.in_flight[0]
        requests, tokens = [], []
        for batch in outputs:
            for output in batch.outputs:
                requests.append(output.request_id)
                tokens += output.new_token_ids
        if (
            tokens != step.sampled
            or requests != step.rows.requests
            or (step.drafts and _lengths(outputs) != step.lengths)
            or (step.notes and step.notes.orphans)
        ):
            self._compare_deliveries(outputs, step)
        while self._after_delivery:
            self.response.handle(self._after_delivery.pop(0), step)
        ledger.retire()

    def _compare_deliveries(self, outputs: Collection[Batch], step: Dispatched) -> None:
        sampled = step.sampled_by_request()
        for output in (output for batch in outputs for output in batch.outputs):
            request, sent = output.request_id, output.new_token_ids
            if sent and sent != (own := sampled.get(request, [])):
                sequence = self.ledger.live.get(request) or step.rows.by_request().get(request)
                name = sequence.name if sequence else request
                stopped = output.finish_reason is not None
                fact = Altered(request, name, request in step.drafts, own, sent, stopped)
                self._judge([fact], step)

    def _reshuffled(self, notes: Notes, finished: Iterable[RequestId], header: StepHeader) -> None:
        header.names = {sequence.request: sequence.name for sequence in notes.admitted}
        for slot in self.rules.routine["request served"]:
            self._counts[slot] += len(notes.admitted)
        if self.response.escaping:
            self.response.count_escapes({}, finished)

    def _judge(self, facts: list[object], step: Dispatched, heard: Iterable[Finding] = ()) -> None:
        # All are judged before any is acted on, so that one fault is not told as several.
        findings = [*heard, *(found for fact in facts for found in self.rules.check(fact))]
        # What the device shows may be the effect of a fault that another rule names by its cause.
        for finding in sorted(findings, key=lambda found: found.invariant in DEVICE_RULES):
            self.recorder.flush()
            if finding.spares_output:
                self._after_delivery.append(finding)
            else:
                self.response.handle(finding, step)

    def _hear(self, verdicts: list[RankReport], step: Dispatched) -> list[Finding]:
        """Ranks that break a rule in the same step make one finding."""
        if self._awaits_workers:
            self._call_roll(verdicts, step)
        merged: dict[str, Finding] = {}
        changes = [change for verdict in verdicts for change in verdict.memory]
        facts = [fact for change in changes for fact in self.ledger.memory_changed(change)]
        for verdict in verdicts:
            self._graphs.hear(verdict)
            self._marks_steps = self._graphs.is_active
            if verdict.states:
                self.ledger.states[verdict.rank] = verdict.states
            for adapter, digest in verdict.adapters.items():
                self.ledger.adapters.setdefault(adapter, {})[verdict.rank] = digest
            for finding in verdict.findings:
                if finding.starts is not None:
                    self.response.handle_late(finding, step)
                    continue
                first = merged.setdefault(finding.invariant, finding)
                first.requests = list(dict.fromkeys(first.requests + finding.requests))
                first.spoiled = list({*first.spoiled, *finding.spoiled})
                first.ranks = sorted({*first.ranks, verdict.rank})
                first.taints |= finding.taints
                first.recorded |= finding.recorded
        if self.on_verdicts:
            self.on_verdicts(verdicts, step)
        sketches = {verdict.rank: verdict.sketches for verdict in verdicts if verdict.sketches}
        disagreements = (
            self.rules.check(Fingerprints(sketches, step.rows.requests)) if sketches else []
        )
        outdated = [finding for fact in facts for finding in self.rules.check(fact)]
        return [*outdated, *merged.values(), *disagreements]

    def _call_roll(self, verdicts: list[RankReport], step: Dispatched) -> None:
        """A node may lack infersan, or have it switched off."""
        self._heard.update(verdict.rank for verdict in verdicts)
        heard = len(self._heard)
        self._awaits_workers = heard < self._workers and not step.counts
        if heard < self._workers and step.counts:
            reason = f"the hooks of only {heard} of {self._workers} workers answered"
            note = self._monitor.missed if self.identity.relayed else self._monitor.not_covered
            note(self._worker_rules, reason if heard else "no worker's hooks answered")


def _lengths(outputs: Collection[Batch]) -> list[int]:
    return [len(output.new_token_ids) for batch in outputs for output in batch.outputs]
