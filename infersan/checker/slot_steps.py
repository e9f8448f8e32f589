"""Reads a step whose block tables came from the device, a slot for each token."""

from array import array
from itertools import accumulate
from typing import Any

import numpy as np

from infersan.checker.slot_tables import pools_of
from infersan.events import (
    Admission,
    BatchUpdate,
    BlockId,
    PoolJournal,
    RequestId,
    Schedule,
    Tables,
)
from infersan.events.device import Addressing, Look, NonFinite, Row, Sighting, Unsaved, Write
from infersan.events.slots import SlotResult, SlotStep
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence

_MOST_WRONG = 64
_UNKNOWN = -1  # a slot of a stranger, or one that is missing, which `kv.written` reports


class SlotEvidence:
    def __init__(self, step: SlotStep, ledger: Ledger) -> None:
        self._step = step
        self._ledger = ledger
        self._size = ledger.layout.groups[0].block_size
        self._pools = pools_of(step, ledger.layout)
        self._lasts = self._pools[0].lasts if self._pools else []
        self._drafts: dict[RequestId, list[int]] = {}
        if step.reserved:
            self._place_drafts()

    def _place_drafts(self) -> None:
        """Puts what the device knew in place of the host's guesses."""
        step, width = self._step, self._step.width
        if width:
            step.counts = [width] * len(step.counts)
        offsets = [0, *accumulate(step.counts)]
        inputs = step.inputs if step.inputs and len(step.inputs[0]) == offsets[-1] else []
        positions: list[int] = inputs[2].tolist() if len(inputs) > 2 else []
        tokens: list[int] = inputs[3].tolist() if len(inputs) > 3 else []
        for row in step.reserved:
            request, at = step.requests[row], offsets[row]
            if positions:
                step.starts[row] = positions[at]
            elif request not in step.admitted and (sequence := self._ledger.live.get(request)):
                step.starts[row] = sequence.cursor
            if width > 1:
                self._drafts[request] = tokens[at + 1 : at + width] or [-1] * (width - 1)

    def _journal(self) -> PoolJournal | None:
        granted = [block for pool in self._pools for block in pool.granted]
        freed = [block for pool in self._pools for block in pool.freed]
        loaded = granted if self._ledger.layout.has_loads else []
        return PoolJournal(granted, freed, loaded) if granted or freed else None

    def schedule(self) -> Schedule:
        step, size, pools = self._step, self._size, self._pools
        counts = dict(zip(step.requests, step.counts, strict=True))
        schedule = Schedule([], [], [], counts, self._drafts, self._journal(), step=step.step)
        appended: list[Tables | None] = []
        admissions, reserved_at = [], len(step.requests)
        for row, request in enumerate(step.requests):
            start = step.starts[row]
            if admitted := step.admitted.get(request):
                tables = tuple(pool.blocks(request, 0) for pool in pools)
                tables = tables or tuple([] for _ in self._ledger.layout.groups)
                admissions.append(Admission(request, *admitted, start, tables))
                continue
            new: Tables = ()
            if row in step.reserved:
                indices = range(reserved_at, reserved_at := reserved_at + step.reserved[row])
                new = tuple([*map(pool.block, indices)] for pool in pools)
            elif pools:
                known = self._known(request)
                have = len(known.tables[0]) * size if known else -(-start // size) * size
                if step.counts[row] > 1:
                    new = tuple(pool.blocks(request, have) for pool in pools)
                elif start >= have:
                    new = (*[[pool.block(row)] for pool in pools],)
            schedule.running.append(request)
            schedule.starts.append(start)
            appended.append(new if new and new[0] else None)
        schedule.appended = appended
        repointed = self._repointed()
        if admissions or step.finished or step.preempted or repointed:
            leaving = step.finished, step.preempted
            schedule.batch_update = BatchUpdate(*leaving, admissions, {}, repointed)
        return schedule

    def _known(self, request: RequestId) -> Sequence | None:
        return None if self._ledger.is_stranger(request) else self._ledger.live.get(request)

    def _repointed(self) -> dict[RequestId, Tables]:
        changed = {}
        for request, begin in self._step.stretches:
            if not begin and request not in self._step.admitted and (known := self._known(request)):
                tables = tuple(self._table(known, g) for g in range(len(self._pools)))
                pairs = zip(tables, known.tables, strict=False)
                if any(new != old[: len(new)] for new, old in pairs):
                    changed[request] = tables
        return changed

    def _table(self, known: Sequence, g: int) -> list[BlockId]:
        """As it is now, but for what has left the window, which may have become anything."""
        pool, recorded = self._pools[g], known.tables[g]
        first = max(known.held_from[g], pool.group.first_read(known.cursor) // self._size)
        return recorded[:first] + pool.blocks(known.request, 0)[first : len(recorded)]

    def sightings(self, result: SlotResult) -> list[Sighting]:
        """Call once the ledger has the step."""
        seen = self._addressing()
        if result.unsaved:
            seen.append(Unsaved(self._look(), result.unsaved))
        if result.finite and not all(result.finite):
            rows = [row for row, is_finite in enumerate(result.finite) if not is_finite]
            seen.append(NonFinite(self._look(), rows))
        return seen + result.seen

    def _addressing(self) -> list[Sighting]:
        """Compares what the model got with the slot table."""
        step = self._step
        if step.inputs is None or step.slots is None:
            return []
        written, *extents = step.inputs
        if step.is_decode and not step.reserved and self._is_sound_decode(written, extents):
            return []
        starts, counts = np.array(step.starts), np.array(step.counts)
        if step.is_decode and not step.reserved:
            tabled, positions = np.array(self._lasts), starts
        else:
            tabled = np.concatenate([self._slots_of(row) for row in range(len(starts))])
            positions = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(
                len(tabled)
            )
        if len(written) != len(tabled):  # the model laid its tokens out in a way of its own
            step.inputs = None
            return []
        tabled = np.where(tabled == _UNKNOWN, written, tabled)
        slots = _wrong(written, tabled, written % self._size != positions % self._size)
        lengths, places = self._wrong_extents(extents, starts, counts, positions)
        if not (slots or lengths or places):
            return []
        seen = Addressing(
            self._look(),
            {token: (int(positions[token]), int(extents[1][token])) for token in places},
            {row: int(extents[0][row]) for row in lengths},
            {},
            [Write(0, self._size, t, int(positions[t]), int(written[t])) for t in slots],
            longest=0,
            null_block=self._ledger.layout.null_block,
        )
        return [seen]

    def _wrong_extents(
        self, extents: list[Any], starts: Any, counts: Any, positions: Any
    ) -> tuple[list[int], list[int]]:
        if not extents:
            return [], []
        lengths, found, *chains = extents
        if self._step.width:  # the length of a verification need not count its own tokens
            lengths = np.where(lengths == starts, starts + counts, lengths)
            if not chains:  # in a tree, a draft's position is its depth
                is_possible = (found > np.repeat(starts, counts)) & (found <= positions)
                found = np.where(is_possible, positions, found)
        return _wrong(lengths, starts + counts), _wrong(found, positions)

    def _is_sound_decode(self, written: Any, extents: list[Any]) -> bool:
        """In lists, which for one token a row are several times faster than numpy."""
        starts, size = self._step.starts, self._size
        wanted = [[start + 1 for start in starts], starts] if extents else []
        return (
            written.tolist() == self._lasts
            and [each.tolist() for each in extents] == wanted
            and (size == 1 or [s % size for s in self._lasts] == [s % size for s in starts])
        )

    def _slots_of(self, row: int) -> Any:
        step, size = self._step, self._size
        start, count = step.starts[row], step.counts[row]
        if row in step.reserved:
            table = known.tables[0] if (known := self._known(step.requests[row])) else []
            return [
                table[at // size] * size + at % size if 0 <= at < len(table) * size else _UNKNOWN
                for at in range(start, start + count)
            ]
        if count == 1:
            return self._lasts[row : row + 1]
        begin, slots = self._pools[0].stretches[step.requests[row]]
        return slots[start - begin :]

    def _look(self) -> Look:
        step, rows, offset = self._step, [], 0
        for serial, name, start, count in zip(
            step.serials, step.requests, step.starts, step.counts, strict=True
        ):
            known = self._known(name)
            tables = [array("i", known.tables[0] if known else ())]
            rows.append(Row(name, name, offset, count, start, 0, tables, serial))
            offset += count
        return Look(step.step, rows, late=False)


def _wrong(found: Any, wanted: Any, also: Any = False) -> list[int]:
    indices: list[int] = np.flatnonzero((found != wanted) | also)[:_MOST_WRONG].tolist()
    return indices
