"""Events of device graphs: what one was captured for, and what it is replayed on."""

from msgspec import Struct

from infersan.events import Event, RequestId


class GraphKey(Struct, frozen=True):
    """The class of batches that a full graph was captured for."""

    tokens: int
    rows: int
    longest: int  # the most tokens in a row
    uniform: bool  # every row has exactly that many
    adapters: int

    def describe(self) -> str:
        rows = f"{self.rows} rows of {'' if self.uniform else 'up to '}{self.longest} tokens"
        return rows + (f" and {self.adapters} adapters" if self.adapters else "")


class Replay(Event):
    """A full graph is about to run a step. `requests` and `counts` are parallel."""

    key: GraphKey
    requests: list[RequestId]
    counts: list[int]
    adapters: int
    prefills: int  # rows that a layer takes for prefills, where it had none at the capture
    stale: list[str]  # metadata that the graph reads in one place, and the step built in another
    tokens: int = 0  # all that the step runs, where the device trims the rows' counts


class Moved(Event):
    """A graph that is about to run points at memory that no longer holds these tensors."""

    requests: list[RequestId]
    fates: dict[str, str]  # by name: moved, or freed
    since: int = 0  # the first step that may have run so


class Shadowed(Event):
    """A step ran with its graph and without. The distances are by row."""

    path: str
    requests: list[RequestId]
    distances: list[float]  # the largest of a token's, as a share of its norm
    tolerance: float


class Routed(Event):
    """Under batch invariance: the path of a step, and its rows that only decode."""

    path: str
    decoding: list[RequestId]
