"""An engine's own store: holds what is loaded from a slot against what was saved to it."""

import os
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from infersan.checker.monitor import Monitor
from infersan.checker.transfer.producer import checked_blocks
from infersan.events import BlockId, Tables
from infersan.events.transfers import Copies, DigestOrder
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.transfers import TransferState
from infersan.invariants.shadow.transit import Restored, Transit


@dataclass(eq=False)
class _Saved:
    group: int
    checksums: Any = None  # uint32 [rank, buffer], once the step that saves it has ended


@dataclass
class _Ordered:
    step: int
    order: DigestOrder
    saved: list[list[_Saved]]  # parallel to the order's blocks
    load: Transit | None  # None for a save
    checksums: dict[int, list[Any]] = field(default_factory=dict)  # by rank


class Stores:
    """For a store that copies whole blocks bit for bit, and that only this engine writes.

    Checksums are kept by slot and not by tokens: the same tokens, computed again or with new
    weights, may differ in their bits, and only the slot tells which of the two a load brings.
    Memory so follows the store's size.
    """

    def __init__(
        self, monitor: Monitor, ledger: Ledger, books: TransferState, serial: Callable[[], int]
    ) -> None:
        self._monitor = monitor
        self._ledger = ledger
        self._books = books
        self._serial = serial
        self._random = random.Random()  # the engine's own generator must not move
        self._key = int.from_bytes(os.urandom(8), "little")
        self._slots: dict[int, _Saved] = {}
        self._due: WeakKeyDictionary[Transit, dict[BlockId, _Saved]] = WeakKeyDictionary()
        self._ordered: dict[int, _Ordered] = {}

    def copied(self, copies: Copies, step: int) -> DigestOrder | None:
        """A saved block is summed after the step, in the order of the compute stream: that is
        what a copy gets if it waits as it should."""
        for load in self._books.loads_of(copies.loaded) if copies.loaded else ():
            slots = {block: copies.loaded[block] for block in load.blocks & copies.loaded.keys()}
            self._due[load] = {b: self._slots[s] for b, s in slots.items() if s in self._slots}
        for slot in copies.saved:
            self._slots.pop(slot, None)
        if not copies.saved or self._random.random() >= self._monitor.settings.deep:
            return None
        groups, chosen = self._ledger.layout.groups, []
        for slot, (group, block) in copies.saved.items():
            if group is not None and groups[group].kind not in ("recurrent", "unknown"):
                self._slots[slot] = saved = _Saved(group)
                chosen.append((block, saved))
        return self._order(chosen, step, None)

    def first_read(self, load: Transit, held: Collection[BlockId], step: int) -> DigestOrder | None:
        due = self._due.pop(load, {})
        if load.cause or load.failed:
            return None
        full = checked_blocks(self._ledger.layout, load.needed, load.end, exact=False)
        chosen = [
            (block, saved)
            for group, blocks in enumerate(full)
            for block in blocks
            if (saved := due.get(block)) and saved.group == group and block in held
        ]
        return self._order([pair for pair in chosen if pair[1].checksums is not None], step, load)

    def hear(self, rank: int, serial: int, checksums: list[Any]) -> None:
        if ordered := self._ordered.get(serial):
            ordered.checksums[rank] = checksums

    def ended(self, step: int) -> Iterator[Restored]:
        """Call once the step's verdicts have been heard."""
        books = self._books
        for serial in [serial for serial, its in self._ordered.items() if its.step <= step]:
            ordered = self._ordered.pop(serial)
            if not (books.hears_all and ordered.checksums.keys() == books.caches.keys()):
                reason = "offloaded blocks of which not every rank gave checksums"
                self._monitor.not_covered(["transfer.content"], reason)
            elif ordered.load:
                yield self._compare(ordered, ordered.load)
            else:
                for _, saved, checksums in _by_block(ordered):
                    saved.checksums = checksums

    def _order(
        self, chosen: list[tuple[BlockId, _Saved]], step: int, load: Transit | None
    ) -> DigestOrder | None:
        if not chosen:
            return None
        blocks: Tables = tuple([] for _ in self._ledger.layout.groups)
        saved: list[list[_Saved]] = [[] for _ in blocks]
        for block, its in chosen:
            blocks[its.group].append(block)
            saved[its.group].append(its)
        order = DigestOrder(self._serial(), blocks, self._key, deep=True, before=load is not None)
        self._ordered[order.serial] = _Ordered(step, order, saved, load)
        return order

    def _compare(self, ordered: _Ordered, load: Transit) -> Restored:
        caches, ranks = self._books.caches, sorted(ordered.checksums)
        fact = Restored(load, sum(map(len, ordered.saved)), [], [], [])
        for block, saved, checksums in _by_block(ordered):
            for row, buffer in np.argwhere(checksums != saved.checksums):
                fact.blocks.append(block)
                fact.buffers.append(caches[ranks[row]].buffers[saved.group][buffer])
                fact.ranks.append(ranks[row])
        return fact


def _by_block(ordered: _Ordered) -> Iterator[tuple[BlockId, _Saved, Any]]:
    ranks: Mapping[int, list[Any]] = ordered.checksums
    for group, blocks in enumerate(ordered.order.blocks):
        sums = np.stack([ranks[rank][group] for rank in sorted(ranks)])  # [rank, buffer, block]
        for index in range(sums.shape[2]):  # none in a group with no buffers
            yield blocks[index], ordered.saved[group][index], sums[..., index].copy()
