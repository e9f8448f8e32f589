"""Events of a process as a whole. It also sends the record `FixState`."""

from typing import Literal

from msgspec import Struct

from infersan.events import CacheLayout, Event, Finding, Identity, RequestId

PROCESS = 0  # their source. A scheduler, a worker and a connector each take a number of their own
FIRST = -1  # the address of a replica's first rank


class Start(Event):
    """The first that a checker gets."""

    run: str
    info: dict[str, str | int]
    settings: bytes  # pickled, with those for OpenTelemetry
    journal: str  # the path by which the host's other ranks reach this one's collectives
    restarts: int
    why: str  # the last checker was replaced
    doubt: str  # why the engine must not be made to act, if there is a reason


class Switch(Event):
    """An operator's command. The checker mails it, and the process sends it back once it has
    followed it. From then on its schedulers come to a gate whenever the checker asks."""

    mode: str  # empty to keep the mode


class Gaps(Event):
    rules: list[str]
    reason: str
    missed: bool


class Expected(Event):
    """The process is meant to run these rules; see the record `Duty`."""

    rules: list[str]
    occasion: str
    number: int


class Counter(Event):
    """Names one of the counters that the hooks add to."""

    slot: int
    name: str


class Broke(Event):
    """An error of infersan's own has switched a hook off."""

    where: str
    error: str
    rules: list[str]


class Bypassed(Event):
    """Steps have run without reaching the hook that these rules rest on."""

    rules: list[str]
    reason: str


class Sync(Event):
    """Answered once all before it is checked. `flush` also waits for the alerts to leave."""

    then: Literal["", "flush", "close"] = ""


class NewScheduler(Event):
    identity: Identity
    layout: CacheLayout
    without: list[str]  # rules
    leads: bool  # where each rank has a scheduler, the one that records the steps for all
    worker: int = PROCESS  # and the source of its own worker


class NewWorker(Event):
    rank: int
    engine: int
    without: list[str]


class PeerSchedulers(Event):
    """Each rank of this replica has a scheduler of its own."""

    engine: int
    rank: int
    leads: bool

    @property
    def address(self) -> int:
        return FIRST if self.leads else self.rank


class Letter(Event):
    """From one such rank's checker to another's. The first rank's reply says that it has taken
    the violation."""

    sender: int
    to: int
    identifier: str
    violation: bytes = b""  # as a trace would keep it
    is_announced: bool = False
    victims: bytes = b""  # encoded, if the sender has contained it


class Gone(Event):
    """The program has dropped an engine."""

    sources: list[int]


class Beat(Event):
    """A watchdog's sign of life."""

    engine: int | None  # None for a rank
    mark: int | None  # it changes when work gets done; None once the watchdog has stopped
    busy: bool = False


class Found(Struct):
    """What a checker has made of its rank's collectives."""

    finding: Finding
    engine: int
    announce: Literal["", "once", "always", "for new requests"]  # once: among the host's processes
    contain: bool


class WorkersEnding(Event):
    """The engine is about to end its workers: one that is dead by now died by itself."""

    pids: list[int]
    engine: int
    names: list[RequestId]
