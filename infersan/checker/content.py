"""Sets what the workers' checksums have shown against the ledger."""

from collections.abc import Iterable
from typing import NamedTuple

from infersan import ids
from infersan.events import BlockId
from infersan.events.content import Mismatch, Reader
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import SOUND, Sequence


class Harmed(NamedTuple):
    name: str
    sequence: Sequence | None  # None once the ledger has forgotten it
    start: int
    sent: int  # tokens since then

    @property
    def is_new(self) -> bool:
        return not self.sequence or (self.sequence.bad_from == SOUND and not self.sequence.action)


class Flawed(NamedTuple):
    seen: Mismatch
    harmed: list[Harmed]


def confirm(ledger: Ledger, mismatches: Iterable[Mismatch]) -> list[Flawed]:
    """Call before the step's tokens are committed, since those have not been sent."""
    ledger.catch_up()
    merged: dict[tuple[int, str], Mismatch] = {}
    for seen in mismatches:
        seen.among([block for block in seen.layers if _is_flawed(ledger, seen, block)])
        if seen.layers and (first := merged.setdefault((seen.step, seen.flaw), seen)) is not seen:
            first.layers, first.ranks = seen.layers | first.layers, first.ranks + seen.ranks
            first.readers += seen.readers
    return [Flawed(seen, _harmed(ledger, seen)) for seen in merged.values()]


def _is_flawed(ledger: Ledger, seen: Mismatch, block: BlockId) -> bool:
    is_reused = ledger.blocks.granted_in[block] > seen.step
    if seen.flaw in ("changed", "restored"):
        # A load for the block's next user does not wait for the device, and so not for the sum.
        return not (is_reused and ledger.layout.has_loads)
    return not is_reused and ledger.blocks.must_differ(block, from_blank=seen.flaw == "blank")


def _harmed(ledger: Ledger, seen: Mismatch) -> list[Harmed]:
    sequences = ledger.open_sequences()
    known = {
        (ids.shorten(s.request), s.admitted): s
        for s in (*ledger.blocks.writers_of(range(ledger.layout.num_blocks)), *sequences)
    }
    harmed: dict[object, Harmed] = {}
    for reader in sorted(seen.readers, key=_start):
        key, start = (ids.shorten(reader.request), reader.admitted), _start(reader)
        is_stranger = ledger.is_stranger(reader.request) and reader.is_running
        sequence = ledger.live[reader.request] if is_stranger else known.get(key)
        sent = sequence.sampled_from(start) if sequence else reader.tokens_from(start)
        harmed.setdefault(key, Harmed(reader.name, sequence, start, sent))
    # The worker may not have had the steps that admit these.
    later = [sequence for sequence in sequences if sequence.admitted > seen.step]
    for s in ledger.blocks.holders_of(in_place(ledger, seen), later):
        late = Harmed(s.name, s, s.cached, s.sampled_from(0))
        harmed.setdefault((ids.shorten(s.request), s.admitted), late)
    return [*harmed.values()]


def in_place(ledger: Ledger, seen: Mismatch) -> list[BlockId]:
    """The blocks that have not been handed out again."""
    return [block for block in seen.layers if ledger.blocks.granted_in[block] <= seen.step]


def _start(reader: Reader) -> int:
    return min(reader.starts.values())
