"""What the ledger derives from a step, for the rules to judge."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from infersan.events import BlockId, RequestId
from infersan.invariants.fingerprint import Fingerprinter
from infersan.invariants.sequence import Sequence

# own: `writer` wrote these positions here. moved: it wrote other positions here.
# blank: handed out since anyone wrote it. spoiled: overwritten by a fault.
# loaded: filled by a connector. missing: the table has no block there.
Content = Literal["own", "moved", "blank", "spoiled", "loaded", "missing"]


class Withdrawal(Struct, frozen=True):
    """Blocks were granted and freed within one step, in which these requests were preempted."""

    step: int
    names: list[str]


class Snapshot(Struct):
    """A block's books at the start of a step, when copies are made."""

    block: BlockId
    writer: Sequence | None
    place: int
    written: int


class Stretch(Struct):
    """Consecutive blocks of a hit that share one history. They stand for [start, end)."""

    start: int
    end: int
    block_size: int
    blocks: list[BlockId]
    content: Content
    writer: Sequence | None  # the last sequence that wrote them, whatever they hold now
    withdrawal: Withdrawal | None = None
    copied_at: int | None = None  # read through a copy, made when the writer had written this much

    @property
    def written(self) -> int:
        """How far the writer had got, for this reader."""
        if self.copied_at is not None:
            return self.copied_at
        return self.writer.written if self.writer else 0

    def blocks_from(self, position: int) -> list[BlockId]:
        return self.blocks[max(0, position - self.start) // self.block_size :]


class Hit(Struct):
    """What a sequence will read at admission without having computed it."""

    reader: Sequence
    stretches: list[Stretch]
    printer: Fingerprinter | None


class Jump(Struct):
    """A running sequence does not go on from where its last step leaves it."""

    sequence: Sequence
    expected: int
    start: int


class Unbacked(Struct):
    """A step computes positions for which the sequence has no block."""

    sequence: Sequence
    start: int
    end: int


class Conflict(Struct):
    """Something happened to blocks that `holders` still read or write."""

    what: Literal["freed", "granted", "claimed"]
    blocks: list[BlockId]
    holders: list[Sequence]
    claimant: Sequence | None = None


class Dispatched(Struct):
    """A step on its way to the workers. `serials`, `starts` and `counts` follow `rows`."""

    step: int
    proposals: Mapping[RequestId, list[int]]
    rows: dict[RequestId, Sequence] = {}
    serials: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    prefills: int = 0
    drafts: int = 0
    admitted: list[Sequence] = []
    released: list[Sequence] = []
    appended: list[tuple[int, tuple[list[BlockId], ...]]] = []
    orphans: list[RequestId] = []  # rows whose request ended while the step was in flight
    hits: list[Hit] = []
    rewritten: list[Sequence] = []  # resumed with tokens that were not sampled for them
    jumps: list[Jump] = []
    unbacked: list[Unbacked] = []
    conflicts: list[Conflict] = []


class Sampled(Struct):
    """A step's output, before the engine has acted on it."""

    dispatched: Dispatched
    tokens: Mapping[RequestId, list[int]]
    # Rows that sampled although they did not end on their last token, and how far off they were.
    misplaced: list[tuple[Sequence, int]]


class Delivered(Struct):
    """The engine is about to send its clients something other than exactly what was sampled."""

    sampled: Sampled
    altered: list[tuple[RequestId, list[int]]]
