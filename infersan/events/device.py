"""What a step's look at its device tensors found. A clean step makes none of these events."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from infersan.events import BlockId, Event, RequestId, Tokens

Breach = Literal[
    "no token",
    "masked",
    "top-k",
    "top-p",
    "min-p",
    "no draft",
    "min-tokens",
    "bad word",
    "budget",
    "altered",
]


class Row(Struct):
    """One request in a step, as the host knows it."""

    request: RequestId
    name: str
    offset: int  # of its first token in the batch
    count: int
    start: int  # its first position, if every draft in flight is accepted
    slack: int  # the drafts in flight
    tables: Sequence[Tokens]
    serial: int  # it gets a new one whenever it is admitted
    reported: set[str | int] = set()  # the rules' notes, which the checker keeps for each serial


class Look(Struct):
    step: int
    rows: list[Row]  # none for the dummy batch of an idle rank
    late: bool  # the step's output left before the device had answered
    excused: Sequence[RequestId] = ()  # rows whose own input is not finite


class Write(Struct):
    """A token whose cache slot the device could not confirm. The host's tables decide."""

    group: int
    block_size: int
    token: int  # its index in the batch
    position: int | None  # that it should have; None for padding
    slot: int
    kind: Literal["cache", "state", "draft"] = "cache"  # recurrent state, or a drafter's own KV


class Addressing(Event):
    look: Look
    positions: dict[int, tuple[int, int]]  # by token: the right one, and the device's
    lengths: dict[int, int]  # by row, padding rows included
    ends: dict[int, int]  # by row: where the device takes its tokens to end in the batch
    writes: list[Write]
    longest: int
    null_block: BlockId


class Unsaved(Event):
    look: Look
    rows: list[int]  # whose recurrent state is not in the slot that was to get a copy of it


class NonFinite(Event):
    look: Look
    rows: list[int]
    by_row: bool = True  # or the host cannot tell whose logits they are, and names all
    is_flat: bool = False  # they are finite, but all equal


class Dangling(Event):
    look: Look
    indices: dict[int, tuple[int, int]]  # by token: its position, and one index out of range
    ratio: int  # positions to an index


class Entry(Struct):
    """Of the block table that attention reads, which the device could not confirm."""

    group: int
    split: int  # kernel blocks to a block; the entry and its content count in those
    row: int
    entry: int
    found: int


class Foreign(Event):
    look: Look
    tokens: dict[int, int]  # by index in the batch: the position of one that is not its row's own
    entries: list[Entry]
    lengths: dict[int, int]  # by row, as attention reads them
    sources: dict[int, int]  # by row: the batch's token from which it has logits
    tables: dict[int, int] = {}  # by row: the row whose whole table it is given, or -1 for none's


class Disallowed(Event):
    look: Look
    rows: dict[int, tuple[Breach, int]]  # with the number of tokens that were likelier


class Ungrammatical(Event):
    """The engine's own matcher has rejected tokens that are about to leave."""

    step: int
    request: RequestId
    name: str
    tokens: int


Sighting = Addressing | Unsaved | NonFinite | Dangling | Foreign | Disallowed
