"""Events of collectives: what each rank shows of itself, and what a look at all of them finds."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from infersan.events import Event
from infersan.events.calls import Trail

# stopping: its engine has told it to. retired: an error of ours has ended its record.
# frozen: its process exists and does not run. silent: on another host, and dead or frozen.
Life = Literal["running", "stopping", "exited", "retired", "dead", "frozen", "silent"]
_BETWEEN = " between steps"
ON_HOST = " (host)"  # ends the name of a group whose calls never reach a device


class Group(Struct, frozen=True, array_like=True):
    """Ranks that make the same calls. In a `pair` and a `stage`, the first receives."""

    name: str
    members: tuple[int, ...]
    kind: Literal["collective", "pair", "stage"] = "collective"

    @property
    def is_of_steps(self) -> bool:
        """In an engine whose ranks also meet between steps."""
        return self.kind != "pair" and not self.name.endswith(_BETWEEN)

    @property
    def is_on_host(self) -> bool:
        return ON_HOST in self.name

    def between_steps(self) -> "Group":
        return Group(self.name + _BETWEEN, self.members, self.kind)


class Backlog(Struct):
    """What a rank has queued, and its GPU has yet to come to."""

    behind: list[tuple[Group, int]]  # with the last call that it has come to
    step: int | None  # the first whose end is queued and not reached; 0 for a dummy step


class Pose(Struct):
    """What a process is doing, as its own watchdog sees it."""

    host: str = ""
    device: str = ""  # the GPU's UUID
    step: int = 0
    busy: bool = True  # in a step, where the program has steps
    inside: bool = False  # its thread is in a call of a collective, or waits for one
    excuse: str = ""  # compiling, or loading
    stack: list[str] = []  # innermost first; empty while it makes progress
    backlog: Backlog | None = None  # where a GPU is followed

    @property
    def has_backlog(self) -> bool:
        return self.backlog is not None and (
            bool(self.backlog.behind) or self.backlog.step is not None
        )

    @property
    def is_held(self) -> bool:
        """If it makes no progress, its thread or its device may be waiting for a peer."""
        return self.inside or self.has_backlog


class RankView(Struct):
    life: Life
    pose: Pose
    trails: dict[Group, Trail]
    quiet: float = 0.0  # seconds since its last heartbeat

    def trail(self, group: Group) -> Trail:
        return self.trails.get(group) or Trail()

    def reached(self, group: Group) -> int:
        """The last call that it has come to. A rank that has stopped no longer shows its device."""
        head, backlog = self.trail(group).head, self.pose.backlog
        if backlog is None or self.life != "running":
            return head
        return min(head, dict(backlog.behind).get(group, head))


class Survey(Struct):
    """Asks whether the members of these groups have made the same calls."""

    world: str
    views: Mapping[int, RankView]
    groups: Sequence[Group]
    rank: int | None = None  # that asks; each replica numbers its steps for itself


class Standstill(Struct):
    """A rank has made no call for `waited` seconds. With `rank` None, the engine has failed."""

    world: str
    views: Mapping[int, RankView]
    rank: int | None
    waited: float
    limit: float
    failed: bool  # the process is ending with an error
    links: Mapping[tuple[str, str], str] = {}  # between the GPUs of the asking host, by UUID

    def link(self, one: Pose, other: Pose) -> str:
        if one.host != other.host:
            return f"the network, between {one.host} and {other.host}"
        return self.links.get((one.device, other.device)) or f"within {one.host}"


class Declared(Struct):
    """A tensor on its way into a transport does not have the rows that its peers were told."""

    what: str
    stage: int
    rows: int
    declared: int


class Fingerprint(Struct, array_like=True):
    """A few random projections of each row of a tensor that all ranks of a group should share."""

    key: str  # the same on every rank
    what: str
    tolerance: float
    result: Any  # float32 [rows, 1 + projections]; the first column is the row's norm
    unchanged: bool = False  # an all-reduce gave this rank back its own input


class Fingerprints(Struct):
    ranks: Mapping[int, Sequence[Fingerprint]]
    requests: list[str]


class NewRank(Event):
    """The process keeps a journal. The events below have this one's source."""


class Role(Event):
    """Of a rank that serves an engine."""

    engine: int
    worker: int  # the source of its worker's events
    leads_replica: bool


class Links(Event):
    phrases: list[tuple[str, str, str]]  # for each two GPUs of the host, by UUID


class Posted(Struct, array_like=True):
    """What a rank on another host has put in the store."""

    beat: int
    life: Life
    pose: Pose
    trails: list[tuple[Group, bytes]]


class Membership(Struct, array_like=True):
    """Of a world: the ranks that share a store."""

    world: str
    rank: int
    size: int
    is_file: bool  # the store is
    is_cut_off: bool  # from the store
    asked: list[int]  # the ranks that it has just tried to fetch
    news: dict[int, Posted]


class Errand(Struct):
    """What a checker has its rank do at the store."""

    world: str
    remote: list[int]  # the ranks whose journals it cannot read
    wanted: list[int]  # those of them to fetch
    is_still: bool  # the rank has waited for half the limit


class Pulse(Event):
    """Comes from a thread of its own, so also while the rank is stuck."""

    elapsed: float  # seconds since the last
    still: float  # seconds without a call
    progress: int  # these two are the journal's tally
    work: int
    has_loop: bool  # the ranks also meet between steps
    may_miss_calls: bool  # as in compiled code
    worlds: list[Membership]


class Leaving(Event):
    """Asks for a last comparison, and is repeated while its answer is True."""

    world: Membership
    has_loop: bool
    may_miss_calls: bool
    failed: bool  # the process is ending with an error in a collective
    is_final: bool  # after a failure: the peers have had time to fall silent


class Misdeclared(Event):
    fact: Declared
    rank: int
    step: int
    identifier: str


class Gathered(Event):
    fingerprints: Fingerprints
    world: str
    step: int = 0  # where the program has steps
