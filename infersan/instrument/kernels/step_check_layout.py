"""The memory that the host shares with a step's check, and the tensors that the check reads.

A page has a job and evidence. The job is int64: a ticket, three receipts, and (address, block size)
for each cache group. Then come int32 `edges` [rows + 1], and `serials`, `starts` and `slacks`
[rows]. The evidence is int64 [planes, capacity], all `UNSEEN` unless the check has raised the
flag, which is its first entry.

No evidence is also what a check leaves that never ran. So each launch has a new ticket, and the
check writes into the receipts the ticket plus the number of rows, of lines of logits and of
tokens' indices that it has examined.

`owners` [groups, blocks] holds `serial * SERIAL + entry` for the request that may write a block.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from msgspec import Struct

UNSEEN = -(1 << 62)
SERIAL = 1 << 32
# The planes of evidence. Each group has a plane of slots, from `SLOT` on.
FLAG, WANTED, POSITION, LENGTH, END, LOGIT, INDEX, INDEXED_AT, SLOT = range(9)
TICKET, ROWS_SEEN, LINES_SEEN, TOKENS_SEEN, GROUPS = range(5)  # words of the job
_NEXT_TICKET = 1 << 24  # more than a launch examines
# The exponent's bits, with the number at the top of a 32-bit word.
EXPONENTS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F800000, torch.float16: 0x7C000000}


class Shape(NamedTuple):
    """What stays the same for an engine's life."""

    device: torch.device
    groups: tuple[tuple[int, int], ...]  # of those whose slots are checked: number, block size
    capacity: int  # the most tokens or rows in a batch
    longest: int  # sequence


class Inputs(Struct, gc=False):
    """A batch's tensors as the model gets them. Only the first `rows` and `tokens` are real."""

    positions: torch.Tensor  # int64
    lengths: torch.Tensor  # int32
    edges: torch.Tensor  # int32
    slots: torch.Tensor | Mapping[int, torch.Tensor]  # int64, by group
    rows: int
    tokens: int
    padded_rows: int
    padded_tokens: int


class Selection(NamedTuple):
    """A sparse indexer's choices: int32 [tokens, k], each standing for `ratio` positions.

    It may have fewer rows than the batch has tokens.
    """

    indices: torch.Tensor
    ratio: int


def shared(shape: Shape, *size: int, fill: int = 0) -> torch.Tensor:
    """Host memory that the device can read and write in place."""
    pinned = shape.device.type != "cpu"
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=pinned).fill_(fill)


class Page:
    def __init__(self, shape: Shape) -> None:
        lanes = max(1, len(shape.groups))
        self.header = 8 * (GROUPS + 2 * lanes)
        self.job = shared(shape, GROUPS + 2 * lanes + 2 * shape.capacity + 1)
        self.evidence = shared(shape, SLOT + lanes, shape.capacity, fill=UNSEEN)
        self.addresses = self.job.data_ptr(), self.evidence.data_ptr()
        self.bytes = self.job.numpy().data.cast("B")
        self._words = self.bytes.cast("q")
        self._ticket = 0
        self.planes = self.evidence.numpy()
        self.flag = self.planes[FLAG].data
        self.slots_at: object = None  # what the header was last written for

    def fill(self, rows: bytes) -> int:
        """Returns the launch's ticket."""
        self.bytes[self.header : self.header + len(rows)] = rows
        self._words[TICKET] = self._ticket = self._ticket + _NEXT_TICKET
        return self._ticket

    def proves(self, ticket: int, rows: int, lines: int, tokens: int) -> bool:
        """Whether the launch with this ticket has examined that much."""
        words = self._words
        return (
            words[ROWS_SEEN] == ticket + rows
            and (not lines or words[LINES_SEEN] == ticket + lines)
            and (not tokens or words[TOKENS_SEEN] == ticket + tokens)
        )

    def take(self) -> list[dict[int, int]]:
        """What each plane holds, by token or row. Leaves the page clean."""
        seen = [(plane, (plane != UNSEEN).nonzero()[0]) for plane in self.planes]
        found = [dict(zip(at.tolist(), plane[at].tolist(), strict=True)) for plane, at in seen]
        self.planes.fill(UNSEEN)
        return found
