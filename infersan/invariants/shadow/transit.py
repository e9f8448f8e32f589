"""The books of one transfer, and the facts about it that rules judge."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from infersan.events import BlockId, Origin, RequestId, Tables
from infersan.events.transfers import Completion, Inputs, Manifest, Profile, Span
from infersan.invariants.transfer.digests import Difference


@dataclass(eq=False)
class Transit:
    """A load into a request's blocks, or a send from the blocks of one that has finished."""

    serial: int
    direction: Literal["load", "send"]
    request: RequestId
    origin: Origin
    peer: str
    start: int
    end: int
    asynchronous: bool = True
    manifest: Manifest | None = None
    awaits_peer: bool = False  # it ends when the peer gets to it
    ordered: bool = False  # its writes wait for the steps in flight

    step: int = 0  # in which it was issued; 0 while it is only on offer
    since: float = 0.0  # the engine's running time then
    blocks: set[BlockId] = field(default_factory=set)  # less those that were freed since
    needed: Tables = ()  # what the request will read, by group
    spans: list[Span] = field(default_factory=list)  # and where
    reported: set[int] = field(default_factory=set)  # ranks whose connector said it is over
    moving: set[int] = field(default_factory=set)  # of those, ranks where it is not
    credited: bool = False  # the scheduler was told that it is over
    over: bool = False  # nothing touches its blocks any more
    failed: set[BlockId] = field(default_factory=set)
    profiled: bool = False  # the two servers' profiles have been compared
    read: bool = False
    refused: bool = False  # the hooks have failed it, with no order from the checker
    cause: str = ""  # the first rule that it broke
    overdue: bool = False

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def source(self) -> str:
        return f" from {self.peer}" if self.peer else ""


class Fact(Struct):
    transit: Transit


class Advertised(Fact):
    """A load is on offer, with its producer's manifest."""

    manifest: Manifest
    inputs: Inputs
    recurrent: bool


class Described(Fact):
    """A load has come with digests of its inputs, which the hooks have compared."""

    differences: list[str]


class Paired(Fact):
    ours: Profile
    theirs: Profile


class Adapted(Fact):
    """The digests of the adapter's weights, known once a step has used it."""

    ours: bytes
    theirs: bytes


class Landed(Fact):
    rank: int
    completion: Completion


class Credited(Fact):
    """The scheduler takes a load as complete, or lets a request read it."""

    absent: list[int]  # ranks that should have reported it by now
    told: bool  # False if it was never even told


class Trusted(Fact):
    """The engine counts `length` tokens as computed, which lie in `blocks` among others."""

    length: int
    blocks: set[BlockId]
    rewound: bool = False  # the engine has gone back since, and keeps a step that had not


class Misplaced(Fact):
    """A request's table, at its first read, has loaded blocks in other places than at the load."""

    moved: list[tuple[BlockId, int, int]]  # a block, and its first position then and now


class Zeroed(Fact):
    blocks: list[BlockId]


class Reused(Fact):
    """The pool let go of blocks that the transfer still touches, or gave it some that a step in
    flight, or another load, still writes. `abandoned`: its peer will never say when it stopped."""

    what: Literal["freed", "abandoned", "granted", "written", "loaded"]
    blocks: list[BlockId]
    others: list[str] = []  # the names of the other requests concerned


class Compared(Fact):
    """The checksums of a load's blocks, just before their first read, against the producer's."""

    deep: bool
    differences: list[Difference]
    blocks: Tables
    buffers: list[list[str]]


class Received(Fact):
    """One rank's part of a load, against the producer's checksums. The hooks have compared them."""

    rank: int
    differences: list[str]
    parts: int


class Restored(Fact):
    """The checksums of a load's blocks, just before their first read, against those of the blocks
    that this engine saved. The lists are parallel, with one entry for each that differs."""

    compared: int  # blocks
    blocks: list[BlockId]
    buffers: list[str]
    ranks: list[int]


class Overdue(Fact):
    age: float
    limit: float
    absent: list[int]
