from typing import NamedTuple

from infersan.events import BlockId, Finding, RequestId, StateCall, StateCalls, StateCopy
from infersan.invariants.rule import Rule, Runbook, blocks, quoted
from infersan.invariants.shadow.facts import ForeignState, Hit, StateRow, StateStep, Stretch

_FRESH = "a new request that is run as a decode"
_FRESH_WITH_DRAFTS = "a new request that is run to verify drafts"
_PADDED = "drafts folded into a new request's state"
_CONFUSED = "drafts and a request's own tokens taken for each other"


class _Flaw(NamedTuple):
    what: str
    expected: str
    actual: str
    symptom: str = ""
    spoiled: tuple[BlockId, ...] = ()
    spares_output: bool = False


class StateContinuity(Rule):
    """Judges what each rank's kernels were told, not the order of the batch, against where the
    ledger puts each row's state. A state taken from the prefix cache is judged at the hit."""

    name = "state.continuity"
    holds_when = (
        "A recurrent row starts from zero or its own state, and keeps only committed tokens"
    )
    order = 60
    runbook = Runbook(
        means="A request on a recurrent model started from a state that is not its own, or kept "
        "rejected drafts in it. The rest of its answer is wrong, and may follow from an "
        "earlier request's text.",
        now="Restart with `INFERSAN=contain` and `INFERSAN_FIXES=auto`. Containment alone may "
        "only fail the request, since a recomputation can meet the same defect.",
        cause="The violation says what the kernel was told. The usual victim is a new request "
        "that was given one token, with or without speculation.",
    )

    def on_step(self, step: StateStep) -> list[Finding]:
        flawed: dict[tuple[RequestId, _Flaw], list[int]] = {}
        stale: dict[int, list[RequestId]] = {}
        judged: list[tuple[StateCalls, dict[RequestId, _Flaw]]] = []
        for rank, calls in step.ranks.items():
            self.count(len(calls.requests))
            if calls.decode_graph and (prefills := _prefills(calls)):
                stale[rank] = prefills
                continue
            flaws = next((flaws for seen, flaws in judged if seen == calls), None)
            if flaws is None:  # tensor-parallel ranks are all told the same
                judged.append((calls, flaws := _flaws(step, calls)))
            for found in flaws.items():
                flawed.setdefault(found, []).append(rank)
        findings = [self._replayed(step, stale)] if stale else []
        for (request, flaw), ranks in flawed.items():
            message = f'request "{step.rows[request].sequence.name}" {flaw.what}'
            finding = Finding(self.name, [request], message, flaw.expected, flaw.actual)
            finding.spoiled, finding.ranks = [*flaw.spoiled], sorted(ranks)
            finding.symptom, finding.spares_output = flaw.symptom, flaw.spares_output
            findings.append(finding)
        return findings + [finding for hit in step.hits for finding in self.on_hit(hit)]

    def on_foreign_state(self, fact: ForeignState) -> list[Finding]:
        name = fact.sequence.name
        finding = Finding(
            self.name,
            [fact.sequence.request],
            f'request "{name}" starts from a state that is not that of its first'
            f" {fact.start} tokens",
            expected=f"its own state after {fact.start} tokens, in slot {fact.slot}",
            actual=f'that of "{fact.writer}" after {fact.length} tokens',
            evict=fact.cached_with,
            exposed=[fact.writer] * (fact.writer != name),
        )
        return [finding]

    def on_hit(self, hit: Hit) -> list[Finding]:
        states = [stretch for stretch in hit.stretches if stretch.recurrent]
        self.count(len(states))
        wrong = [(state, flaw) for state in states if (flaw := _restored(state))]
        if not wrong:
            return []
        reader, (state, actual) = hit.reader, wrong[0]
        finding = Finding(
            self.name,
            [reader.request],
            f'request "{reader.name}" restores a state that is not that of its first'
            f" {reader.cached} tokens",
            expected=f"block {state.blocks[0]} holds the state after {reader.cached} tokens",
            actual=actual,
            evict=[state.blocks[0] for state, _ in wrong],
            remedy="recompute-uncached",  # whatever published it wrongly may have done so again
        )
        finding.symptom = _symptom(hit, state)
        # Any other state is of the reader's own prefix, however far that had got.
        owners = (s.writer for s, _ in wrong if s.content in ("blank", "moved"))
        finding.exposed = [each.name for each in owners if each and each.name != reader.name]
        return [finding]

    def _replayed(self, step: StateStep, stale: dict[int, list[RequestId]]) -> Finding:
        """The builder refreshes a graph's buffers only for a batch that it takes for decodes."""
        prefills = [
            step.rows[r].sequence.name for r in next(iter(stale.values())) if r in step.rows
        ]
        return Finding(
            self.name,
            list(step.rows),
            f"a graph captured for decodes ran the prefill of request {quoted(prefills)}",
            expected="the prefill kernel, and this step's state slots for every row",
            actual="the decode kernel, and the slots of an earlier step",
            symptom=_FRESH,
            ranks=sorted(stale),
        )


