"""The scheduler's shadow state, kept from what workers were sent and what they returned."""

from collections import deque
from collections.abc import Mapping
from itertools import chain

from infersan.events import (
    Admission,
    BatchUpdate,
    BlockId,
    CacheLayout,
    Checkpoint,
    MemoryChange,
    PoolJournal,
    RequestId,
    Schedule,
    StateCalls,
    Tables,
)
from infersan.invariants.shadow import recurrence
from infersan.invariants.shadow.blocks import Blocks
from infersan.invariants.shadow.facts import (
    AdapterHit,
    Conflict,
    Crossing,
    Detached,
    Dispatched,
    Hit,
    Jump,
    Lost,
    Misplaced,
    Notes,
    Rewritten,
    Rows,
    Snapshot,
    Stretch,
    Unbacked,
    UpdatedHit,
    Verified,
    Withdrawal,
    hits_of,
)
from infersan.invariants.shadow.sequence import SOUND, Sequence

_MOST_RECENT = 64


class Ledger:
    """Writes are provisional at `dispatch` and settled at `commit`, which come in step order.

    The ledger judges nothing: it notes where a step departs from its state, and rules decide
    what that means. A decode row costs the same at any context length and pool size.

    A ledger may begin in mid-run, `after` steps that it did not see. A row that was admitted in
    one of those is a stranger: its tokens, its tables and what it writes are unknown.
    """

    def __init__(self, layout: CacheLayout, after: int = 0) -> None:
        self.layout = layout
        self.live: dict[RequestId, Sequence] = {}
        self.blocks = Blocks(layout, self.live, is_new=not after)
        self.in_flight: deque[Dispatched] = deque()
        self.step = self._after = after
        self.weights_epoch = 0  # the first step after the last weight update
        self._lost_before = 0  # and after the last loss of the cache
        self.adapters: dict[int, dict[int, int]] = {}  # id: each rank's digest of its weights
        self.states: dict[int, StateCalls] = {}  # by rank, for the step about to be committed
        self._recurrent = next((g for g in layout.groups if g.kind == "recurrent"), None)
        self._crossings: list[Crossing] = []  # of the last step that had tokens
        self._serial = after << 16  # past those that an earlier ledger has put in the trace
        self._rewindable = 0  # the last serial that a failed load may rewind
        self._rows = Rows([], [], [])  # of the last step
        # While the same rows only decode, their tokens are kept by step: adding them to each
        # sequence in turn would miss the processor's cache once a row.
        self._steady: Rows | None = None
        self._recent: list[list[int]] = []

    def dispatch(self, schedule: Schedule) -> Dispatched:
        self.step = number = self.step + 1
        rows, counts, batch_update = self._rows, schedule.counts, schedule.batch_update
        notes = None
        if batch_update or rows.requests != schedule.running:
            self.catch_up()
            try:
                sequences = [*map(self.live.__getitem__, schedule.running)]
            except KeyError:
                if not self._after:
                    raise
                notes = Notes(strangers=self._meet(schedule))
                sequences = [*map(self.live.__getitem__, schedule.running)]
            self._rows = rows = Rows([*schedule.running], sequences, [s.serial for s in sequences])
        sizes = [*counts.values()]
        if [*counts] != rows.requests:
            sizes = [*map(counts.__getitem__, rows.requests)]
        step = Dispatched(number, rows, schedule.starts, sizes, schedule.drafts, notes)
        if batch_update:
            step.starts = [*step.starts]  # admissions are added to it
            copies = self._turn_over(batch_update, schedule.journal, step)
        elif schedule.journal and (conflict := self.blocks.apply(schedule.journal, None, number)):
            step.note().conflicts.append(conflict)

        starts, appended, row = step.starts, schedule.appended, 0
        for sequence in rows.sequences:
            start = starts[row]
            end = start + sizes[row]
            if appended[row] is not None or start != sequence.cursor or end > sequence.plain_until:
                self._extend(sequence, start, end, appended[row], step)
            sequence.cursor = end
            row += 1
        if batch_update:
            for admission in batch_update.admissions:
                self._admit(admission, counts[admission.request], copies, step)
            # These come last, because no hit of this step can read them.
            for g, checkpoints in batch_update.checkpoints.items():
                self._detach(g, checkpoints, step)

        if step.drafts:
            for request, drafts in step.drafts.items():
                sequence = self.live[request]
                sequence.speculated = True
                sequence.drafts += len(drafts)
        else:
            step.is_decode = sizes.count(1) == len(sizes)
        if (notes := step.notes) and notes.conflicts:
            # Causes before effects; and a claim names both parties, which a grant cannot.
            notes.facts[:0] = sorted(notes.conflicts, key=lambda c: c.claimant is None)
        self.in_flight.append(step)
        return step

    def is_stranger(self, request: RequestId) -> bool:
        """Whether the request is running, and was admitted before this ledger began."""
        return request in self.live and self.live[request].admitted <= self._after

    def _meet(self, schedule: Schedule) -> list[Sequence]:
        strangers = []
        for request, start in zip(schedule.running, schedule.starts, strict=True):
            if request not in self.live:
                self._serial += 1
                self.live[request] = stranger = Sequence.stranger(
                    self._serial, self._after, request, start, len(self.layout.groups)
                )
                strangers.append(stranger)
        return strangers

    def commit(
        self, step: Dispatched, requests: list[RequestId], sampled: list[list[int]]
    ) -> list[object]:
        """Settle the oldest step in flight with what its rows sampled. Returns the facts."""
        rows = step.rows
        if requests != rows.requests or len(sampled) != len(requests):
            by_request = dict(zip(requests, sampled))
            sampled = [by_request.get(request) or [] for request in rows.requests]
        if rows is self._steady and step.is_decode:
            flat = []
            try:
                for (token,) in sampled:
                    flat.append(token)
            except ValueError:  # a row has no token, or several
                pass
            else:
                step.sampled, step.lengths = flat, step.counts
                self._recent.append(flat)
                if len(self._recent) == _MOST_RECENT:
                    self.catch_up()
                    self._steady = rows
                return []
        self.catch_up()
        return self._settle(step, sampled)

    def _settle(self, step: Dispatched, sampled: list[list[int]]) -> list[object]:
        rows, counts = step.rows, step.counts
        facts: list[object] = []
        if self._recurrent:
            size = self._recurrent.block_size
            facts.append(ran := recurrence.advance(self.in_flight, sampled, size, self.states))
            if step.counts:
                ran.hits += recurrence.confirm(self._crossings, self.states, self.in_flight, size)
                self._crossings = ran.crossings
            self.states = {}
        if step.drafts:
            counts = self._roll_back(step, sampled, facts)
        step.sampled, step.lengths = [*chain(*sampled)], counts
        for sequence, count, tokens in zip(rows.sequences, counts, sampled):
            sequence.tokens.fromlist(tokens)
            if len(tokens) != count or sequence.ahead:
                if step.lengths is counts:
                    step.lengths = [*map(len, sampled)]
                sequence.ahead += count - len(tokens)
                if tokens and sequence.ahead and not sequence.unknown:
                    facts.append(Misplaced(sequence, sequence.ahead))
        if step.notes and step.notes.admitted:
            facts += self._learn_adapters(step.notes)
        if rows is self._rows and step.lengths is counts and not facts:
            self._steady = rows
        return facts

    def catch_up(self) -> None:
        """Hand each sequence its recent tokens. Call before anything reads them."""
        if self._steady and self._recent:
            for sequence, tokens in zip(self._steady.sequences, zip(*self._recent)):
                sequence.tokens.extend(tokens)
            self._recent = []
        self._steady = None

    def load_failed(self) -> None:
        """The engine may now take any live sequence back to before the blocks in question."""
        self._rewindable = self._serial

    def memory_changed(self, change: MemoryChange) -> list[object]:
        """The steps from the change on were dispatched before it was known. Returns the facts."""
        facts: list[object] = []
        after = [step for step in self.in_flight if step.step >= change.step]
        if change.weights_since >= max(self.weights_epoch, 1):  # else it is known already
            self.weights_epoch = change.step
            for hit in hits_of(after):
                hit.weights_epoch = max(hit.weights_epoch, change.step)
                facts.append(UpdatedHit(hit))
        if change.cache_lost and change.step > self._lost_before:
            self._lost_before = change.step
            lost = set(self.blocks.lose(change.step))
            readers = [s for step in after for s in step.rows.sequences if s.admitted < change.step]
            readers += [
                hit.reader
                for hit in hits_of(after)
                if any(not lost.isdisjoint(stretch.blocks) for stretch in hit.stretches)
            ]
            if readers:
                facts.append(Lost([*dict.fromkeys(readers)], change.step, [*lost]))
            for sequence in self.live.values():  # one that sits these steps out is named later
                sequence.plain_until = 0
        return facts

    def retire(self) -> None:
        """Forget the oldest step. No finding can now name a sequence released before it."""
        if notes := self.in_flight.popleft().notes:
            for sequence in notes.released:
                self.blocks.seal(sequence)

    def open_sequences(self) -> list[Sequence]:
        """Those that are live or that a step in flight may yet deliver for, oldest first."""
        self.catch_up()
        released = [s for step in self.in_flight if step.notes for s in step.notes.released]
        return sorted([*self.live.values(), *released], key=lambda sequence: sequence.serial)

    def _roll_back(
        self, step: Dispatched, sampled: list[list[int]], facts: list[object]
    ) -> list[int]:
        """Returns how many positions each row keeps."""
        kept, verified = [], []
        for sequence, count, tokens in zip(step.rows.sequences, step.counts, sampled):
            if drafts := step.drafts.get(sequence.request):
                verified.append((sequence, drafts, tokens))
                rejected = len(drafts) + 1 - len(tokens) if tokens else 0
                sequence.drafts -= len(drafts)
                sequence.cursor -= rejected
                count -= rejected
            kept.append(count)
        facts.append(Verified(verified))
        return kept

    def _learn_adapters(self, notes: Notes) -> list[AdapterHit]:
        for sequence in notes.admitted:
            if adapter := sequence.origin.adapter:
                sequence.adapter_digest = sorted(self.adapters.get(adapter.id, {}).items()) or None
        return [AdapterHit(f) for f in notes.facts if type(f) is Hit and f.reader.origin.adapter]

    def _turn_over(
        self, batch_update: BatchUpdate, journal: PoolJournal | None, step: Dispatched
    ) -> dict[BlockId, Snapshot]:
        """Releases come before the pool's journal: a block may be freed and granted in a step.

        Returns the sources of the step's copies, which are made before it writes anything.
        """
        notes, withdrawn = step.note(), []
        for request in batch_update.preempted:
            if sequence := self._release(request, notes):
                sequence.preempted = step.step
                withdrawn.append(sequence.name)
                if not (sequence.unknown or sequence.origin.continues):
                    # Steps in flight still add to these tokens.
                    sequence.origin.history = step.step, sequence.tokens
        for request in batch_update.finished:
            self._release(request, notes)
        for earlier in self.in_flight if batch_update.finished else ():
            if orphans := set(batch_update.finished).intersection(earlier.rows.requests):
                earlier.note().orphans += tuple(orphans)
        for admission in batch_update.admissions:  # a streaming session returns without leaving
            self._release(admission.request, notes)
        withdrawal = Withdrawal(step.step, withdrawn) if withdrawn else None
        moved = [
            (self.live[request], self.blocks.repoint(self.live[request], tables))
            for request, tables in batch_update.repointed.items()
            if not self._after or (request in self.live and not self.is_stranger(request))
        ]
        if journal and (conflict := self.blocks.apply(journal, withdrawal, step.step)):
            notes.conflicts.append(conflict)
        for sequence, entries in moved:
            self._hit(sequence, self.blocks.contents(sequence, entries), notes)
        copies = {
            to: self.blocks.snapshot(source, step) for to, source in batch_update.copies.items()
        }
        for to, source in copies.items():
            self.blocks.copy(source, to)
        return copies

    def _release(self, request: RequestId, notes: Notes) -> Sequence | None:
        sequence = self.live.pop(request, None)
        if sequence is not None:
            self.blocks.release(sequence)
            notes.released.append(sequence)
        return sequence

    def _admit(
        self, admission: Admission, count: int, copies: Mapping[BlockId, Snapshot], step: Dispatched
    ) -> None:
        self._serial += 1
        sequence = Sequence.admit(self._serial, step.step, admission)
        start, notes = admission.start, step.note()
        history, sequence.origin.history = sequence.origin.history, None
        if history and history[0] > self._after and history[1][: sequence.known] != sequence.tokens:
            notes.facts.append(Rewritten(sequence))
        if start:
            self._hit(sequence, self.blocks.adopt(sequence, copies, step), notes)
        if taken := self.blocks.claim(sequence):
            self._contested(sequence, taken, notes)
        self.live[admission.request] = sequence
        step.rows.requests.append(admission.request)
        step.rows.sequences.append(sequence)
        step.rows.serials.append(sequence.serial)
        step.starts.append(start)
        step.counts.append(count)
        notes.admitted.append(sequence)
        notes.appended.append((sequence.serial, admission.tables))
        self._extend(sequence, start, start + count, None, step)
        sequence.cursor = start + count

    def _detach(
        self, g: int, checkpoints: Mapping[RequestId, Checkpoint], step: Dispatched
    ) -> None:
        if self.layout.groups[g].kind != "recurrent":
            return
        notes = step.note()
        for sequence, start in zip(step.rows.sequences, step.starts, strict=True):
            if sequence.request in checkpoints:
                offset, block = checkpoints[sequence.request]
                if sequence.admitted <= self._after:
                    self.blocks.forget([block])
                    continue
                if self.blocks.still_held([block]):
                    self._contested(sequence, [block], notes)
                state = self.blocks.detach(sequence, g, start + offset, block)
                notes.detached.append(Detached(g, sequence, start, state))

    def _hit(self, sequence: Sequence, stretches: list[Stretch], notes: Notes) -> None:
        sequence.sources += [
            (s.writer, s.end) for s in stretches if s.content == "own" and s.writer
        ]
        notes.facts.append(Hit(sequence, stretches, self.weights_epoch))

    def _extend(
        self, sequence: Sequence, start: int, end: int, appended: Tables | None, step: Dispatched
    ) -> None:
        """All that is not a plain decode row."""
        notes = step.notes or step.note()
        if start != sequence.cursor:
            self.catch_up()
            if start < sequence.cursor and sequence.serial <= self._rewindable:
                sequence.unknown = True
            if not sequence.unknown:
                notes.facts.append(Jump(sequence, sequence.cursor, start))
            sequence.ahead += start - sequence.cursor
        if sequence.admitted < self._lost_before and sequence.bad_from == SOUND:
            held = [block for table in sequence.tables for block in table]
            notes.facts.append(Lost([sequence], self._lost_before, held))
        if appended is not None:
            notes.appended.append((sequence.serial, appended))
            if sequence.admitted <= self._after:
                self.blocks.forget(chain(*appended))
            elif taken := self.blocks.append(sequence, appended):
                self._contested(sequence, taken, notes)
        sequence.plain_until = capacity = min(sequence.backed)
        if end > capacity:
            notes.facts.append(Unbacked(sequence, max(start, capacity), end))
        if start < sequence.known:
            notes.prefills += 1
            if self._recurrent:
                recurrence.prefilled(sequence, start, min(end, sequence.known), self._recurrent)
            if end < sequence.known:
                sequence.plain_until = 0

    def _contested(self, claimant: Sequence, taken: list[BlockId], notes: Notes) -> None:
        others = (other for other in self.live.values() if other is not claimant)
        holders = self.blocks.holders_of(taken, others)
        # The grant of these blocks was seen a moment ago; the claim says who got them.
        notes.conflicts = [
            conflict
            for conflict in notes.conflicts
            if conflict.claimant or not set(conflict.blocks) <= set(taken)
        ]
        notes.conflicts.append(Conflict("claimed", taken, holders, claimant))
