"""What the ledger derives from a step, for the rules to judge."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Literal

from msgspec import Struct

from infersan.events import Acceptance, BlockId, RequestId, StateCalls, StateCopy, Tables
from infersan.invariants.shadow.sequence import Sequence

# own: `writer` wrote these positions here. moved: it wrote other positions here.
# blank: handed out since anyone wrote it. spoiled: overwritten by a fault.
# loaded: filled by a connector. aliased: loaded, and read as other positions or layers too.
# lost: a worker discarded its memory. missing: the table has no block there.
# unknown: written before the ledger began, or by a request that was admitted before then.
Content = Literal[
    "own", "moved", "blank", "spoiled", "loaded", "aliased", "lost", "missing", "unknown"
]


class Withdrawal(Struct, frozen=True):
    """Blocks were granted and freed within one step, in which these requests were preempted."""

    step: int
    names: list[str]


class Snapshot(Struct):
    """A block's entry in the ledger at the start of a step, when copies are made."""

    block: BlockId
    writer: Sequence | None
    place: int
    written: int | None


class Detached(Struct):
    """A checkpoint that a step is to save in a block that is in no table."""

    group: int
    sequence: Sequence
    start: int  # of the row
    state: Snapshot  # the ledger's own entry for the block


class Stretch(Struct):
    """Consecutive blocks of a hit that share one history. They stand for [start, end)."""

    start: int
    end: int
    block_size: int
    blocks: list[BlockId]
    content: Content
    writer: Sequence | None  # the last sequence that wrote them, whatever they hold now
    withdrawal: Withdrawal | None = None
    # What the block holds of its writer's, where later writes do not count: the source of a
    # copy, or a recurrent state. None for a state whose length only the worker knows.
    frozen_at: int | None = None
    recurrent: bool = False

    @property
    def written(self) -> int:
        """How far the writer had got, for this reader."""
        if self.frozen_at is not None:
            return self.frozen_at
        return self.writer.written if self.writer else 0

    def blocks_from(self, position: int) -> list[BlockId]:
        return self.blocks[max(0, position - self.start) // self.block_size :]


class Hit(Struct):
    """What a sequence will read at admission without having computed it."""

    reader: Sequence
    stretches: list[Stretch]
    weights_epoch: int = 0  # the first step that ran on the reader's weights, after an update


class UpdatedHit(Struct):
    """A hit that was judged before a worker had told of a change of weights ahead of it."""

    hit: Hit


class Lost(Struct):
    """These sequences run on what was in the cache before a worker discarded it."""

    sequences: list[Sequence]
    step: int  # the first after that
    blocks: list[BlockId]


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


class Rewritten(Struct):
    """A request resumes with tokens that were not sampled for it."""

    sequence: Sequence


class Verified(Struct):
    """The rows of a step that had drafts: each one's drafts, and the tokens that came back."""

    rows: list[tuple[Sequence, list[int], list[int]]]


class StateRow(Struct, gc=False):
    """Where a row's recurrent state is, by the ledger, when its step begins."""

    sequence: Sequence
    start: int
    count: int
    drafts: int
    accepted: int  # the state is this many slots into its column
    column: int
    copy: StateCopy | None  # that brings it there from another column


class Crossing(Struct):
    """Accepted drafts crossed the end of `column`, so the runner is to save the state there."""

    sequence: Sequence
    column: int
    acceptance: Acceptance


class StateStep(Struct):
    """A step on a model with recurrent layers, and what each rank's kernels were told."""

    rows: dict[RequestId, StateRow]
    ranks: Mapping[int, StateCalls]
    hits: list[Hit]  # on states whose length has only now become known
    detached: list[Detached]
    crossings: list[Crossing]


class Misplaced(Struct):
    """A row sampled although it did not end on its last token, but `ahead` of it."""

    sequence: Sequence
    ahead: int


class ForeignState(Struct):
    """The slot that a recurrent row runs in holds what `writer` left after `length` tokens."""

    sequence: Sequence
    start: int
    slot: int
    writer: str
    length: int
    cached_with: list[BlockId]  # the block under which the prefix cache keeps that state


class AdapterHit(Struct):
    """A hit under an adapter, once the step has run and the adapter's weights are known."""

    hit: Hit


class Altered(Struct):
    """The engine is about to send a client something other than exactly what was sampled."""

    request: RequestId
    name: str
    had_drafts: bool
    sampled: list[int]
    sent: list[int]
    stopped: bool


class Notes(Struct, gc=False):
    """All that is out of the ordinary in a step."""

    facts: list[object] = []  # for the rules, in order
    conflicts: list[Conflict] = []  # on their way to the head of `facts`
    admitted: list[Sequence] = []
    strangers: list[Sequence] = []  # seen for the first time
    released: list[Sequence] = []
    appended: list[tuple[int, Tables]] = []  # by serial
    detached: list[Detached] = []
    prefills: int = 0
    orphans: tuple[RequestId, ...] = ()  # rows whose request ended while it was in flight


class Rows(Struct, gc=False):
    """The rows of a step, in three parallel lists. Steps with the same rows share one."""

    requests: list[RequestId]
    sequences: list[Sequence]
    serials: list[int]

    def by_request(self) -> dict[RequestId, Sequence]:
        return dict(zip(self.requests, self.sequences, strict=True))


class Dispatched(Struct, gc=False):
    """A step in flight. Its lists follow `rows`."""

    step: int
    rows: Rows
    starts: list[int]
    counts: list[int]
    drafts: Mapping[RequestId, list[int]]
    notes: Notes | None = None  # None when every row is a plain decode
    # What the rows sampled, end to end, and how many each. A copy: the engine sends the worker's
    # own lists on, and could alter them.
    sampled: list[int] | None = None
    lengths: list[int] | None = None
    is_decode: bool = False  # each row has one token, which is no draft

    def sampled_by_request(self) -> dict[RequestId, list[int]]:
        """What each client may be sent."""
        tokens = iter(self.sampled or ())
        rows = zip(self.rows.requests, self.lengths or (), strict=True)
        sampled = {request: list(islice(tokens, length)) for request, length in rows}
        # An orphan's tokens are not for a new request with the same id.
        return sampled | {request: [] for request in self.notes.orphans} if self.notes else sampled

    def note(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes


def hits_of(steps: Iterable[Dispatched]) -> Iterator[Hit]:
    return (fact for step in steps if step.notes for fact in step.notes.facts if type(fact) is Hit)
