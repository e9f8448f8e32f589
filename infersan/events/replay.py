"""An audit: what was served for one request, and what running its tokens again gave."""

from typing import Any, Literal

from msgspec import Struct

from infersan.events import Event, RequestId

# How a request's tokens are run again, each time into an empty cache.
# prefill: as the engine would run them as a prompt. rechunked: the same, cut at other positions.
# eager: with no graph and no compiled code, and a look at each module. jittered: the same, with the
# embeddings moved by a rounding error. decode: eagerly, a token at a time. graph: the same, as the
# engine would run it. search: eagerly, with a look for NaN at every position. as loaded:
# eagerly, and only if the weights are still those of start-up.
Way = Literal["prefill", "rechunked", "eager", "jittered", "decode", "graph", "search", "as loaded"]
UPDATED = "the weights have changed"  # why an audit was abandoned
EMBEDDED = "embedded"  # the first layer's input, among the reference's modules
AHEAD = ", ahead of "  # between a module and its child, in the name of that child's input


class Readings(Struct):
    """Of consecutive positions. The arrays have a row for each."""

    start: int
    projections: Any  # random ones, of the last hidden state; on SGLang, of the logits
    logprobs: Any  # of the token that was served next; None where an adapter may change the head


class FirstNaN(Struct):
    module: str
    position: int
    weight: str  # one of the module's that is not finite, if there is any


class Replay(Struct):
    """An order to run the tokens up to `end`, and to read those from `start` on."""

    way: Way
    start: int
    end: int


class Verdict(Struct):
    """Mailed by the checker. With no replays, the audit is over."""

    audit: int
    replays: list[Replay] = []
    is_urgent: bool = False  # they may overdraw the budget
    parks: bool = False  # the request is to be kept, for replays that may be ordered much later
    renews: bool = False  # the engine has changed its ways, which further audits are to test
    blames_cache: bool = False  # it was wrong from its first recorded token on


class ServedCheckpoint(Struct):
    name: str  # a folder, or a name on the hub
    revision: str | None
    choices: dict[str, Any]  # the operator's, as the reference's `Choices` has them
    obstacle: str  # why the reference would not be comparable


class NewAuditor(Event):
    scheduler: int  # its source
    dtype: str  # the coarsest that it computes in
    has_choices: bool  # of experts or of keys, which a rounding error can turn
    is_coarse: bool  # its weights, KV or recurrent state lose more than that type does
    has_graphs: bool
    checkpoint: ServedCheckpoint | None  # None if `model.reference` is off
    can_avoid_graphs: bool = True


class Watched(Event):
    """The workers are to record a request, or it gave NaN and is to be explained."""

    audit: int
    request: RequestId
    name: str
    traits: list[str]
    is_nan: bool = False


class Recorded(Event):
    audit: int
    readings: Readings
    paths: list[str]  # of the step that gave each
    prompt_end: int
    tokens: list[int]  # none if the model was also given media or embeddings
    adapter: str  # its folder


class Replayed(Event):
    audit: int
    way: Way
    readings: Readings | None  # None if it was cut short by a NaN
    modules: dict[str, Any]  # in the order in which they ended: by position, output and projection
    widths: dict[str, int]  # of their first outputs, where transformers may have the same
    nan: FirstNaN | None
    is_warm: bool  # for want of room, it read the request's first blocks from the prefix cache
    is_last: bool  # of those that were ordered together


class Hurry(Event):
    """The engine's user waits for all verdicts. The answer says whether one is still to come."""


class Abandoned(Event):
    audit: int
    reason: str
