"""Writes a scheduler's steps, and a summary of each request, to the trace."""

from collections.abc import Collection, Iterable, Mapping

from infersan import ids
from infersan.events import ENDINGS, RequestId
from infersan.invariants.shadow.facts import Dispatched, Hit, Notes, Rows
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence
from infersan.records import Admitted, Decodes, Phase, Request, Step
from infersan.trace.format import MOST_FOLDED, REQUESTS
from infersan.trace.writer import BaseWriter

_EMPTY_STEPS_KEPT = 8  # an engine that spins must not push the steps before out of the ring
_RENAME_EVERY = 1024  # steps; see `Admitted`
_MOST_PREEMPTED = 4096  # an engine may drop a preempted request without telling its workers
_MOST_SOURCES = 4
_NOTHING = Notes()


class StepRecorder:
    """Decode steps that only repeat the one before are folded into one record. That is most of
    them, and it makes them several times cheaper to record and to keep."""

    def __init__(self, writer: BaseWriter, engine: int, ledger: Ledger) -> None:
        self.worked = 0  # the last step that had tokens
        self._writer, self._write = writer, writer.write
        self._engine = engine
        self._ledger = ledger
        self._rename_at = _RENAME_EVERY
        self._open: Decodes | None = None
        self._rows: Rows | None = None  # of the last step, if the next may be folded
        self._speculates = False  # then positions may also move back between two steps
        self._worked_at = 0
        self._requests: dict[RequestId, Request] = {}  # running or preempted, oldest first

    def record(self, step: Dispatched, time: int, finished: Collection[RequestId]) -> None:
        """`finished` may name requests that were preempted, and so are not in the ledger."""
        notes = step.notes
        if notes:
            self._summarize(step.step, time, notes, finished)
        if step.counts:
            self._worked_at = time
        if (
            step.rows is not self._rows
            or not step.is_decode
            or (notes and (notes.prefills or notes.facts))
        ):
            self._record_whole(step, time, notes or _NOTHING)
            return
        self.worked = number = step.step
        if (run := self._open) is None:
            run = self._open = Decodes(
                self._engine, step.step, [], step.rows.serials, step.starts, []
            )
        run.times.append(time)
        if notes:
            run.blocks.append((number, notes.appended))
        if number - run.step == MOST_FOLDED - 1:
            self.flush()

    def ended(self, reasons: Mapping[RequestId, int]) -> None:
        for request, reason in reasons.items():
            if summary := self._requests.get(request):
                summary.ending = ENDINGS[reason] if reason < len(ENDINGS) else f"reason {reason}"

    def finish(
        self, step: Dispatched, outputs: Iterable[tuple[RequestId, list[int], object]]
    ) -> None:
        """For an engine that would say only with its next step, if one comes, that the requests
        which this one has ended are gone."""
        if not (ended := {request: sent for request, sent, end in outputs if end is not None}):
            return
        self._ledger.catch_up()
        rows, sampled = step.rows.by_request(), step.sampled_by_request()
        for request, sent in ended.items():
            if request in self._requests and request in rows:
                self._update([rows[request]])
                summary = self._requests.pop(request)
                summary.generated -= len(sampled.get(request, ())[len(sent) :])
                self._conclude(summary)

    def flush(self) -> None:
        if self._open is not None:
            self._write(self._open)
            self._open = None
        step = self._ledger.step
        if step >= self._rename_at:
            self._rename_at = step + _RENAME_EVERY
            self._name(s for s in self._ledger.live.values() if s.admitted < step)

    def close(self) -> None:
        """An engine that stops, or an offline one, never says that its last requests finished."""
        self.flush()
        live = self._ledger.live
        self._update(s for s in self._ledger.open_sequences() if live.get(s.request) is s)
        for request in [*self._requests]:
            self._abandon(request)

    def _summarize(
        self, step: int, time: int, notes: Notes, finished: Collection[RequestId]
    ) -> None:
        """In the ledger's order: an id may finish and be used again within one step."""
        requests = self._requests
        self._update(notes.released)
        for s in notes.released:
            if s.preempted and s.request in requests:
                requests[s.request].preemptions += 1
        for request in finished:
            if summary := requests.pop(request, None):
                self._conclude(summary)
        for s in notes.admitted:
            if (summary := requests.get(s.request)) is None:
                span = step, time, step, time
                requests[s.request] = new = Request(self._engine, s.name, *span, s.known, s.cached)
                new.arrived, new.settings = s.origin.arrived, s.origin.settings or {}
                new.serial = s.origin.serial
            elif s.origin.continues:
                summary.prompt = max(summary.prompt, s.known - summary.generated)
        for hit in (fact for fact in notes.facts if type(fact) is Hit):
            if summary := requests.get(hit.reader.request):
                summary.sources = _sources(summary.sources, hit)
        live = self._ledger.live
        while len(requests) > len(live) + _MOST_PREEMPTED:
            self._abandon(next(request for request in requests if request not in live))

    def _update(self, sequences: Iterable[Sequence]) -> None:
        for s in sequences:
            if summary := self._requests.get(s.request):
                summary.last_step, summary.last_time = self.worked, self._worked_at
                summary.generated = max(0, s.known + s.sampled_from(0) - summary.prompt)

    def _abandon(self, request: RequestId) -> None:
        summary = self._requests.pop(request)
        summary.finished = False
        self._conclude(summary)

    def _conclude(self, summary: Request) -> None:
        self._count(REQUESTS, 1)
        self._write(summary)

    def _record_whole(self, step: Dispatched, time: int, notes: Notes) -> None:
        self.flush()
        if step.drafts:
            self._speculates = True
            self._count("paths/speculation", 1)
        if preempted := sum(sequence.preempted == step.step for sequence in notes.released):
            self._count("paths/preemption", preempted)
        self._rows = step.rows if step.counts and not self._speculates else None
        if step.counts:
            self.worked = step.step
        elif step.step - self.worked > _EMPTY_STEPS_KEPT and not notes.released:
            return
        self._name([*notes.strangers, *notes.admitted])
        self._write(
            Step(
                self._engine,
                step.step,
                time,
                phase_of(step, notes),
                step.rows.serials,
                step.starts,
                step.counts,
                sum(map(len, step.drafts.values())),
                notes.appended,
                [sequence.serial for sequence in notes.released],
            )
        )

    def _count(self, name: str, number: int) -> None:
        self._writer.counts[self._writer.counter(name)] += number

    def _name(self, sequences: Iterable[Sequence]) -> None:
        for s in sequences:
            self._write(Admitted(self._engine, s.admitted, s.serial, s.name, s.known, s.cached))


def _sources(known: list[tuple[str, int]], hit: Hit) -> list[tuple[str, int]]:
    """Of a long conversation's many turns, the first and the latest are kept."""
    ends = dict(known)
    for stretch in hit.stretches:
        if stretch.content == "loaded":
            ends[""] = stretch.end
        elif stretch.writer and stretch.writer.request != hit.reader.request:
            ends[ids.encodable(stretch.writer.name)] = stretch.end
    ordered = sorted(ends.items(), key=lambda source: source[1])
    return ordered[:1] + ordered[1:][1 - _MOST_SOURCES :]


def phase_of(step: Dispatched, notes: Notes) -> Phase:
    if notes.prefills:
        return "prefill" if notes.prefills == len(step.counts) else "mixed"
    if step.drafts:
        return "verify"
    return "decode" if step.counts else "empty"
