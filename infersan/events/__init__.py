"""What hooks tell the checker, in no engine's terms, and what the rules answer.

An event is plain data, and may hold token ids. What is written down is in `records`. A hook encodes
it at once, so it may be made of the engine's own lists.
"""

from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from msgspec import Struct

from infersan.records import RunKind, Severity

if TYPE_CHECKING:
    Tokens: TypeAlias = array[int]
else:
    Tokens = array

RequestId: TypeAlias = str  # the engine's id, which is not always the client's
BlockId: TypeAlias = int
Tables: TypeAlias = tuple[list[BlockId], ...]  # one list a cache group
Growth: TypeAlias = tuple[int, int, list[BlockId]]
Checkpoint: TypeAlias = tuple[int, BlockId]  # a state saved after this many of a step's tokens
# A state is copied from a column, or from so many slots past it, to another column.
StateCopy: TypeAlias = tuple[int, int, int]
# What decides whether a state is saved at a block's end after verification: the column that the row
# ran in, its accepted tokens, and its length with them.
Acceptance: TypeAlias = tuple[int, int, int]
Touched: TypeAlias = Literal["", "weights", "memory"]  # `memory` is the weights and the cache
Remedy: TypeAlias = Literal["recompute", "recompute-uncached", "fail"]
ENDINGS = ("stop", "length", "abort", "error", "repetition")  # by the number of the reason


class Event(Struct, tag=True, array_like=True, gc=False):
    """Whatever a hook may send. Its name must be unique."""


