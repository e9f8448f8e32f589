"""What comes back from the workers with a step's output."""

from collections.abc import Sequence

from msgspec import Struct

from infersan.events import Event, Finding, MemoryChange, RequestId, StateCalls
from infersan.events.collectives import Fingerprint
from infersan.events.content import ChangedLoad, Mismatch
from infersan.events.device import Sighting
from infersan.events.transfers import TransferReport
from infersan.events.weights import Summed


class RankReport(Struct):
    """Travels with a step's output from one worker to the scheduler, if it holds anything."""

    rank: int
    findings: list[Finding] = []
    adapters: dict[int, int] = {}  # id: digest of the weights just loaded under it
    states: StateCalls | None = None
    shadows: int | None = None  # how many ranks there are, if this one can run a step twice; or 0
    sketches: Sequence[Fingerprint] = ()
    transfers: Sequence[TransferReport] = ()
    memory: Sequence[MemoryChange] = ()
    seen: Sequence[Sighting] = ()  # on the device; the scheduler's checker judges these
    mismatches: Sequence[Mismatch] = ()
    weights: Sequence[Summed] = ()
    changed_loads: Sequence[ChangedLoad] = ()


class Reported(Event):
    """What the workers answered when they were asked between two steps."""

    reports: list[RankReport]


class Sampled(Event):
    """A step's output, before the scheduler has acted on it: the last moment to withhold it."""

    step: int
    requests: list[RequestId]
    tokens: list[list[int]]
    reports: list[RankReport] | None