def _prefills(calls: StateCalls) -> list[RequestId]:
    return [
        request
        for i, request in enumerate(calls.requests)
        if any(call.kernels[i] == "prefill" for call in calls.calls)
    ]


def _flaws(step: StateStep, calls: StateCalls) -> dict[RequestId, _Flaw]:
    """One for each flawed row; of several, one that condemns the step's output."""
    rows = [
        (i, row)
        for i, request in enumerate(calls.requests)
        # A row that was not scheduled is `step.inputs`'s.
        if (row := step.rows.get(request)) and not row.sequence.unknown
    ]
    found: list[tuple[StateRow, _Flaw]] = []
    judged = None
    for call in calls.calls:
        if (told := (call.kernels, call.resumes, call.accepted)) != judged:
            judged = told  # groups usually differ only in their slots
            found += [(r, f) for i, r in rows if (f := _wrong_kernel(r, call.kernels[i]))]
            found += [(r, f) for i, r in rows if (f := _wrong_start(r, call, i))]
        if slots := call.slots:
            g = call.group
            found += [
                (row, flaw)
                for i, row in rows
                if row.sequence.tables[g][row.column : row.column + len(slots[i])] != slots[i]
                and (flaw := _wrong_slots(row, g, slots[i]))
            ]
        if call.checkpoints:
            found += [(r, f) for _, r in rows if (f := _wrong_checkpoint(step, r, call))]
    if (copies := calls.copies) is not None:
        found += [
            (row, _wrong_copy(row, made, calls))
            for i, row in rows
            if (made := copies.get(calls.requests[i])) != row.copy
        ]
    flaws: dict[RequestId, _Flaw] = {}
    for row, flaw in found:
        held = flaws.get(row.sequence.request)
        if held is None or held.spares_output:
            flaws[row.sequence.request] = flaw
    return flaws


def _wrong_kernel(row: StateRow, kernel: str) -> _Flaw | None:
    if row.start == 0 and kernel != "prefill":
        return _Flaw(
            "starts from the state that its slot's last holder left",
            "the prefill kernel, which starts a new request from zero",
            f"the {kernel} kernel, which always reads the slot",
            _FRESH_WITH_DRAFTS if row.drafts else _FRESH,
        )
    if row.drafts and kernel != "verify":
        return _Flaw(
            f"has {row.drafts} unverified drafts folded into its state",
            "a state for each draft, so that rejected ones can be dropped",
            f"the {kernel} kernel, which keeps only the state after all {row.count} tokens",
            _PADDED if row.start == 0 else _CONFUSED,
            spares_output=kernel == "prefill",
        )
    if kernel != "prefill" and row.count - row.drafts > 1:
        return _Flaw(
            f"runs {row.count - row.drafts} tokens of its own as if they were drafts",
            "the prefill kernel, which keeps the state after the last",
            f"the {kernel} kernel, whose first slot keeps the state after the first",
            _CONFUSED,
        )
    return None


