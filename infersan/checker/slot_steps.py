"""Reads a step whose block tables came from the device, a slot for each token."""

from array import array
from typing import Any

import numpy as np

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
from infersan.events.slots import SlotStep
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence

_MOST_WRONG = 64


class SlotEvidence:
    """To the ledger a page is a block, and with a page size of 1 so is a token's slot."""

    def __init__(self, step: SlotStep, ledger: Ledger) -> None:
        self._step = step
        self._ledger = ledger
        self._size = ledger.layout.groups[0].block_size
        self._lasts: list[int] = []
        self._stretches: dict[RequestId, tuple[int, Any]] = {}
        self._journal: PoolJournal | None = None
        if step.slots:
            lasts, *parts = step.slots
            self._lasts = lasts.tolist()
            for (request, begin), slots in zip(step.stretches, parts, strict=False):
                self._stretches[request] = begin, slots
            self._note_pool(parts[len(step.stretches) :])

    def _note_pool(self, parts: list[Any]) -> None:
        size, grants = self._size, self._step.grants
        granted: list[BlockId] = []
        for slots in parts[:grants]:  # the others go on in a page that was granted before
            granted += (slots if size == 1 else slots[slots % size == 0] // size).tolist()
        freed = [page for pages in parts[grants:] for page in pages.tolist()]
        if granted or freed:
            loaded = granted if self._ledger.layout.has_loads else []
            self._journal = PoolJournal(granted, freed, loaded)

    def schedule(self) -> Schedule:
        step, size = self._step, self._size
        counts = dict(zip(step.requests, step.counts, strict=True))
        schedule = Schedule([], [], [], counts, {}, self._journal, step=step.step)
        appended: list[Tables | None] = []
        admissions = []
        for row, request in enumerate(step.requests):
            start = step.starts[row]
            if admitted := step.admitted.get(request):
                tables = (self._pages(request, 0),) if step.slots else ([],)
                admissions.append(Admission(request, *admitted, start, tables))
                continue
            new: list[BlockId] = []
            if step.slots:
                known = self._known(request)
                have = len(known.tables[0]) * size if known else -(-start // size) * size
                if step.counts[row] > 1:
                    new = self._pages(request, have)
                elif start >= have:
                    new = [self._lasts[row] // size]
            schedule.running.append(request)
            schedule.starts.append(start)
            appended.append((new,) if new else None)
        schedule.appended = appended
        repointed = self._repointed()
        if admissions or step.finished or step.preempted or repointed:
            leaving = step.finished, step.preempted
            schedule.batch_update = BatchUpdate(*leaving, admissions, {}, repointed)
        return schedule

    def _known(self, request: RequestId) -> Sequence | None:
        return None if self._ledger.is_stranger(request) else self._ledger.live.get(request)

    def _pages(self, request: RequestId, position: int) -> list[BlockId]:
        begin, slots = self._stretches[request]
        first = max(position - begin, -begin % self._size)
        pages: list[BlockId] = (slots[first :: self._size] // self._size).tolist()
        return pages

    def _repointed(self) -> dict[RequestId, Tables]:
        changed = {}
        for request, (begin, _) in self._stretches.items():
            if not begin and self._known(request) and request not in self._step.admitted:
                recorded = self._ledger.live[request].tables[0]
                pages = self._pages(request, 0)[: len(recorded)]
                if pages != recorded[: len(pages)]:
                    changed[request] = (pages,)
        return changed  # type: ignore[return-value]

    def sightings(self) -> list[Sighting]:
        """Call once the ledger has the step."""
        step, seen = self._step, self._addressing()
        if step.unsaved:
            seen.append(Unsaved(self._look(), step.unsaved))
        if step.finite and not all(step.finite):
            rows = [row for row, is_finite in enumerate(step.finite) if not is_finite]
            seen.append(NonFinite(self._look(), rows))
        return seen

    def _addressing(self) -> list[Sighting]:
        """Compares what the model got with the slot table."""
        step = self._step
        if step.inputs is None or step.slots is None:
            return []
        written, *extents = step.inputs
        if step.is_decode and self._is_sound_decode(written, extents):
            return []
        starts, counts = np.array(step.starts), np.array(step.counts)
        if step.is_decode:
            tabled, positions = np.array(self._lasts), starts
        else:
            tabled = np.concatenate([self._slots_of(row) for row in range(len(starts))])
            positions = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(
                len(tabled)
            )
        if len(written) != len(tabled):  # the model laid its tokens out in a way of its own
            step.inputs = None
            return []
        slots = _wrong(written, tabled, written % self._size != positions % self._size)
        lengths = _wrong(extents[0], starts + counts) if extents else []
        places = _wrong(extents[1], positions) if extents else []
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
        step = self._step
        if step.counts[row] == 1:
            return self._lasts[row : row + 1]
        begin, slots = self._stretches[step.requests[row]]
        return slots[step.starts[row] - begin :]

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
