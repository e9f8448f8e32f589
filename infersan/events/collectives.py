"""Events of collectives: what each rank shows of itself, and what a look at all of them finds."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from infersan.events.calls import Trail

# stopping: its engine has told it to. retired: an error of ours has ended its record.
# frozen: its process exists and does not run. silent: on another host, and dead or frozen.
Life = Literal["running", "stopping", "exited", "retired", "dead", "frozen", "silent"]


class Group(Struct, frozen=True, array_like=True):
    """Ranks that make the same calls. In a `pair` and a `stage`, the first receives."""

    name: str
    members: tuple[int, ...]
    kind: Literal["collective", "pair", "stage"] = "collective"


class Pose(Struct):
    """What a process is doing, as its own watchdog sees it."""

    host: str = ""
    device: str = ""  # the GPU's UUID
    step: int = 0
    busy: bool = True  # in a step, where the program has steps
    inside: bool = False  # its thread is in a call of a collective, or waits for one
    excuse: str = ""  # compiling, or loading
    stack: list[str] = []  # innermost first; empty while it makes progress


class RankView(Struct):
    life: Life
    pose: Pose
    trails: dict[Group, Trail]
    quiet: float = 0.0  # seconds since its last heartbeat

    def trail(self, group: Group) -> Trail:
        return self.trails.get(group) or Trail()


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
