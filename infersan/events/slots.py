"""Events of an engine whose block tables are on the device, a slot for each token."""

from typing import Any

from infersan.events import Event, Origin, RequestId, Tokens
from infersan.events.device import Sighting


class SlotResult(Event):
    """What the device made of the last `SlotStep`, by its rows."""

    is_early: bool = False  # the engine has yet to take its tokens; `Delivered` follows
    finite: list[bool] | None = None  # whether each row's logits were
    sampled: list[list[int]] | None = None
    unsaved: list[int] = []  # rows whose recurrent state missed its checkpoint
    sent: list[tuple[RequestId, list[int], int | None]] = []
    seen: list[Sighting] = []  # by the check of values


class SlotStep(Event):
    """A step whose slots have come. The lists follow the batch's rows; `Any` is a NumPy array."""

    step: int
    requests: list[RequestId]
    serials: list[int]  # a request gets a new one whenever it is admitted
    starts: list[int]
    counts: list[int]
    is_decode: bool
    admitted: dict[RequestId, tuple[Origin, Tokens]] = {}
    finished: list[RequestId] = []
    preempted: list[RequestId] = []
    # `slots` has: the last slot of each row and those of `reserved`, then `stretches`, then grants,
    # then releases. With a window's pool: then all of the first two in it, its grants and releases.
    stretches: list[tuple[RequestId, int]] = []  # and where each begins
    grants: int = 0
    releases: int = 0
    window_grants: int = 0
    # Under speculation, the rows that decode, with the number of pages that each has been given.
    # Only the device knows where they start.
    reserved: dict[int, int] = {}
    width: int = 0  # the tokens of each row, in a step that verifies drafts
    slots: list[Any] | None = None
    # Cache slots; then lengths and positions, unless a graph has them; then tokens, if they are
    # chains of drafts.
    inputs: list[Any] | None = None
    # Slots of recurrent state: each row's; then, if hits are followed, the sources of copies,
    # their destinations, and where each row saves a checkpoint (-1 for nowhere).
    states: list[Any] | None = None
    saved_lengths: list[int] = []  # of a prefill's checkpoints
    result: SlotResult | None = None  # or it follows, as an event of its own


class Unfollowed(Event):
    """A request has come that these rules cannot follow."""

    rules: list[str]
