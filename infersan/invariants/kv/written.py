from itertools import pairwise
from typing import NamedTuple

from infersan.events import BlockId, Finding
from infersan.invariants.rule import Rule, Runbook, blocks, quoted, span
from infersan.invariants.shadow.facts import Hit, Jump, Lost, Stretch, Unbacked

_UNWRITTEN = "which no step wrote"
_DISCARDED = "which a worker has discarded"
_RESET = "reset the prefix cache, with its running requests, before its memory is given up"
_PREEMPTION = "a block that a preempted request never wrote"


class _Flaw(NamedTuple):
    start: int
    end: int
    blocks: list[BlockId]
    what: str
    history: list[str]
    symptom: str = ""
    owner: str = ""  # of the data that is really there


class KvWritten(Rule):
    """A hit is checked once, at admission. After that a row need only go on where it left off:
    `kv.ownership` sees to it that nobody takes what it has written."""

    name = "kv.written"
    holds_when = "Every position a step reads was written for that request's own tokens"
    order = 10
    routine = "row"
    runbook = Runbook(
        means="A request read cache positions that no step wrote for it. Its answer may be "
        "garbage, or come from another customer's data. Later requests with that prefix "
        "read the same blocks.",
        now="Unless it was contained, run `infersan control mode contain`, which also evicts the "
        "bad blocks. If suspect tokens were sent, treat it as a possible leak: "
        "`infersan affected` says whose data was read.",
        cause="The violation says when the block entered the cache and who last wrote it. Search "
        "for that block in `infersan view`, and look for a preemption in the step that "
        "allocated it (`--scheduling-policy priority`), or a hit that ends inside a block "
        "(`--prefix-match-unit`).",
    )

    def on_hit(self, hit: Hit) -> list[Finding]:
        flaws = [
            flaw for stretch in hit.stretches if not stretch.recurrent and (flaw := _flaw(stretch))
        ]
        # A gap in the table is a fault of this request's own, whatever the cache holds.
        gaps, cached = [f for f in flaws if not f.blocks], [f for f in flaws if f.blocks]
        kinds = sorted(filter(None, (gaps, cached)), key=lambda kind: min(f.start for f in kind))
        return [self._describe(hit, kind) for kind in kinds]

    def _describe(self, hit: Hit, flaws: list[_Flaw]) -> Finding:
        hints = [*(flaw.symptom for flaw in flaws), _window_fell_short(hit)]
        first = min(flaws, key=lambda flaw: flaw.start)
        positions = span("position", first.start, max(f.end for f in flaws if f.what == first.what))
        return Finding(
            self.name,
            [hit.reader.request],
            f'request "{hit.reader.name}" reads {positions}, {first.what}',
            expected=f"{hit.reader.cached} cached positions, each written by a step that ran",
            actual=f"sound up to position {first.start}",
            details=list(dict.fromkeys(line for flaw in flaws for line in flaw.history))[:6],
            symptom=next(filter(None, hints), ""),
            evict=[block for flaw in flaws for block in flaw.blocks],
            exposed=[flaw.owner for flaw in flaws if flaw.owner not in ("", hit.reader.name)],
        )

    def on_jump(self, jump: Jump) -> list[Finding]:
        if jump.start < jump.expected or jump.sequence.speculated:
            return []  # computing again is sound here, and drafts are `spec.rollback`'s
        skipped = span("position", jump.expected, jump.start)
        finding = Finding(
            self.name,
            [jump.sequence.request],
            f'request "{jump.sequence.name}" reads {skipped}, {_UNWRITTEN}',
            expected=f"the step starts at position {jump.expected}, where the last one ended",
            actual=f"it starts at position {jump.start}",
        )
        return [finding]

    def on_lost(self, lost: Lost) -> list[Finding]:
        names = quoted(sequence.name for sequence in lost.sequences)
        finding = Finding(
            self.name,
            [sequence.request for sequence in lost.sequences],
            f"request {names} reads cached positions {_DISCARDED}",
            expected="the cache holds what earlier steps wrote",
            actual=f"its memory was freed or cleared before step {lost.step}",
            details=[_RESET],
            evict=lost.blocks,
        )
        return [finding]

    def on_unbacked(self, unbacked: Unbacked) -> list[Finding]:
        positions = span("position", unbacked.start, unbacked.end)
        finding = Finding(
            self.name,
            [unbacked.sequence.request],
            f'request "{unbacked.sequence.name}" computes {positions} with no block to keep them',
            expected=f"blocks for {unbacked.end} positions",
            actual=f"blocks for {unbacked.start}",
        )
        return [finding]


