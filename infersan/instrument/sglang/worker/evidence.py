"""Turns a launched step into events, once the device's values have arrived."""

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
from infersan.events.device import Addressing, Look, NonFinite, Row, Unsaved, Write
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.invariants.shadow.ledger import Ledger

_MOST_WRONG = 64


class Evidence:
    """To the books a page is a block, and with a page size of 1 so is a token's slot."""

    def __init__(self, launch: Launch, ledger: Ledger) -> None:
        self._launch = launch
        self._ledger = ledger
        self._size = ledger.layout.groups[0].block_size
        self._lasts: list[int] = []
        self._stretches: dict[RequestId, tuple[int, Any]] = {}
        self._journal: PoolJournal | None = None
        if launch.slots:
            lasts, *parts = launch.slots.open()
            self._lasts = lasts.tolist()
            for (request, begin), slots in zip(launch.stretches, parts, strict=False):
                self._stretches[request] = begin, slots
            self._note_pool(parts[len(launch.stretches) :])

    def _note_pool(self, parts: list[Any]) -> None:
        size, grants = self._size, self._launch.grants
        granted: list[BlockId] = []
        for slots in parts[:grants]:  # the others go on in a page that was granted before
            granted += (slots if size == 1 else slots[slots % size == 0] // size).tolist()
        freed = [page for pages in parts[grants:] for page in pages.tolist()]
        if granted or freed:
            loaded = granted if self._ledger.layout.has_loads else []
            self._journal = PoolJournal(granted, freed, loaded)

    def schedule(self) -> Schedule:
        launch, size, live = self._launch, self._size, self._ledger.live
        counts = dict(zip(launch.requests, launch.counts, strict=True))
        schedule = Schedule([], [], [], counts, {}, self._journal)
        appended: list[Tables | None] = []
        admissions = []
        for row, request in enumerate(launch.requests):
            start = launch.starts[row]
            if (tokens := launch.admitted.get(request)) is not None:
                tables = (self._pages(request, 0),) if launch.slots else ([],)
                admissions.append(
                    Admission(request, launch.stays[row].origin, tokens, start, tables)
                )
                continue
            new: list[BlockId] = []
            if launch.slots:
                have = len(live[request].tables[0]) * size
                if launch.counts[row] > 1:
                    new = self._pages(request, have)
                elif start >= have:
                    new = [self._lasts[row] // size]
            schedule.running.append(request)
            schedule.starts.append(start)
            appended.append((new,) if new else None)
        schedule.appended = appended
        repointed = self._repointed()
        if admissions or launch.finished or launch.preempted or repointed:
            leaving = launch.finished, launch.preempted
            schedule.batch_update = BatchUpdate(*leaving, admissions, {}, repointed)
        return schedule

    def _pages(self, request: RequestId, position: int) -> list[BlockId]:
        begin, slots = self._stretches[request]
        first = max(position - begin, -begin % self._size)
        pages: list[BlockId] = (slots[first :: self._size] // self._size).tolist()
        return pages

    def _repointed(self) -> dict[RequestId, Tables]:
        changed = {}
        for request, (begin, _) in self._stretches.items():
            if begin == 0 and request not in self._launch.admitted:
                booked = self._ledger.live[request].tables[0]
                pages = self._pages(request, 0)[: len(booked)]
                if pages != booked[: len(pages)]:
                    changed[request] = (pages,)
        return changed  # type: ignore[return-value]

    def sampled(self) -> list[list[int]]:
        launch = self._launch
        if launch.outputs is None:
            return [[] for _ in launch.requests]
        rows = zip(launch.requests, launch.outputs.open()[0].tolist(), strict=False)
        return [[] if request == launch.unsampled else [token] for request, token in rows]

    def non_finite(self) -> list[object]:
        parcel = self._launch.finite
        flags = parcel.open()[0].tolist() if parcel else []
        rows = [] if all(flags) else [row for row, is_finite in enumerate(flags) if not is_finite]
        return [NonFinite(self._look(), rows)] if rows else []

    def unsaved(self) -> list[object]:
        """The slots of a request that had left before this step may be another's by now."""
        launch = self._launch
        if launch.saved is None:
            return []
        flags = zip(launch.saving, launch.saved.open()[0].tolist(), strict=True)
        rows = [r for r, is_saved in flags if not (is_saved or launch.stays[r].has_left())]
        return [Unsaved(self._look(), rows)] if rows else []

    def addressing(self) -> list[object]:
        """Call once the books have the step. Compares what the model got with the slot table."""
        launch = self._launch
        if launch.inputs is None or launch.slots is None:
            return []
        written, *extents = launch.inputs.open()
        if launch.is_decode and self._is_sound_decode(written, extents):
            return []
        starts, counts = np.array(launch.starts), np.array(launch.counts)
        if launch.is_decode:
            tabled, positions = np.array(self._lasts), starts
        else:
            tabled = np.concatenate([self._slots_of(row) for row in range(len(starts))])
            positions = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(
                len(tabled)
            )
        if len(written) != len(tabled):  # the model laid its tokens out in a way of its own
            launch.inputs = None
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
        starts, size = self._launch.starts, self._size
        wanted = [[start + 1 for start in starts], starts] if extents else []
        return (
            written.tolist() == self._lasts
            and [each.tolist() for each in extents] == wanted
            and (size == 1 or [s % size for s in self._lasts] == [s % size for s in starts])
        )

    def _slots_of(self, row: int) -> Any:
        launch = self._launch
        if launch.counts[row] == 1:
            return self._lasts[row : row + 1]
        begin, slots = self._stretches[launch.requests[row]]
        return slots[launch.starts[row] - begin :]

    def _look(self) -> Look:
        launch, rows, offset = self._launch, [], 0
        for stay, name, start, count in zip(
            launch.stays, launch.requests, launch.starts, launch.counts, strict=True
        ):
            tables = self._ledger.live[name].tables
            rows.append(Row(name, name, offset, count, start, 0, tables, stay.reported))
            offset += count
        return Look(launch.step, rows, late=False)


def _wrong(found: Any, wanted: Any, also: Any = False) -> list[int]:
    indices: list[int] = np.flatnonzero((found != wanted) | also)[:_MOST_WRONG].tolist()
    return indices
