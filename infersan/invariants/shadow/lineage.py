"""Who and what descends from a fault."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from infersan.events import BlockId, Finding, RequestId
from infersan.invariants.shadow.blocks import OVERWRITTEN
from infersan.invariants.shadow.facts import hits_of
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import SOUND, Sequence

_Readers = Mapping[Sequence, list[tuple[Sequence, int]]]  # who read a writer, and up to where
# These report a hit on what an earlier fault damaged. Other rules find faults of their own there.
_REPORT_DAMAGE = ("kv.written", "state.continuity")


class Damage(NamedTuple):
    affected: list[Sequence]
    were_sound: list[Sequence]  # those of them that no earlier fault had touched
    blocks: set[BlockId]  # to evict


class Lineage:
    """The open sequences at one moment, indexed: a step may have a finding for each of its rows.

    Each index is built when it is first needed, and `inherit` needs none of the whole batch.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._moment = self._now()
        self._searched = False

    @property
    def is_current(self) -> bool:
        return self._moment == self._now()

    def _now(self) -> tuple[int, list[bool]]:
        return self._ledger.step, [step.sampled is None for step in self._ledger.in_flight]

    def condemn(self, finding: Finding, victims: list[Sequence]) -> Damage:
        """Mark the damage in the ledger.

        Sequences admitted from now on need no search: a hit on a marked block is a finding.
        """
        self._ledger.catch_up()
        was_sound = {victim: victim.bad_from == SOUND and not victim.sealed for victim in victims}
        blocks = {*finding.evict, *finding.spoiled}
        if finding.taints:
            self._ledger.blocks.spoil(finding.spoiled)
            for holder in filter(self._has_tokens_coming, self._holders(finding.spoiled)):
                was_sound.setdefault(holder, holder.bad_from == SOUND)
            for sequence in was_sound:
                sequence.bad_from = min(sequence.bad_from, self._first_unsettled(sequence))
            _add_descendants(was_sound, self._readers)
            for sequence in was_sound:
                blocks.update(descendant_blocks(self._ledger, sequence))
        return Damage([*was_sound], [s for s, sound in was_sound.items() if sound], blocks)

    def inherit(self, victim: Sequence, step: int) -> dict[Sequence, bool]:
        """Marks one whose hit in `step` was on known damage, and those that read what it writes
        from then on. Returns whether each was sound. Only the steps in flight can hold those."""
        was_sound, start = {victim: victim.bad_from == SOUND}, victim.cached
        if victim.admitted < step:
            start = max(start, victim.done - victim.speculated)
        victim.bad_from = min(victim.bad_from, start)
        _add_descendants(was_sound, self._recent_readers)
        return was_sound

    def _holders(self, blocks: Collection[BlockId]) -> list[Sequence]:
        if not blocks:
            return []
        among = self._open
        if self._searched:  # one search costs less than the index
            found = {sequence for block in blocks for sequence in self._users.get(block, ())}
            among = sorted(found, key=lambda sequence: sequence.serial)
        self._searched = True
        return self._ledger.blocks.holders_of(blocks, among)

    @cached_property
    def _open(self) -> list[Sequence]:
        return self._ledger.open_sequences()

    @cached_property
    def _users(self) -> dict[BlockId, list[Sequence]]:
        users = defaultdict(list)
        for sequence in self._open:
            for table in sequence.tables:
                for block in table:
                    users[block].append(sequence)
        return users

    @cached_property
    def _readers(self) -> _Readers:
        return _by_source(self._open)

    @cached_property
    def _recent_readers(self) -> _Readers:
        return _by_source(hit.reader for hit in hits_of(self._ledger.in_flight))

    @cached_property
    def _starts(self) -> dict[Sequence, int]:
        """Where each sequence's oldest step in flight began."""
        starts: dict[Sequence, int] = {}
        for step in reversed(self._ledger.in_flight):
            starts.update(zip(step.rows.sequences, step.starts, strict=True))
        return starts

    def _first_unsettled(self, sequence: Sequence) -> int:
        if (start := self._starts.get(sequence)) is None:
            return sequence.done
        # Under async speculation the scheduled start runs ahead of the true one.
        return max(0, min(start, sequence.done - 1 if sequence.speculated else SOUND))

    def _has_tokens_coming(self, sequence: Sequence) -> bool:
        """One that has left the batch is not harmed by what becomes of its blocks afterwards."""
        is_live = self._ledger.live.get(sequence.request) is sequence
        return is_live or bool(sequence.preempted and sequence in self._starts)


def blame(ledger: Ledger, finding: Finding, harmed: list[Sequence], incident: Incident) -> None:
    """Later hits on the finding's blocks, or on what these write, are to join the incident."""
    if finding.taints:
        ledger.blocks.blame(finding.spoiled, OVERWRITTEN, incident)
        ledger.blocks.blame(finding.evict, (finding.invariant, finding.actual), incident)
        for sequence in harmed:
            sequence.incident = sequence.incident or incident


def known_cause(ledger: Ledger, finding: Finding) -> Incident | None:
    """The incident behind a finding about cached blocks, if every one of them has one."""
    if finding.spoiled or finding.recorded or finding.identifier or not finding.taints:
        return None
    blocks, flaw, first = ledger.blocks, (finding.invariant, finding.actual), None
    for block in finding.evict:
        incident = blocks.incidents.get(block, {}).get(flaw)
        if incident is None and finding.invariant in _REPORT_DAMAGE:
            incident = blocks.damaged_by(block)
        if incident is None:
            return None
        first = first or incident
    return first


def since(ledger: Ledger, starts: Mapping[RequestId, int], step: int) -> list[Sequence]:
    """The sequences of these requests that were running at `step` or later, even if they have
    ended; and those that have ended too, after a hit that may have been on their blocks."""
    known = {*ledger.open_sequences(), *ledger.blocks.writers_of(range(ledger.layout.num_blocks))}
    found = (
        s
        for s in known
        if (s.request in starts and not 0 < s.preempted < step)
        or (s.sealed and s.cached and s.admitted >= step > 0)
    )
    return sorted(found, key=lambda sequence: sequence.serial)


def backdate(ledger: Ledger, finding: Finding, victims: list[Sequence]) -> list[BlockId]:
    """Marks them from where they were at the fault. Returns the blocks of those that are sealed."""
    for sequence in victims:
        start = (finding.starts or {}).get(sequence.request, sequence.cached)
        sequence.bad_from, sequence.cause = min(sequence.bad_from, start), finding.invariant
    return ledger.blocks.left_by({sequence for sequence in victims if sequence.sealed})


def _by_source(sequences: Iterable[Sequence]) -> _Readers:
    readers = defaultdict(list)
    for sequence in sequences:
        for source, end in sequence.sources:
            readers[source].append((sequence, end))
    return readers


def _add_descendants(was_sound: dict[Sequence, bool], readers: _Readers) -> None:
    sources = [*was_sound]
    for source in sources:  # which grows
        for reader, end in readers.get(source, ()):
            if source.bad_from < end and (
                reader not in was_sound or reader.cached < reader.bad_from
            ):
                was_sound.setdefault(reader, reader.bad_from == SOUND)
                reader.bad_from = min(reader.bad_from, reader.cached)
                sources.append(reader)


def descendant_blocks(ledger: Ledger, sequence: Sequence) -> list[BlockId]:
    blocks = ledger.blocks.written_by(sequence, sequence.bad_from)
    for table, group in zip(sequence.tables, ledger.layout.groups, strict=True):
        if group.kind == "unknown":  # untracked: evicting a sound block costs only a recompute
            blocks += table
    return blocks
