"""Events of KV transfers: what a scheduler orders, what its workers see, and what one server
tells another."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from msgspec import Struct

from infersan.events import BlockId, Event, Origin, RequestId, Tables, Tokens


class Profile(Struct, frozen=True):
    """A server's model and cache, as far as a peer must agree. An empty field is not known."""

    model: str = ""  # a digest of its shape
    weights: dict[str, str] = {}  # digests of samples of them, by how they were taken
    entries: str = ""  # the type and size of what attention keeps for a token and head
    states: str = ""  # the types of a recurrent layer's states
    order: str = ""  # of heads and tokens in a block, where nothing converts it on the way
    # Two servers' blocks hold the same positions if they have the same `placement`, and their
    # checksums can be compared if they have the same `packing`.
    placement: str = ""
    packing: str = ""
    num_blocks: int = 0
    grouping: str = ""  # of layers into cache groups, whatever the size of their blocks


class Digests(Struct, frozen=True):
    """Checksums of a request's blocks, as little-endian uint32. Each list has one entry a group.

    A field's name stands for its formula, as a peer ignores the names that it does not know.
    `blocks` and `buffers` were plain sums, and must not be used again.
    """

    seal: list[bytes]  # of one buffer, by block
    by_block: list[bytes] = []  # deep: of all buffers, each bound to its place
    by_buffer: list[bytes] = []  # deep: by shard and buffer, of all blocks and of the last one


class Manifest(Struct, frozen=True):
    """What a producer says about the KV that it offers. It comes from a client: trust no field."""

    nonce: bytes  # keys every digest, and is never written down
    connector: str
    profile: Profile
    tokens: int  # how many were computed
    marks: list[tuple[int, bytes, bytes]]  # a length, and digests of the tokens and media up to it
    media: str  # see `Inputs`
    salt: bytes
    adapter: bytes
    adapter_weights: bytes  # empty if not known
    tables: list[list[BlockId]]
    digests: Digests | None = None
    suspect: str = ""  # the rule that the producer's request broke
    block_sizes: list[int] = []  # of `tables`


class Inputs(Struct):
    """What a request's KV is computed from."""

    origin: Origin
    tokens: Tokens
    marked: Tokens | None = None  # with digests of its embeddings and media, if it has any
    media: str = ""  # two servers name media alike if this is the same


class Match(Event):
    """A connector offers to load positions `start` to `end` of a request."""

    request: RequestId
    inputs: Inputs
    start: int
    end: int
    asynchronous: bool
    connector: str
    peer: str
    manifest: Manifest | None
    awaits_peer: bool  # the producer may not have computed them yet
    ordered: bool = False  # the connector's writes wait for the steps in flight


class Span(Struct):
    """The positions that a request will read of a load, in one cache group."""

    first: int
    end: int
    block_size: int
    columns: list[int]  # where the load's blocks are in the request's table


class Source(Struct):
    """A producer's block table for one cache group."""

    table: list[BlockId]
    block_size: int


class LoadOrder(Struct):
    """Tells the workers what a connector is to fill for a request."""

    request: RequestId
    asynchronous: bool  # else it is loaded in the very step that first reads it
    blocks: Tables  # those that the request will read, by cache group
    serial: int = 0
    allowed: list[BlockId] = []  # all that the connector may write
    spans: list[Span] = []  # by group
    sources: list[Source] = []  # by group, if they are known
    producer: Profile | None = None
    # A recurrent group, the block that its state is loaded into, and the one that the step runs in.
    moves: list[tuple[int, BlockId, BlockId]] = []


class LeftBehind(Event):
    """These loads' recurrent states are not in the blocks that their step goes on from."""

    loads: list[LoadOrder]
    layers: list[str]


class DigestOrder(Struct):
    serial: int
    blocks: Tables
    key: int
    deep: bool  # every buffer, not only the seal's
    before: bool  # the step runs; else after


class Copies(Event):
    """What a step has a connector copy to and from the slots of its store."""

    saved: dict[int, BlockId]  # by slot
    loaded: dict[BlockId, int]
    order: DigestOrder | None  # for those of the saved blocks that are summed


class TransferOrders(Struct):
    """Travels with a step that starts a load or needs checksums."""

    loads: list[LoadOrder] = []
    digests: list[DigestOrder] = []
    ended: list[int] = []  # loads that some rank will never report


# done: finished, and the engine saw that. unseen: finished, but the engine never saw that.
# open: still moving. abandoned: cancelled or never started.
HandleState = Literal["done", "unseen", "open", "abandoned", "failed"]


