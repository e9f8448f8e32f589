"""Holds what a load brought against its producer's manifest, or against what this engine saved."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from infersan.checker.monitor import Monitor
from infersan.events import BlockId
from infersan.events.transfers import Copies, DigestOrder
from infersan.invariants.shadow.transfers import TransferState
from infersan.invariants.shadow.transit import Compared, Fact, Restored, Transit
from infersan.invariants.transfer import digests


@dataclass
class _Saved:
    group: int
    checksums: Any = None  # uint32 [rank, buffer], once the step that saves it has ended


@dataclass
class _Awaited:
    step: int
    order: DigestOrder
    load: Transit | None  # None for a save
    saved: dict[BlockId, _Saved] | None  # None for a peer's load
    by_rank: dict[int, list[Any]] = field(default_factory=dict)

    def by_block(self) -> Iterator[tuple[BlockId, _Saved, Any]]:
        for g, blocks in enumerate(self.order.blocks):
            sums = np.stack([its[g] for _, its in sorted(self.by_rank.items())])
            for index in range(sums.shape[2]):  # none in a group with no buffers
                if (saved := (self.saved or {}).get(blocks[index])) and saved.group == g:
                    yield blocks[index], saved, sums[..., index].copy()


class Checksums:
    """A store's are kept by slot and not by tokens: the same tokens, computed again or with new
    weights, may differ in their bits, and only the slot tells which of the two a load brings.
    Memory so follows the store's size."""

    def __init__(self, monitor: Monitor, books: TransferState) -> None:
        self._monitor, self._books = monitor, books
        self._slots: dict[int, _Saved] = {}
        self._due: WeakKeyDictionary[Transit, dict[BlockId, _Saved]] = WeakKeyDictionary()
        self._awaited: dict[int, _Awaited] = {}  # by serial

    def copied(self, copies: Copies, step: int) -> None:
        for load in self._books.loads_of(copies.loaded) if copies.loaded else ():
            slots = {block: copies.loaded[block] for block in load.blocks & copies.loaded.keys()}
            self._due[load] = {b: self._slots[s] for b, s in slots.items() if s in self._slots}
        summed = {}
        if order := copies.order:
            summed = {block: _Saved(g) for g, its in enumerate(order.blocks) for block in its}
            self._awaited[order.serial] = _Awaited(step, order, None, summed)
        for slot, block in copies.saved.items():
            if block in summed:
                self._slots[slot] = summed[block]
            else:
                self._slots.pop(slot, None)

    def first_read(
        self, load: Transit, order: DigestOrder, held: Collection[BlockId], step: int
    ) -> None:
        if (due := self._due.pop(load, None)) is not None:
            due = {b: its for b, its in due.items() if b in held and its.checksums is not None}
        if due or load.manifest:
            self._awaited[order.serial] = _Awaited(step, order, load, due)

    def hear(self, rank: int, serial: int, checksums: list[Any]) -> None:
        if awaited := self._awaited.get(serial):
            awaited.by_rank[rank] = checksums

    def ended(self, step: int) -> Iterator[Fact]:
        """Call once the step's verdicts have been heard."""
        for serial in [serial for serial, its in self._awaited.items() if its.step <= step]:
            awaited = self._awaited.pop(serial)
            is_whole = self._books.hears_all and awaited.by_rank.keys() == self._books.caches.keys()
            if awaited.load and awaited.saved is None:
                yield from self._compared(awaited, awaited.load, is_whole)
            elif not is_whole:
                reason = "offloaded blocks of which not every rank gave checksums"
                self._monitor.not_covered(["transfer.content"], reason)
            elif awaited.load:
                yield self._restored(awaited, awaited.load)
            else:
                for _, saved, checksums in awaited.by_block():
                    saved.checksums = checksums

    def _compared(self, awaited: _Awaited, load: Transit, is_whole: bool) -> Iterator[Compared]:
        caches, order, found = self._books.caches, awaited.order, None
        if is_whole and load.manifest and load.manifest.digests:
            found = digests.compare(load.manifest.digests, awaited.by_rank, caches, order.deep)
        if found is None:
            reason = "loads whose checksums are incomplete"
            self._monitor.not_covered(["transfer.lease", "transfer.content"], reason)
        else:
            yield Compared(load, order.deep, found, order.blocks, caches[min(caches)].buffers)

    def _restored(self, awaited: _Awaited, load: Transit) -> Restored:
        fact, ranks = Restored(load, 0, [], [], []), sorted(awaited.by_rank)
        for block, saved, checksums in awaited.by_block():
            fact.compared += 1
            for row, buffer in np.argwhere(checksums != saved.checksums):
                fact.blocks.append(block)
                fact.buffers.append(self._books.caches[ranks[row]].buffers[saved.group][buffer])
                fact.ranks.append(ranks[row])
        return fact
