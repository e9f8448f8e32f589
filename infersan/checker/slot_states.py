"""Whose recurrent state each slot holds, for an engine whose steps come as `SlotStep`."""

import zlib
from typing import NamedTuple

from infersan.events.slots import SlotStep
from infersan.invariants.shadow.facts import Dispatched, ForeignState
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence


class _State(NamedTuple):
    serial: int  # of the sequence that left it
    name: str
    length: int
    prefix: tuple[int, str | None] | None = None  # of a checkpoint: its tokens' checksum and salt


class StateSlots:
    """A slot that no step was seen to write is taken on trust."""

    def __init__(self) -> None:
        self._slots: dict[int, _State] = {}

    def advance(self, event: SlotStep, step: Dispatched, ledger: Ledger) -> list[ForeignState]:
        """Call once the ledger has the step."""
        if event.states is None:  # the step may have written any
            self._slots.clear()
            return []
        own, *cached = (each.tolist() for each in event.states)
        slots, sequences = self._slots, [*map(ledger.live.__getitem__, event.requests)]
        sources, copies, saved = cached or ((), (), ())
        for copy, state in zip(copies, [*map(slots.get, sources)], strict=True):
            self._put(copy, state)
        wrong, left = [], dict[int, _State]()
        for sequence, slot, start, count in zip(
            sequences, own, event.starts, event.counts, strict=True
        ):
            is_new = sequence.admitted == step.step
            state = left.get(slot)  # another row of this step runs there too
            if state is None and (not is_new or (start and cached)):
                state = slots.get(slot)
                if state and _continues(sequence, start, state):
                    state = None
            if state:
                hit = sequence.tables[0][(start - 1) // ledger.layout.groups[0].block_size :][:1]
                pages = hit if is_new and start else []
                wrong.append(ForeignState(sequence, start, slot, state.name, state.length, pages))
            left[slot] = _State(sequence.serial, sequence.name, start + count)
        slots |= left
        for row, slot in enumerate(saved[: len(sequences)]):
            if slot >= 0:
                ledger.catch_up()
                self._put(slot, _checkpoint(event, row, sequences[row]))
        return wrong

    def _put(self, slot: int, state: _State | None) -> None:
        if state:
            self._slots[slot] = state
        else:
            self._slots.pop(slot, None)


def _checkpoint(event: SlotStep, row: int, sequence: Sequence) -> _State | None:
    start, end = event.starts[row], event.starts[row] + event.counts[row]
    length = event.saved_lengths[row] if event.saved_lengths else end
    if sequence.unknown or not start < length <= min(end, len(sequence.tokens)):
        return None
    return _State(sequence.serial, sequence.name, length, _prefix(sequence, length))


def _continues(sequence: Sequence, start: int, state: _State) -> bool:
    if state.serial == sequence.serial:  # how far drafts got is `spec.rollback`'s to judge
        return state.length == start or sequence.speculated
    return state.length == start and state.prefix == _prefix(sequence, start)


def _prefix(sequence: Sequence, length: int) -> tuple[int, str | None]:
    return zlib.crc32(sequence.tokens[:length]), sequence.origin.salt