class Wire(Struct):
    """What a transport was really told to move for a load, on one rank."""

    bytes: int = 0
    buffers: int = 0  # that were written at all
    handles: list[HandleState] = []  # when the connector reported the load
    staged: bool = False  # the connector copies or converts the data as it reports
    missing: dict[str, list[BlockId]] = {}  # by buffer: blocks that were not wholly written
    lost: dict[str, list[BlockId]] = {}  # by buffer: blocks that were then joined wrongly
    strays: list[BlockId] = []  # written, and not the request's
    crossed: list[tuple[BlockId, BlockId, BlockId]] = []  # a block, its due source, its real one
    swapped: dict[str, str] = {}  # by buffer: the producer's other one that it was read from


class Completion(Struct):
    """One rank's connector reports a load as over."""

    serial: int
    time: int
    failed: bool
    wire: Wire | None


class CacheReport(Struct):
    """A worker's part of the cache. It is sent once."""

    profile: Profile
    buffers: list[list[str]]  # their names, by group
    shard: int
    replica: int  # among the ranks that hold the same shard
    is_fast: bool = False  # checksums of every buffer cost little, and wait for nothing


class TransferReport(Struct):
    number: int = 0  # by which repeats are known; 0 is never repeated
    cache: CacheReport | None = None
    completions: list[Completion] = []
    settled: list[int] = []  # loads whose handles were open at their landing, and no longer are
    sent: list[RequestId] = []
    invalid: list[BlockId] = []  # blocks that the connector failed to load
    digests: dict[int, list[Any]] = {}  # by serial and group: uint32 arrays of [buffer, block]
    retired: bool = False  # an error of ours has switched this rank's hooks off


class NewConnector(Event):
    """A scheduler has a KV connector. The events below have it as their source."""

    scheduler: int  # its source
    ranks: int
    reporters: int  # how many ranks report each transfer
    rank: int | None = None  # where each rank has a scheduler, which polls its own transfers
    leads: bool = True


class Cache(Event):
    """A worker's report, kept for a checker that starts later."""

    rank: int
    cache: CacheReport


class Allocated(Event):
    """A request has blocks for a match, of which the scheduler takes `start` to `end`."""

    order: LoadOrder
    start: int
    end: int


class PoolChanged(Event):
    blocks: list[BlockId]
    granted: bool  # or freed


class TransfersScheduled(Event):
    """Follows a step's `Schedule`."""

    zeroed: Sequence[BlockId]
    summed: dict[RequestId, DigestOrder]  # for the loads that this step is the first to read


class TransfersEnded(Event):
    """The scheduler is told that these have ended, and has not acted on it yet."""

    loads: Collection[RequestId]
    sends: Collection[RequestId]
    vouched: bool  # its own half of the connector says so
    reporters: int = 0  # if the connector has changed it


class LoadsFailed(Event):
    """The engine has acted on blocks that were not loaded."""

    invalid: set[BlockId]
    credits: dict[RequestId, int]  # the tokens that it now counts as computed
    muted: Collection[RequestId]  # it will drop their tokens in flight


class Rewinding(Event):
    """To the scheduler's own source: after a failed load, it may take any request back."""


class Sending(Event):
    """The connector keeps the blocks of a request that has finished."""

    request: RequestId
    origin: Origin
    end: int
    blocks: set[BlockId] | None  # None for all of its table
    awaits_peer: bool
    serial: int = 0  # where the hooks number the transfers


class Finished(Event):
    request: RequestId


class Suspect(Struct):
    """Mailed by the checker: a request's KV is spoiled from a position on."""

    request: RequestId
    rule: str
    step: int  # a later admission of the request is not concerned
    position: int


class Spoiled(Struct):
    """Mailed by the checker: a violation has left these blocks in the cache."""

    blocks: list[BlockId]


class Unreported(Struct):
    """Mailed by the checker: a load is over, and some rank will never report it."""

    serial: int


class Published(Event):
    """A rank has told its peers to write these blocks, once they have computed them."""

    serial: int
    request: RequestId
    peer: str
    start: int
    end: int
    blocks: list[BlockId]


class Progressed(Event):
    """What has become of a published load.

    abandoned: its blocks are free, and its peer will never say when it has stopped.
    settled: no more is expected of its peers. released: its request has let go of its blocks.
    """

    serial: int
    what: Literal["landed", "failed", "committed", "abandoned", "settled", "released"]
    handles: Sequence[HandleState] = ()
    is_cached: bool = False  # a committed load enters the prefix cache


class Labelled(Event):
    """A published load has come with its producer's word on what it was computed from."""

    serial: int
    differences: list[str]  # from the request's own inputs, such as "for other tokens"


class Summed(Event):
    """A published load has come with its producer's checksums, and the rank has taken its own."""

    serial: int
    differences: list[str]  # the parts of the cache that differ, such as "layer 3"
    parts: int  # how many were compared
    is_refused: bool  # the rank fails the load for all ranks, before any has read or cached it


class Polled(Event):
    """A rank has looked at its transfers, ahead of this step."""

    step: int
    sent: Sequence[RequestId] = ()