def _wrong_start(row: StateRow, call: StateCall, i: int) -> _Flaw | None:
    if call.resumes is None or call.accepted is None:
        return None
    if call.accepted[i] != row.accepted:
        return _Flaw(
            "goes on from the wrong one of the states that verification left",
            f"the state after {row.accepted} accepted tokens",
            f"the state after {call.accepted[i]}, in the {call.kernels[i]} kernel",
            "a row that forgets its accepted drafts"
            if call.accepted[i] == 1 and not row.drafts
            else "",
        )
    if call.resumes[i] is not None and call.resumes[i] != (row.start > 0):
        zero, held = "a zero state", "the state in its slot"
        if row.start:
            return _Flaw(f"loses the state of its first {row.start} tokens", held, zero)
        return _Flaw("starts from the state that its slot's last holder left", zero, held)
    return None


def _wrong_slots(row: StateRow, group: int, told: list[BlockId]) -> _Flaw | None:
    used = max(row.drafts + 1, row.accepted)
    own = row.sequence.tables[group][row.column : row.column + used]
    if not own or any(a != b for a, b in zip(own, told, strict=False)):
        return _Flaw(
            "reads and overwrites a state slot that is not its own",
            f"slots {own} of group {group}",
            f"slots {told[:used]}",
            spoiled=tuple(slot for slot in told[:used] if slot not in own),
        )
    return None


def _wrong_copy(row: StateRow, made: StateCopy | None, calls: StateCalls) -> _Flaw:
    def told(copy: StateCopy | None) -> str:
        if copy is None:
            return "no copy of its state"
        source, accepted, to = copy
        return f"a copy from column {source} of its table, with {accepted} drafts, to column {to}"

    tables = [row.sequence.tables[call.group] for call in calls.calls]
    strays = [made[2]] if made and made[2] != row.column else []
    return _Flaw(
        "runs on a state that was not copied from where its last token left it",
        told(row.copy),
        told(made),
        spoiled=tuple(block for table in tables for at in strays for block in table[at : at + 1]),
    )


def _wrong_checkpoint(step: StateStep, row: StateRow, call: StateCall) -> _Flaw | None:
    """A checkpoint of the wrong length harms nobody until it is hit, and is judged then."""
    sequence, g = row.sequence, call.group
    if not call.checkpoints or sequence.request not in call.checkpoints:
        return None
    _, block = call.checkpoints[sequence.request]
    own = [its.state.block for its in step.detached if its.sequence is sequence and its.group == g]
    own = own or sequence.tables[g][max(row.column - 1, 0) : row.column]
    if block in own:
        return None
    return _Flaw(
        "saves a checkpoint in a block that it was not given",
        f"{blocks(own)} of group {g}" if own else "no checkpoint",
        f"block {block}",
        spoiled=(block,),
    )


def _symptom(hit: Hit, state: Stretch) -> str:
    writer = state.writer
    if writer and (state.frozen_at or 0) > state.end:
        if writer.origin.continues and writer.origin is hit.reader.origin:
            return "a state that streaming input has gone past"
        if state.end == writer.known:
            return "a prompt's state that a decode has changed"
    is_preempted = state.withdrawal or (writer and writer.preempted)
    return "a state that a preempted request never saved" if is_preempted else ""


def _restored(state: Stretch) -> str | None:
    """What the block holds instead, if it is known to be wrong."""
    writer = state.writer
    if state.content in ("loaded", "unknown") or (writer and writer.unknown):
        return None
    if state.content == "missing":
        return "there is no such block"
    if state.content == "spoiled":
        return "an earlier fault overwrote it"
    if state.content == "lost":
        return "a worker has discarded its cache since the state was saved"
    if state.content == "aliased":
        return "a connector's load put other positions or layers in it"
    if state.content != "own" or writer is None or state.frozen_at == 0:
        return "no step has left this state in it"
    if writer.bad_from < state.end:
        return f'"{writer.name}" wrote it after it broke {writer.cause}'
    if state.frozen_at not in (None, state.end):
        return f'it holds the state of "{writer.name}" after {state.frozen_at} tokens'
    return None
