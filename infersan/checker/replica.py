"""Follows one scheduler: keeps its shadow state, records its steps and runs its rules."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from infersan.checker import content
from infersan.checker.monitor import Monitor
from infersan.checker.response import Response, worker_violation_id
from infersan.checker.rules import Rules, rule_of
from infersan.checker.sightings import Sightings
from infersan.checker.steps import StepRecorder
from infersan.checker.sweep import Sweep
from infersan.checker.weights import Weights
from infersan.events import CacheLayout, Finding, Identity, RequestId, Schedule
from infersan.events.actions import Actions
from infersan.events.channel import CALM, HAS_FINDINGS, SEES_OUTPUT
from infersan.events.collectives import Fingerprints
from infersan.events.reports import RankReport
from infersan.invariants.shadow.facts import Altered, Dispatched
from infersan.invariants.shadow.ledger import Ledger
from infersan.trace import health
from infersan.trace.writer import NullWriter

Output = tuple[RequestId, list[int], int | None]
_STEPS_KEPT = 64


class Replica:
    """`dispatch` is called for each step. Then, in step order, `sampled` and `delivered`.

    Under `contain`, a corruption is held until the scheduler waits at a gate. If its step's output
    comes first, it is reported at once and contained late.
    """

    def __init__(
        self,
        monitor: Monitor,
        identity: Identity,
        layout: CacheLayout,
        actions: Actions,
        *,
        without: Iterable[str] = (),
        leads: bool = True,
        after: int = 0,
    ) -> None:
        """Where each rank has a scheduler, the one that `leads` records the steps for all.

        The first `after` steps were not seen.
        """
        writer = monitor.writer
        self.identity, self.engine = identity, identity.engine
        self.ledger = Ledger(layout, after=after)
        self.rules = Rules(monitor, writer, without)
        self.response = Response(monitor, self.ledger, actions, identity)
        self.recorder = StepRecorder(writer if leads else NullWriter(), self.engine, self.ledger)
        self._weights = Weights(monitor, self.ledger, self.rules, self.response)
        self._unfit: dict[str, bool] = {}  # by the counter that fails the health route
        self.sweep = Sweep(monitor, self.engine, self.ledger, self.response, self._weights)
        self.on_reports: Callable[[list[RankReport], Dispatched], None] | None = None
        self.on_gate: Callable[[], None] | None = None
        self.last: Dispatched | None = None
        self.preemptions = Counter[RequestId]()  # since a client last got a token or an ending
        self._monitor, self._actions = monitor, actions
        self._counts = writer.counts
        self._steps = writer.counter("steps" if leads else "steps/followed")
        self._shows_steps = self.rules.wants(Schedule, Dispatched)
        self._sightings = Sightings(self.rules)
        self._held: list[tuple[Finding, Dispatched]] = []
        self._heard: list[Finding] = []  # of workers
        self._after_delivery: list[Finding] = []
        self._past: deque[tuple[int, list[RequestId], list[int]]] = deque(maxlen=_STEPS_KEPT)
        self._has_states = any(group.kind == "recurrent" for group in layout.groups)
        self._needs_output = 0  # the last step that cannot be judged without it
        if after:  # the weights may have changed since the workers sampled them
            self.ledger.weights_epoch = 1

    @property
    def urgency(self) -> int:
        if self._held or self._heard or self._after_delivery or self.response.overdue:
            return HAS_FINDINGS
        if self._weights.open and self.response.contains:
            return HAS_FINDINGS
        in_flight = self.ledger.in_flight
        return SEES_OUTPUT if in_flight and in_flight[0].step <= self._needs_output else CALM

    @property
    def has_damaged_weights(self) -> bool:
        return bool(self._weights.open)

    def switch(self, *, contains: bool) -> None:
        """What was found until now is dealt with too, or is left alone from now on."""
        if contains == self.response.contains:
            return
        self.response.contains = contains
        self._monitor.set(health.DAMAGED, contains and self.has_damaged_weights)
        for counter, is_unfit in self._unfit.items():
            self.judge_health(counter, is_unfit=is_unfit)
        if contains:
            self.sweep.order("mode contain")
        else:
            self.response.overdue.clear()

    def judge_health(self, counter: str, *, is_unfit: bool) -> None:
        """Only `contain` fails the health route."""
        self._unfit[counter] = is_unfit
        self._monitor.set(counter, is_unfit and self.response.contains)

    def weights_changed(self) -> None:
        self.ledger.weights_epoch = self.ledger.step + 1

    def dispatch(self, schedule: Schedule, *, judges: bool = True) -> Dispatched:
        """Unless it `judges`, `judge_schedule` must follow before the step's output."""
        self.last = step = self.ledger.dispatch(schedule)
        finished = schedule.batch_update.finished if schedule.batch_update else ()
        if schedule.batch_update and (schedule.batch_update.preempted or self.preemptions):
            self.preemptions.update(schedule.batch_update.preempted)
            for request in finished:
                del self.preemptions[request]
        self.recorder.record(step, self._monitor.now, finished)
        counts, routine = self._counts, self.rules.routine
        counts[self._steps] += bool(schedule.counts)
        for slot in routine["row"]:
            counts[slot] += len(step.counts)
        if step.drafts or self._has_states or not _is_plain(step):
            self._needs_output = step.step
        if notes := step.notes:
            for slot in routine["table change"]:
                counts[slot] += len(notes.appended) + len(notes.released)
            for slot in routine["request served"]:
                counts[slot] += len(notes.admitted)
            if finished and self.response.escaping:
                self.response.count_escapes({}, finished)
        if judges:
            self.judge_schedule(schedule, step)
        return step

    def judge_schedule(self, schedule: Schedule, step: Dispatched) -> None:
        if step.notes and step.notes.facts:
            self._judge(step.notes.facts, step)
        if self._shows_steps:
            self._judge([schedule, step], step)

    def hear(self, finding: Finding) -> None:
        """Of a worker. It is judged with its step's output, unless it comes after that."""
        self._heard.append(finding)

    def reported(self, reports: list[RankReport]) -> None:
        self._weights.read(reports)
        self._heard += [finding for report in reports for finding in report.findings]
        self._handle_content(self._confirm(reports))

    def _confirm(self, reports: list[RankReport]) -> list[content.Flawed]:
        for report in reports:
            for mismatch in report.mismatches:
                mismatch.ranks = [report.rank]
        mismatches = [mismatch for report in reports for mismatch in report.mismatches]
        return content.confirm(self.ledger, mismatches) if mismatches else []

    def _handle_content(self, flawed: list[content.Flawed]) -> None:
        for each in flawed:
            self.recorder.flush()
            for finding in self.rules.check(each.seen):
                self.response.handle_content(finding, each)

    def act(self) -> None:
        """Deals with what has been waiting for a gate."""
        if not self.response.must_wait:
            self.response.catch_up()
            self._release(self.ledger.step)

    def give_up_waiting(self) -> None:
        """The engine has ended or is stuck, so that no gate and no output may come."""
        with self.response.at_once():
            self._release(self.ledger.step)
            for step in self.ledger.in_flight:
                self._judge([], step, self._merged(step))

    def end(self) -> None:
        self.give_up_waiting()
        self.response.count_escapes({}, [*self.response.escaping])
        self.recorder.close()

    def sampled(
        self,
        number: int,
        requests: list[RequestId],
        tokens: list[list[int]],
        reports: list[RankReport] | None,
    ) -> None:
        """The engine has yet to act on the output: this is the last moment to withhold it."""
        ledger = self.ledger
        if not ledger.in_flight or number < ledger.in_flight[0].step:  # from before a restart
            return
        while (step := ledger.in_flight[0]).step < number:  # the engine discarded its output
            ledger.commit(step, [], [])
            ledger.retire()
        with self.response.at_once():
            heard, disagreements = self._read(reports, step) if reports else ([], [])
            flawed = self._confirm(reports) if reports else []
            self._release(number)
            heard += [*self._merged(step), *disagreements] if self._heard else disagreements
            if (facts := ledger.commit(step, requests, tokens)) or heard:
                self._judge(facts, step, heard)
            if self._weights.open:
                self._weights.condemn(step)
            self._handle_content(flawed)  # last, since another rule may have named the cause
        # A row that has gone without its token makes the next one suspect.
        if step.lengths is not step.counts and any(s.ahead > 0 for s in step.rows.sequences):
            self._needs_output = max(self._needs_output, number + 1)

    def delivered(self, number: int, outputs: Sequence[Output], *, are_known: bool = True) -> None:
        """Call with what the engine is about to send to its clients. The sampled tokens must be
        known for the two to be compared."""
        ledger, response = self.ledger, self.response
        if not ledger.in_flight or (step := ledger.in_flight[0]).step != number:
            return
        with response.at_once():
            self._release(number)
            if ended := {request: reason for request, _, reason in outputs if reason is not None}:
                self.recorder.ended(ended)
            if response.escaping:
                response.count_escapes({request: len(sent) for request, sent, _ in outputs}, ended)
            if are_known:
                self._compare(outputs, step)
            while self._after_delivery:
                response.handle(self._after_delivery.pop(0), step)
        tokens = sum(len(sent) for _, sent, _ in outputs)
        self._weights.delivered(step, tokens)
        if tokens or ended:
            self.preemptions.clear()
        self._past.append((number, step.rows.requests, step.starts))
        ledger.retire()

    def leaving(self, number: int, fact: object) -> None:
        """Judges something that shows only in a step's finished output, ahead of `delivered`."""
        if self.ledger.in_flight and (step := self.ledger.in_flight[0]).step == number:
            with self.response.at_once():
                self._judge([fact], step)

    def _compare(self, outputs: Sequence[Output], step: Dispatched) -> None:
        sampled, ledger = step.sampled_by_request(), self.ledger
        for request, sent, reason in outputs:
            if sent and sent != (own := sampled.get(request, [])):
                sequence = ledger.live.get(request) or step.rows.by_request().get(request)
                if sequence or not self._monitor.restarts:
                    name, is_last = sequence.name if sequence else request, reason is not None
                    fact = Altered(request, name, request in step.drafts, own, sent, is_last)
                    self._judge([fact], step)

    def _judge(self, facts: list[object], step: Dispatched, heard: Iterable[Finding] = ()) -> None:
        # All are judged before any is acted on, so that one fault is not told as several.
        findings = [*heard, *(found for fact in facts for found in self.rules.check(fact))]
        for finding in sorted(findings, key=lambda found: rule_of(found).sees_effects):
            self.recorder.flush()
            if finding.spares_output:
                self._after_delivery.append(finding)
            elif self.response.must_wait:
                self._held.append((finding, step))
            else:
                self.response.handle(finding, step)

    def _release(self, until: int) -> None:
        """Handles what was held for the steps up to this one, and the workers' late findings."""
        while self._held and self._held[0][1].step <= until:
            self.response.handle(*self._held.pop(0))
        if self.on_gate:
            self.on_gate()
        if not (self._heard and self.last):
            return
        heard, self._heard = self._heard, []
        ended = self._past[-1][0] if self._past else 0
        late: dict[tuple[str, int], Finding] = {}
        for finding in heard:
            if finding.starts is None and finding.step <= ended and finding.recorded:
                _merge(late, (finding.invariant, finding.step), finding)
            elif finding.starts is None or max(finding.step, finding.through) > self.last.step:
                self._heard.append(finding)
            else:
                self._avoid_graphs(finding)
                self.response.handle_late(finding, self.last)
        for finding in late.values():
            self._handle_late(finding, self.last)

    def _handle_late(self, finding: Finding, last: Dispatched) -> None:
        """A worker's checker was slower than the step, whose output has left."""
        identity = self.identity.replica, finding.step, finding.invariant
        finding.identifier = worker_violation_id(*identity)
        if finding.severity != "corruption":
            self.response.handle(finding, last)
            return
        past = (zip(*its, strict=True) for number, *its in self._past if number == finding.step)
        starts = dict(next(past, ()))
        finding.starts = {request: starts.get(request, 0) for request in finding.requests}
        finding.recorded = False  # which in a late finding would mean announced
        self._avoid_graphs(finding)
        self.response.handle_late(finding, last)

    def _merged(self, step: Dispatched) -> list[Finding]:
        """Ranks that break a rule in the same step make one finding."""
        merged: dict[tuple[str, int], Finding] = {}
        heard, self._heard = self._heard, []
        for finding in heard:
            if finding.starts is None and finding.step <= step.step:
                finding.step = 0
                _merge(merged, (finding.invariant, 0), finding)
            else:
                self._heard.append(finding)
        for finding in merged.values():
            self._avoid_graphs(finding)
        return [*merged.values()]

    def _avoid_graphs(self, finding: Finding) -> None:
        """Or the recomputation would meet the same graph."""
        how_long = rule_of(finding).graphs_off if self.response.contains else ""
        if how_long == "until restart":
            self._actions.soon("avoid_graphs", None)
            finding.details.append("fallback: this replica runs without graphs until it restarts")
        elif how_long:
            self._actions.soon("avoid_graphs", finding.requests)

    def _read(
        self, reports: list[RankReport], step: Dispatched
    ) -> tuple[list[Finding], list[Finding]]:
        """Returns what a change of memory has outdated, and where the ranks disagree."""
        ledger = self.ledger
        self._weights.read(reports)
        changes = [change for report in reports for change in report.memory]
        for change in changes if self._weights.open else ():
            change.weights_since = 0  # it was no update
        facts = [fact for change in changes for fact in ledger.memory_changed(change)]
        for report in reports:
            if report.states:
                ledger.states[report.rank] = report.states
            for adapter, digest in report.adapters.items():
                ledger.adapters.setdefault(adapter, {})[report.rank] = digest
            for finding in report.findings:
                finding.ranks = finding.ranks or [report.rank]
            self._heard += [*report.findings, *self._sightings.judge(report.seen, report.rank)]
        if self.on_reports:
            self.on_reports(reports, step)
        sketches = {report.rank: report.sketches for report in reports if report.sketches}
        disagreements = (
            self.rules.check(Fingerprints(sketches, step.rows.requests)) if sketches else []
        )
        return [finding for fact in facts for finding in self.rules.check(fact)], disagreements


def _is_plain(step: Dispatched) -> bool:
    """Whether one token for each row is all that there is to know of its output."""
    if not step.notes:
        return True
    if any(sequence.origin.adapter for sequence in step.notes.admitted):
        return False
    rows = step.rows.sequences if step.notes.prefills else ()
    return all(sequence.cursor >= sequence.known for sequence in rows)


def _merge(merged: dict[tuple[str, int], Finding], key: tuple[str, int], finding: Finding) -> None:
    first = merged.setdefault(key, finding)
    first.requests = list(dict.fromkeys(first.requests + finding.requests))
    first.spoiled = list({*first.spoiled, *finding.spoiled})
    first.ranks = sorted({*first.ranks, *finding.ranks})
    first.exposed = first.exposed + finding.exposed
    first.taints |= finding.taints
    first.recorded |= finding.recorded