def _window_fell_short(hit: Hit) -> str:
    """A loaded prompt whose last token lacks just the block before those that arrived."""
    lacks_one = any(
        (gap.content, rest.content) == ("missing", "loaded") and len(gap.blocks) == 1
        for gap, rest in pairwise(hit.stretches)
        if gap.end == rest.start
    )
    is_whole = hit.reader.cached == hit.reader.known - 1
    return "a loaded window that is one block short" if lacks_one and is_whole else ""


def _flaw(stretch: Stretch) -> _Flaw | None:
    writer, start, end, ids = stretch.writer, stretch.start, stretch.end, stretch.blocks
    if stretch.content == "missing":
        return _Flaw(start, end, [], "for which it has no block", [])
    if stretch.content == "spoiled":
        history = [f"see the earlier violation that names {blocks(ids)}"]
        return _Flaw(start, end, ids, "which an earlier fault overwrote", history)
    if stretch.content == "lost":
        return _Flaw(start, end, ids, _DISCARDED, [_RESET])
    if stretch.content == "aliased":
        history = [f"a connector's load fills one of {blocks(ids)} for another place"]
        return _Flaw(start, end, ids, "which share a block with other positions or layers", history)
    if stretch.content == "blank":
        return _blank(stretch)
    if writer is None or stretch.content == "loaded" or writer.unknown:
        return None
    if stretch.content == "moved":
        history = [f'"{writer.name}" wrote {blocks(ids)} for other positions or layers']
        return _Flaw(
            start, end, ids, "which were written for another place", history, "", writer.name
        )
    if writer.bad_from < min(end, stretch.written):
        start = max(start, writer.bad_from)
        ids = stretch.blocks_from(start)
        history = [f'"{writer.name}" wrote {blocks(ids)} after it broke {writer.cause}']
        return _Flaw(start, end, ids, "which descend from an earlier fault", history)
    if stretch.written < end:
        start = max(start, stretch.written)
        ids = stretch.blocks_from(start)
        history = [
            f'{blocks(ids)}: cached, though "{writer.name}" ran only {stretch.written} tokens'
        ]
        if writer.preempted:
            history.append(f'"{writer.name}" was preempted at step {writer.preempted}')
        return _Flaw(start, end, ids, _UNWRITTEN, history, _PREEMPTION if writer.preempted else "")
    return None


def _blank(stretch: Stretch) -> _Flaw:
    where, history, symptom = blocks(stretch.blocks), [], ""
    if withdrawal := stretch.withdrawal:
        symptom = _PREEMPTION
        history = [
            f"{where} entered the prefix cache on allocation, at step {withdrawal.step}",
            f"that step then preempted {quoted(withdrawal.names)} instead of running it",
        ]
    if stretch.frozen_at is not None:
        symptom = symptom or "a block copied before it is filled"
        history.append(f"{where} is copied at the start of the step, before anything fills it")
    if writer := stretch.writer:
        history.append(
            f'{where}: last written by "{writer.name}", admitted at step {writer.admitted}'
        )
    else:
        history.append(f"no request has ever written {where}")
    owner = writer.name if writer else ""
    return _Flaw(stretch.start, stretch.end, stretch.blocks, _UNWRITTEN, history, symptom, owner)
