"""Which blocks may hold the NaN that reached some requests' logits."""

from infersan.events import BlockId
from infersan.invariants.shadow.facts import Dispatched
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence


def suspects(ledger: Ledger, victims: list[Sequence], step: Dispatched) -> list[BlockId]:
    """All that they read or wrote, less what a row with finite logits read in the same step.

    That spares a shared prefix, and with it the other requests, unless it is the source.
    """
    suspect: set[BlockId] = set()
    sound: set[BlockId] = set()
    named = set(victims)
    for sequence, start in zip(step.rows.sequences, step.starts, strict=True):
        (suspect if sequence in named else sound).update(_in_reach(ledger, sequence, start))
    for victim in victims:
        suspect.update(ledger.blocks.written_by(victim, 0))
    return sorted(suspect - sound - {ledger.layout.null_block})


def _in_reach(ledger: Ledger, sequence: Sequence, start: int) -> list[BlockId]:
    tables = zip(sequence.tables, ledger.layout.groups, strict=False)
    return [
        block
        for table, group in tables
        for block in table[group.first_read(start) // group.block_size :]
    ]
