"""Events of a step whose cache is loaded layer by layer while the model runs."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from infersan.events import Event
from infersan.events.transfers import LoadOrder


class LayerWait(Struct, tag=True):
    layer: str


class BufferRead(Struct, tag=True):
    buffer: str
    by: str  # the operation and the code that called it


class Restoration(Event):
    """What a step read of the loaded tokens, against what the loader has a copy of."""

    loads: Sequence[LoadOrder]
    connector: str
    buffers: int
    left_out: Sequence[BufferRead]  # the first read of each buffer that the loader does not fill


class LayerStep(Event):
    """One rank's waits and reads. Only a buffer's first read need be listed."""

    loads: Sequence[LoadOrder]
    connector: str
    gates: Mapping[str, Collection[str]]  # for each loaded buffer, the waits that cover it
    accesses: Sequence[LayerWait | BufferRead]  # in the order in which the host issued them
    full_graph: bool  # the model ran as one graph, with no host code between its layers
    reads_all: bool = True  # every buffer in `gates` was read, whether or not that was seen
