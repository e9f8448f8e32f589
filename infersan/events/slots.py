"""Events of an engine whose block tables are on the device, a slot for each token."""

from typing import Any

from infersan.events import Event, Origin, RequestId, Tokens
from infersan.events.device import Sighting


class SlotStep(Event):
    """A step whose result has come. The lists follow the batch's rows; `Any` is a NumPy array."""

    step: int
    requests: list[RequestId]
    serials: list[int]  # a request gets a new one whenever it is admitted
    starts: list[int]
    counts: list[int]
    is_decode: bool
    admitted: dict[RequestId, tuple[Origin, Tokens]] = {}
    finished: list[RequestId] = []
    preempted: list[RequestId] = []
    # `slots` has: the last slot of each row, then `stretches`, then grants, then releases.
    stretches: list[tuple[RequestId, int]] = []  # and where each begins
    grants: int = 0
    slots: list[Any] | None = None
    # Cache slots; then lengths and positions, unless a graph has them.
    inputs: list[Any] | None = None
    finite: list[bool] | None = None  # whether each row's logits were
    sampled: list[list[int]] | None = None
    unsaved: list[int] = []  # rows whose recurrent state missed its checkpoint
    sent: list[tuple[RequestId, list[int], int | None]] = []
    seen: list[Sighting] = []  # by the check of values


class Unfollowed(Event):
    """A request has come that these rules cannot follow."""

    rules: list[str]