class CacheGroup(Struct, frozen=True):
    """Layers that share a block table. No rule reads the blocks of an `unknown` group."""

    kind: Literal["full", "sliding", "chunked", "recurrent", "unknown"]
    # A recurrent group keeps a request's state in the block of its last token. Without prefix
    # caching that is always the first, and the size is unbounded.
    block_size: int
    span: int = 0  # the window or the chunk, in tokens
    checkpoints: bool = False  # a prefill may also leave a state in the block before its last
    first: BlockId = 0  # where its blocks' ids begin, if it has a pool of its own

    def first_read(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        if self.kind == "sliding":
            return max(0, position - self.span + 1)
        if self.kind == "chunked":
            return position - position % self.span
        return max(0, position - 1) if self.kind == "recurrent" else 0


class CacheLayout(Struct, frozen=True):
    groups: tuple[CacheGroup, ...]
    num_blocks: int
    null_block: BlockId
    has_loads: bool  # a connector may fill blocks


class Adapter(Struct, frozen=True):
    id: int
    name: str


class Origin(Struct):
    """A request as the client sent it. The checker keeps one object for all its admissions."""

    name: str
    salt: str | None
    adapter: Adapter | None
    mixes_embeddings: bool = False
    continues: bool = False  # the client may add input later, so its tokens may be rewritten
    recomputed: int = 0
    history: tuple[int, Tokens] | None = None  # the step of its last preemption, and its tokens
    traceparent: str = ""  # the W3C header that it came with, unchecked
    serial: int = 0  # tells it from an earlier request with the same id
    arrived: int = 0  # nanoseconds since the epoch
    settings: dict[str, float | bool | str] | None = None  # see the record `Request`


class Admission(Struct):
    """A request enters the batch, new or resumed, with `start` positions taken as computed."""

    request: RequestId
    origin: Origin
    tokens: Tokens  # where an embedding or a media item stands, a negative digest of it
    start: int
    tables: Tables


class PoolJournal(Struct, gc=False):
    """What the block pool did since the last step."""

    granted: list[BlockId] = []
    freed: list[BlockId] = []
    loaded: list[BlockId] = []  # handed to a connector to fill


class BatchUpdate(Struct, gc=False):
    """Who leaves and who enters the batch in a step."""

    finished: Collection[RequestId]
    preempted: Collection[RequestId]
    admissions: Sequence[Admission]
    copies: Mapping[BlockId, BlockId]  # destination: source
    # Running requests whose tables now begin with other blocks, as when a cache merges duplicates.
    repointed: Mapping[RequestId, Tables] = {}
    # By group: states that prefills are to save in blocks that are in no request's table.
    checkpoints: Mapping[int, Mapping[RequestId, Checkpoint]] = {}


class Schedule(Event):
    """One step as the workers receive it. `running`, `starts` and `appended` are parallel."""

    running: list[RequestId]
    starts: list[int]
    appended: Sequence[Tables | None]
    counts: Mapping[RequestId, int]
    drafts: Mapping[RequestId, list[int]]  # -1 where only the device knows the token
    journal: PoolJournal | None
    batch_update: BatchUpdate | None = None
    step: int = 0


class Delivered(Event):
    """What the clients are about to be sent for a step: requests, tokens and reasons to finish."""

    step: int
    outputs: list[tuple[RequestId, list[int], int | None]]
    are_known: bool = True  # what was sampled, to compare them with


class Gate(Event):
    """The scheduler is between two calls, and can be made to act."""


class WeightsChanged(Event):
    """The engine's user has asked for new weights."""


class Identity(Struct, array_like=True, frozen=True):
    """Of a scheduler."""

    run: str
    replica: str  # unique to it
    engine: int
    relayed: bool  # whether every rank's verdict can reach it


class Sampling(Struct, array_like=True, gc=False):
    """How a request asked to be sampled."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalties: tuple[float, float, float]  # repetition, frequency and presence
    has_grammar: bool = False
    bias: dict[int, float] = {}
    allowed: list[int] = []
    bad_words: list[list[int]] = []
    min_tokens: int = 0
    stops: list[int] = []  # if it has a minimum
    budget: int | None = None  # of tokens for thinking
    # The order is frequency and presence, repetition and then the bias, and not the reverse. The
    # prompt's tokens then count for no penalty.
    subtracts_first: bool = False

    @property
    def is_limited(self) -> bool:
        return bool(self.allowed or self.bad_words or self.min_tokens or self.budget is not None)


class CacheNews(Struct, array_like=True, gc=False):
    """What a worker must know, beside its schedule, to tell which blocks may be written."""

    granted: Sequence[BlockId] = ()  # or about to be rewritten by a connector
    is_urgent: bool = False  # there is more than `granted`, `preempted` and `detached`
    preempted: Collection[RequestId] = ()
    # Of each request that is admitted: its tokens, and the most that it may come to have.
    lengths: Mapping[RequestId, tuple[int, int]] = {}
    copies: Mapping[BlockId, BlockId] = {}  # destination: source
    detached: dict[int, list[BlockId]] = {}  # by group: checkpoints and copies for the cache
    saved: Mapping[int, BlockId] = {}  # by the slot of an offload
    loaded: Mapping[BlockId, int] = {}
    is_void: bool = False  # nothing that is known of the blocks holds any longer
    layout: CacheLayout | None = None  # with the first step
    # Of each request that is admitted, where a connector's store cannot be followed: 8 bytes of
    # each of its block hashes, of which it has one for every `hashed` tokens.
    prefixes: Mapping[RequestId, bytes] = {}
    hashed: int = 0


class StepHeader(Struct, array_like=True, gc=False):
    """Travels with a step from the scheduler to its workers."""

    sender: Identity
    step: int
    names: dict[RequestId, str] | None = None  # the clients' ids of the requests that it admits
    scrub: list[BlockId] | None = None  # blocks that every rank zeroes before the step
    eager: bool = False  # run it without a graph
    shadow: bool = False  # run it both ways
    unanimous: bool = False  # every rank has said that it can; a lone rank needs no such word
    touched: Touched = ""  # what the engine's user has had a chance to change since the last step
    excused: list[RequestId] | None = None  # rows whose own input is not finite
    sampling: dict[RequestId, Sampling | None] | None = None  # of those that it admits
    cache: CacheNews | None = None
    watch: dict[RequestId, int] | None = None  # requests to record from now on, with their audits
    mode: str = ""  # the scheduler's, once an operator has changed it


class NewRequest(Struct):
    """What a worker is told about a request that enters its batch."""

    request: RequestId
    start: int
    tables: Tables
    state: Mapping[str, Any] | None  # None when the worker is to use what it was told before


class WorkerSchedule(Event):
    """A step as one worker received it; the fields are those of `Schedule`."""

    header: StepHeader
    running: Sequence[RequestId]
    starts: Sequence[int]
    appended: Sequence[Tables | None]
    new_requests: Sequence[NewRequest]
    counts: Mapping[RequestId, int]
    drafts: Mapping[RequestId, list[int]]
    finished: Collection[RequestId]


class Slot(Struct):
    """What a worker holds for one request."""

    tables: Sequence[Tokens]  # in kernel blocks
    state: Mapping[str, Any]  # those keys of `NewRequest.state` that the host can see


class Ran(Event):
    """A worker is about to run the model; see the record `Forward`."""

    kind: RunKind
    path: str
    rows: int
    tokens: int
    padded_rows: int
    padded_tokens: int
    key: str = ""
    reason: str = ""


class Prepared(Event):
    """The batch that a worker built from its orders. The lists have one entry a row."""

    requests: list[RequestId]
    starts: list[int]
    counts: list[int]
    lengths: list[int]
    slots: list[int]  # where the worker keeps each row's tables and sampling state
    changed: Mapping[int, Slot]  # those of the slots whose request or content is new
    kernel_blocks: Sequence[tuple[int, int]]  # for each group: their size, and how many a block
    trims_drafts: bool  # the worker may leave scheduled drafts out
    # Slots whose tables only had blocks written behind their start, and which `changed` leaves
    # out: the group, the first entry and the blocks of each such write.
    grown: Mapping[int, list[Growth]] = {}
    ran: Ran | None = None  # how the batch is run, which so needs no event of its own


class RanAside(Event):
    role: str  # a drafter or an encoder
    replays: int


class Relayed(Event):
    """A worker has taken findings that its checker sent, for its next output."""

    findings: list[tuple[str, int]]  # the rule and the step of each


class Pending(Struct):
    """A request that the engine owes an answer and is not excused from working on."""

    request: RequestId
    name: str
    state: Literal["running", "waiting", "lost"]
    position: int
    traceparent: str = ""


class Poll(Event):
    """The watchdog's look at a scheduler."""

    elapsed: float  # seconds since the last look
    limit: float
    dispatched: int  # the number of the last step scheduled
    ended: int  # of the last one whose output arrived
    worked: int  # of the last one that had tokens
    in_flight: dict[RequestId, str]  # the rows of the oldest step that has not ended, with names
    inside_step: bool  # the engine's thread is in a step, not idle or on other business
    has_room: bool  # the last step left most of the token budget unused
    census: Sequence[Pending] | None = None  # taken several times in a limit
    # Once the engine has been stuck for a while: whether it is compiling or loading, and where.
    is_excused: bool = False
    places: list[str] = []
    workers: list[int] = []  # the processes that are ranks of its model
    has_turned: bool = False  # its loop has gone round without a step, or has run a replay
    # The checker adds how often each request has been preempted since any client got an output.
    preemptions: Mapping[RequestId, int] = {}


class Finding(Struct):
    """A rule's verdict, with what containment needs to know."""

    invariant: str
    requests: list[RequestId]
    message: str
    expected: str
    actual: str
    details: list[str] = []
    severity: Severity = "corruption"
    symptom: str = ""  # a few fixed words for this kind of finding, by which a fix may claim it
    taints: bool = True  # what these requests compute from now on is wrong
    spoiled: list[BlockId] = []  # blocks that are overwritten: their other readers suffer too
    evict: list[BlockId] = []  # cache entries that do not hold what they promise
    spares_output: bool = False  # this step's tokens are right; those that follow are not
    already_sent: int = 0  # wrong tokens that leave with this step unless they are contained
    remedy: Remedy = "recompute"
    ranks: list[int] = []
    recorded: bool = False  # a worker has written it down, and the scheduler owes it an action
    step: int = 0  # when it is not the step being checked
    identifier: str = ""  # of its violation, where several processes may come to it
    repeats: bool = False  # it goes on from the last look
    starts: dict[RequestId, int] | None = None  # if it comes late: where its requests were then
    fails: list[RequestId] = []  # whatever the remedy, since they have been sent a suspect token
    exposed: list[str] = []  # the clients' ids of those whose data its requests read
    through: int = 0  # if it comes late: its last step, which the scheduler may not have told yet


Kernel = Literal["prefill", "decode", "verify"]


class StateCall(Struct, array_like=True):
    """What the kernels of one recurrent group were told. The lists have one entry a row.

    `prefill` folds all of a row's tokens into one state. `decode` always starts from the first
    slot. `verify` starts from the slot of the last accepted token, and keeps a state for each.
    """

    group: int
    kernels: list[Kernel]
    slots: list[list[BlockId]] | None = None  # None, with the rest: the device's values are unseen
    resumes: list[bool | None] | None = None  # whether a prefill starts from its slot or from zero
    accepted: list[int] | None = None  # 1 unless the kernel is `verify`
    checkpoints: dict[RequestId, Checkpoint] | None = None  # None: not known


class StateCalls(Struct, array_like=True):
    """One rank's recurrent layers in one step."""

    requests: list[RequestId]
    counts: list[int]
    decode_graph: bool  # a graph captured for decodes ran, whatever the calls say
    calls: list[StateCall]
    copies: dict[RequestId, StateCopy] | None = None  # made before the layers ran; None: not known
    acceptances: dict[RequestId, Acceptance] | None = None  # of the last step that had tokens


class MemoryChange(Struct, array_like=True):
    """What a worker found ahead of `step`."""

    step: int
    weights_since: int  # the last step at which it saw other weights, or 0
    cache_lost: bool
