"""The memory that the host shares with a step's check, and the tensors that the check reads.

A page has a job and evidence. The job begins with int64: a ticket, three receipts, and `LANE` words
for each cache group. The rest is int32:

- `prompt` [capacity]: by its index in the batch, each token that a row's prompt says it is fed.
- `chosen` [capacity]: the check writes here the token that it saw sampled from each line of logits.
- A `RECORD` for each row, `edges` [rows + 1], `starts`, `slacks` and `given` [rows], which is how
  many of a row's tokens are in `prompt`, and the edges of the rows' lines of logits [rows + 1].

The evidence is int64 [planes, capacity], all `UNSEEN` unless the check has raised the flag, which
is its first entry. It holds no token.

No evidence is also what a check leaves that never ran. So each launch has a new ticket, and the
check writes into the receipts the ticket plus the number of rows, of lines of logits and of
tokens' indices that it has examined.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from msgspec import Struct

UNSEEN = -(1 << 62)
SERIAL = 1 << 32
# The planes of evidence. From `SLOT` on, each group has one of slots and then one of table entries.
FLAG, WANTED, POSITION, LENGTH, END, LOGIT, INDEX, INDEXED_AT = range(8)
FED, READ_LENGTH, SOURCE, CHOICE, SLOT = range(8, 13)
NOT_FINITE, FLAT = 1, 2  # in `LOGIT`
# `CHOICE` holds one of these times `SERIAL`, plus the number of tokens that are likelier.
NO_TOKEN, MASKED, TOP_K, TOP_P, MIN_P, NO_DRAFT = range(1, 7)
TICKET, ROWS_SEEN, LINES_SEEN, TOKENS_SEEN, GROUPS = range(5)  # words of the job
LANE = 9
_NEXT_TICKET = 1 << 24  # more than a launch examines
KINDS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}  # of logits

# What stays the same for a request: its serial, its seat and its seat in `Kept.edits` or -1, flags,
# top-k, and the length up to which it may not stop. Then, as floats, its temperature, top-p, how
# far min-p lets a logit lie below the best, and its repetition, frequency and presence penalties.
RECORD = struct.Struct("6i6f")
WORDS = RECORD.size // 4
JUDGED, HAS_GRAMMAR, SUBTRACTS_FIRST = 1, 2, 4
# A token's marks: it is in the prompt, stops the request, may be a bad word's end, or may be forced
# by a thinking budget. `SAMPLED` is added each time that it is.
IN_PROMPT, STOPS, MAY_BE_BAD, MAY_BE_FORCED, SAMPLED = 1, 2, 4, 8, 16
# Room for the sampler's rounding: relative to a logit, and of top-p's sum.
LOGIT_MARGIN, MASS_MARGIN = 1e-5, 2e-3
LONGEST_ODDS = 60.0  # nats; it keeps a sum of exponentials finite
COMPARED = 16  # halfwords of a hidden state, by which it is told from others


class Group(NamedTuple):
    """A cache group whose slots are checked."""

    number: int
    size: int  # of a block
    entries: int = 0  # in a block table, or 0 if what attention reads is not checked
    window: int = 0  # or 0 if attention reads the whole table
    split: int = 1  # kernel blocks to a block


class Shape(NamedTuple):
    """What stays the same for an engine's life."""

    device: torch.device
    groups: tuple[Group, ...]
    capacity: int  # the most tokens or rows in a batch
    longest: int  # sequence
    seats: int  # the most requests that a worker holds
    vocabulary: int

    @property
    def lanes(self) -> int:
        return max(1, len(self.groups))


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
    ids: torch.Tensor | None = None  # int32
    # For each of `Shape.groups`, if any: the table and the lengths that attention reads, in int32.
    reads: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()


class Choices(Struct, gc=False):
    """What became of the model's output in a step whose host knows each row's lines of logits."""

    hidden: torch.Tensor  # [tokens, width]
    indices: torch.Tensor  # int64 [lines]: the token that each line is computed from
    picked: torch.Tensor  # the hidden states that the head was given
    masked: torch.Tensor  # the logits once grammars have been applied
    sampled: torch.Tensor  # [rows, most]
    counts: torch.Tensor  # int32 [rows]: how many of those are real


class Selection(NamedTuple):
    """A sparse indexer's choices: int32 [tokens, k], each standing for `ratio` positions.

    It may have fewer rows than the batch has tokens.
    """

    indices: torch.Tensor
    ratio: int


def shared(
    shape: Shape, *size: int, fill: int = 0, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """Host memory that the device can read and write in place."""
    pinned = shape.device.type != "cpu"
    with torch.inference_mode(False):
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned).fill_(fill)


def on_device(shape: Shape, *size: int, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(size, dtype=dtype, device=shape.device)


class Kept:
    """What lasts from step to step. The host may change its part while an earlier step is on the
    device, which then raises a suspicion that the rule clears against that step's own rows."""

    def __init__(self, shape: Shape, blocks: int) -> None:
        # The host's: `serial * SERIAL + entry` for the request that may write a block, and by seat
        # the block tables that were scheduled.
        self.owners = shared(shape, shape.lanes, max(1, blocks))
        self.tables = [
            shared(shape, shape.seats, group.entries, dtype=torch.int32) for group in shape.groups
        ]
        # The device's: by seat, `serial * SERIAL + position` and the token last sampled for it.
        self.last = on_device(shape, shape.seats + 1, 2, dtype=torch.int64)
        # int32 [seats, 2, vocabulary]: each token's bias, as the bits of a float, and its marks.
        self.edits: torch.Tensor | None = None


class Page:
    def __init__(self, shape: Shape) -> None:
        words, capacity = GROUPS + LANE * shape.lanes, shape.capacity
        self.header = 8 * (words + capacity)  # where the rows begin
        self.job = shared(shape, words + capacity + (WORDS + 5) * shape.seats // 2 + 2)
        self.evidence = shared(shape, SLOT + 2 * shape.lanes, capacity, fill=UNSEEN)
        self.addresses = self.job.data_ptr(), self.evidence.data_ptr()
        self.bytes = self.job.numpy().data.cast("B")
        self._words = self.bytes.cast("q")
        lists = self.bytes[8 * words : self.header].cast("i")
        self.prompt, self.chosen = lists[:capacity], lists[capacity:]
        self.chosen_tensor = self.job[words : words + capacity].view(torch.int32)[capacity:]
        self._ticket = 0
        self.planes = self.evidence.numpy()
        self.flag = self.planes[FLAG].data
        self.lanes_at: object = None  # what the groups' words were last written for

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
        """What each plane holds, by token, row or line. Leaves the page clean."""
        seen = [(plane, (plane != UNSEEN).nonzero()[0]) for plane in self.planes]
        found = [dict(zip(at.tolist(), plane[at].tolist(), strict=True)) for plane, at in seen]
        self.planes.fill(UNSEEN)
        return found
