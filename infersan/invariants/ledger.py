"""The scheduler-side books, kept from what workers were sent and what they returned."""

from collections import deque
from collections.abc import Mapping

from infersan.events import Admission, BlockId, CacheLayout, RequestId, Schedule, Tables
from infersan.invariants.blocks import Blocks
from infersan.invariants.facts import (
    Conflict,
    Dispatched,
    Hit,
    Jump,
    Sampled,
    Snapshot,
    Unbacked,
    Withdrawal,
)
from infersan.invariants.fingerprint import Fingerprinter
from infersan.invariants.sequence import Sequence


class Ledger:
    """Writes are provisional at `dispatch` and settled at `commit`, which come in step order.

    The ledger judges nothing: it notes where a step departs from the books, and rules decide
    what that means. A decode row costs the same at any context length and pool size.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.live: dict[RequestId, Sequence] = {}
        self.blocks = Blocks(layout, self.live)
        self.in_flight: deque[Dispatched] = deque()
        self.step = 0
        self.weights_epoch = 0
        self.adapters: dict[int, dict[int, int]] = {}  # id: each rank's digest of its weights
        self._serial = 0
        self._widest = max((group.block_size for _, group in self.blocks.groups), default=0)
        self._printer = None
        if layout.hit_unit:
            self._printer = Fingerprinter(layout.max_tokens, layout.hit_unit)

    def dispatch(self, schedule: Schedule) -> Dispatched:
        self.step += 1
        counts, live = schedule.counts, self.live
        step = Dispatched(self.step, schedule.drafts)
        if schedule.finished or schedule.preempted or schedule.admissions or schedule.journal:
            self._turn_over(schedule, step)
        copies = {}
        if schedule.copies:  # all made at once, before the step writes anything
            copies = {to: self.blocks.snapshot(source) for to, source in schedule.copies.items()}

        rows, serials, sizes = step.rows, step.serials, step.counts
        step.starts += schedule.starts
        for request, start, appended in zip(
            schedule.running, schedule.starts, schedule.appended, strict=True
        ):
            rows[request] = sequence = live[request]
            serials.append(sequence.serial)
            sizes.append(count := counts[request])
            end = start + count
            if (
                appended is not None
                or start != sequence.cursor
                or end > sequence.capacity
                or start < sequence.known
            ):
                self._extend(sequence, start, end, appended, step)
            sequence.cursor = end
        for admission in schedule.admissions:
            self._admit(admission, counts[admission.request], copies, step)
        for request, proposal in schedule.drafts.items():
            sequence = rows[request]
            sequence.speculated = True
            sequence.drafts += len(proposal)
            step.drafts += len(proposal)
        self.in_flight.append(step)
        return step

    def commit(self, tokens: Mapping[RequestId, list[int]]) -> Sampled:
        """Settle the oldest step in flight with the tokens that its rows sampled."""
        step = self.in_flight[0]
        proposals, misplaced = step.proposals, []
        for (request, sequence), count in zip(step.rows.items(), step.counts, strict=True):
            sampled = tokens.get(request)
            if proposals and (proposal := proposals.get(request)):
                sequence.drafts -= len(proposal)
                rejected = len(proposal) + 1 - len(sampled) if sampled else 0
                sequence.cursor -= rejected
                count -= rejected
            sequence.done = done = sequence.done + count
            if sampled:
                own = sequence.tokens
                own.fromlist(sampled)
                if done + 1 != len(own) and not sequence.unknown:
                    misplaced.append((sequence, done + 1 - len(own)))
        for sequence in step.admitted:
            if adapter := sequence.origin.adapter:
                sequence.adapter_digest = sorted(self.adapters.get(adapter.id, {}).items()) or None
        if step.orphans:  # their tokens are for nobody, not for a new request with the same id
            tokens = {r: sampled for r, sampled in tokens.items() if r not in step.orphans}
        return Sampled(step, tokens, misplaced)

    def retire(self) -> None:
        """Forget the oldest step. No verdict can now name a sequence released before it."""
        for sequence in self.in_flight.popleft().released:
            sequence.seal(self._printer, self._widest)

    def open_sequences(self) -> list[Sequence]:
        """Those that are live or that a step in flight may yet deliver for, oldest first."""
        released = [sequence for step in self.in_flight for sequence in step.released]
        return sorted([*self.live.values(), *released], key=lambda sequence: sequence.serial)

    def _turn_over(self, schedule: Schedule, step: Dispatched) -> None:
        """Releases come before the pool's journal: a block may be freed and granted in a step."""
        withdrawn = []
        for request in schedule.preempted:
            if sequence := self._release(request, step):
                sequence.preempted = step.step
                withdrawn.append(sequence.name)
                if not (sequence.unknown or sequence.origin.continues):
                    sequence.origin.history = sequence.tokens  # steps in flight still add to it
        for request in schedule.finished:
            self._release(request, step)
            for earlier in self.in_flight:
                if request in earlier.rows:
                    earlier.orphans.append(request)
        for admission in schedule.admissions:  # a streaming session returns without leaving
            self._release(admission.request, step)
        if schedule.journal:
            withdrawal = Withdrawal(step.step, withdrawn) if withdrawn else None
            step.conflicts += self.blocks.apply(schedule.journal, withdrawal)

    def _release(self, request: RequestId, step: Dispatched) -> Sequence | None:
        sequence = self.live.pop(request, None)
        if sequence is not None:
            self.blocks.release(sequence)
            step.released.append(sequence)
        return sequence

    def _admit(
        self, admission: Admission, count: int, copies: Mapping[BlockId, Snapshot], step: Dispatched
    ) -> None:
        self._serial += 1
        sequence = Sequence(self._serial, step.step, admission, self.weights_epoch)
        start = admission.start
        history, sequence.origin.history = sequence.origin.history, None
        if history is not None and history[: sequence.known] != sequence.tokens:
            step.rewritten.append(sequence)
        if start:
            stretches = self.blocks.adopt(sequence, copies)
            sequence.sources = [
                (s.writer, s.end) for s in stretches if s.content == "own" and s.writer
            ]
            step.hits.append(Hit(sequence, stretches, self._printer))
        for g, group in self.blocks.groups:
            self._claim(sequence, g, start // group.block_size, step)
        self.live[admission.request] = step.rows[admission.request] = sequence
        step.admitted.append(sequence)
        step.serials.append(sequence.serial)
        step.starts.append(start)
        step.counts.append(count)
        step.appended.append((sequence.serial, admission.tables))
        self._extend(sequence, start, start + count, None, step)
        sequence.cursor = start + count

    def _extend(
        self, sequence: Sequence, start: int, end: int, appended: Tables | None, step: Dispatched
    ) -> None:
        """All that is not a plain decode row."""
        if start != sequence.cursor:
            if self.layout.has_loads and start < sequence.cursor:
                sequence.unknown = True
            if not sequence.unknown:
                step.jumps.append(Jump(sequence, sequence.cursor, start))
            sequence.done += start - sequence.cursor
        if start < sequence.known:
            step.prefills += 1
        if appended is not None:
            step.appended.append((sequence.serial, appended))
            for table, blocks in zip(sequence.tables, appended, strict=True):
                table += blocks
            for g, _ in self.blocks.groups:
                if appended[g]:
                    self._claim(sequence, g, len(sequence.tables[g]) - len(appended[g]), step)
        if end > sequence.capacity:
            sequence.capacity = self.blocks.capacity(sequence, start, 2 * self.layout.max_tokens)
            if end > sequence.capacity:
                step.unbacked.append(Unbacked(sequence, max(start, sequence.capacity), end))

    def _claim(self, sequence: Sequence, g: int, first: int, step: Dispatched) -> None:
        if taken := self.blocks.claim(sequence, g, first):
            others = (other for other in self.live.values() if other is not sequence)
            holders = self.blocks.holders_of(taken, others)
            # The grant of these blocks was seen a moment ago; the claim says who got them.
            step.conflicts = [
                conflict
                for conflict in step.conflicts
                if conflict.claimant or not set(conflict.blocks) <= set(taken)
            ]
            step.conflicts.append(Conflict("claimed", taken, holders, sequence))
