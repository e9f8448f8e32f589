"""What is written down: the records of a trace, which are also what logs and alerts are made of.

No record holds text, token ids or a fingerprint of either. Fields are only ever appended, with a
default; see docs/traces.md.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

Severity = Literal["corruption", "hazard", "stall"]
Action = Literal["reported", "repaired", "recomputed", "failed"]
Role = Literal["hurt", "exposed", "stalled"]  # exposed: another request read its data
AuditOutcome = Literal["clean", "inconclusive", "mismatched", "dropped"]
Phase = Literal["prefill", "decode", "verify", "mixed", "empty"]
RunKind = Literal["live", "warmup", "capture", "dummy", "replay"]
TransferEvent = Literal["issued", "landed", "failed", "credited", "read"]


class Record(msgspec.Struct, array_like=True, gc=False):
    """Base of all records. `time` fields are nanoseconds since the epoch."""


class Admitted(Record, tag="admitted"):
    """Names a sequence: a request from its admission until it finishes or is preempted.

    Repeated now and then for long ones, so that the name outlives the ring's wrap.
    """

    engine: int
    step: int
    sequence: int
    request: str  # the id that the client knows
    known: int  # tokens known at admission
    cached: int  # of those, how many were not computed again


class Request(Record, tag="request"):
    """Sums up a request that has left the batch for good. Kept for much longer than its steps."""

    engine: int
    request: str  # the id that the client knows
    first_step: int
    first_time: int
    last_step: int  # the engine's last step with tokens before the request left
    last_time: int
    prompt: int  # tokens, with any that a streaming client added later
    cached: int  # of those, how many were not computed at its first admission
    generated: int = 0  # tokens sampled, which may include accepted drafts past a stop
    preemptions: int = 0
    finished: bool = True  # False if its end was not seen, as when the engine stopped first
    arrived: int = 0
    settings: dict[str, float | bool | str] = {}  # those that are not at their usual values
    sources: list[tuple[str, int]] = []  # whose cache it hit, and up to where; "" for a load
    ending: str = ""  # the engine's reason, if the engine ended it
    serial: int = 0  # tells apart requests that share an id


class Step(Record, tag="step"):
    """The scheduler dispatched a step. The three lists are parallel, one entry a row."""

    engine: int
    step: int
    time: int
    phase: Phase
    sequences: list[int]
    starts: list[int]
    counts: list[int]
    drafts: int = 0
    blocks: Sequence[tuple[int, tuple[list[int], ...]]] = ()  # (sequence, new ids in each group)
    released: Sequence[int] = ()  # sequences that finished or were preempted before this step


class Decodes(Record, tag="decodes"):
    """Consecutive decode steps of the same rows, from `step` on. Readers turn it into `Step`s."""

    engine: int
    step: int
    times: list[int]
    sequences: list[int]
    starts: list[int]  # in the first step; each later one is a position further
    blocks: list[tuple[int, list[tuple[int, tuple[list[int], ...]]]]]  # (step, its `blocks`)

    def steps(self) -> Iterator[Step]:
        blocks, counts = dict(self.blocks), [1] * len(self.starts)
        for offset, time in enumerate(self.times):
            step, starts = self.step + offset, [start + offset for start in self.starts]
            rows = self.sequences, starts, counts
            yield Step(self.engine, step, time, "decode", *rows, 0, blocks.get(step, []), [])


class Forward(Record, tag="forward"):
    """One rank ran the model. `step` is 0 unless `kind` is live."""

    engine: int
    step: int
    time: int
    rank: int
    kind: RunKind
    path: str  # eager, compiled, piecewise, breakable or full
    rows: int
    tokens: int
    padded_rows: int
    padded_tokens: int
    key: str = ""  # by which the engine found its graph
    reason: str = ""  # why it was no full graph, on an engine that has graphs


class Aside(Record, tag="aside"):
    """A drafter or an encoder ran in a live step."""

    engine: int
    step: int
    time: int
    rank: int
    role: str
    replays: int  # of graphs; 0 if it ran without


class Transfer(Record, tag="transfer"):
    """Something happened to a load or a send of KV. Records are in the order of the events.

    `landed` and `failed` are one rank's report, with that rank's time. `credited` is when the
    scheduler takes the transfer as over, and `read` the step that first reads a load.
    """

    engine: int
    step: int
    time: int
    transfer: int  # its number on this engine
    event: TransferEvent
    direction: Literal["load", "send"]
    request: str
    peer: str
    start: int
    end: int
    blocks: list[int] = []  # at its issue
    rank: int = -1
    bytes: int = 0  # these two at a landing, where the transport is known
    buffers: int = 0


class Collective(Record, tag="collective"):
    """One rank entered a collective. These are kept in a region of their own, and not as frames.

    Ranks' records of one call have the same `world`, `group`, `members` and `sequence`.
    """

    world: str
    group: str
    members: list[int]
    rank: int
    sequence: int
    time: int
    step: int
    stage: int
    phase: str
    op: str
    dtype: str
    shape: list[int]
    calls: int = 1  # more for a graph replay, whose `sequence` is that of its last


class Violation(Record, tag="violation"):
    """A broken rule. Records of one run with the same `id` are one violation: the one with the
    highest `revision` stands. A worker writes revision 0; the scheduler then adds the action."""

    id: str
    revision: int
    time: int
    invariant: str
    severity: Severity
    run: str
    engine: int
    step: int
    requests: list[str]
    ranks: list[int]  # the culprits; empty when the fault is the engine core's
    message: str
    expected: str
    actual: str
    details: list[str] = []
    action: Action = "reported"
    action_detail: str = ""  # such as: evicted 2 blocks and recomputed "low"
    tokens_escaped: int = 0
    fix: str = ""  # the fix for the known defect that this looks like
    counting: bool = False  # more tokens may have left, or may yet leave, than `tokens_escaped`
    victims: int = 0  # how many requests it harmed, if `requests` does not list them all
    exposed: list[str] = []  # requests whose data was read by those that it harmed

    @property
    def escaped(self) -> int | None:
        """How many suspect tokens were sent, if that is known. Containment lets no more leave."""
        return None if self.counting and self.action == "reported" else self.tokens_escaped

    @property
    def request_count(self) -> int:
        return max(self.victims, len(self.requests))


class Gap(Record, tag="gap"):
    """Something that is not covered, and why."""

    invariant: str
    reason: str
    missed: bool = False  # it was meant to be covered, so the run is not fully checked


class Duty(Record, tag="duty"):
    """A rule that a process is meant to run. Once its counter `occasion` has reached `least`, the
    rule must have made a check there. Without an occasion, the traffic decides whether it does."""

    invariant: str
    occasion: str = ""
    least: int = 0


class InternalError(Record, tag="error"):
    """An error of infersan's own, which switched `where` off. Holds no exception text."""

    time: int
    where: str
    error: str  # the exception's type and the line that raised it


DEFERRED = "deferred until the engine imports"
INTERVENTIONS = "fixes/"  # begins the name of each fix's counter


class FixState(Record, tag="fix"):
    """What became of a fix that was asked for."""

    name: str
    applied: bool
    reason: str

    @property
    def is_deferred(self) -> bool:
        return self.reason.startswith(DEFERRED)


class Victim(Record, tag="victim"):
    """A violation has touched a request, which its own list may lack. Of the records with the same
    `violation`, `request`, `serial` and `role`, the last stands."""

    engine: int
    step: int
    time: int
    violation: str  # its id
    request: str
    serial: int = 0  # that of its `Request`
    invariant: str = ""
    role: Role = "hurt"
    position: int | None = None  # the first whose result is suspect
    tokens_escaped: int = 0
    counting: bool = True  # more tokens may have left than that
    action: Action = "reported"
    number: int = 0  # counts a file's victims from 1, so that a reader can tell how many are gone


class Audit(Record, tag="audit"):
    """What came of comparing one request with its replay, or with the reference."""

    engine: int
    step: int
    time: int
    request: str
    invariant: str
    outcome: AuditOutcome
    tokens: int = 0
    errors: dict[str, float] = {}  # by path, the median error; the reference's has the path "all"
    noise: float = 0.0  # these two in the unit of `errors`
    limit: float = 0.0
    modules: list[tuple[str, float]] = []  # of a mismatch: each layer's worst, with its error
    detail: str = ""  # why it was dropped


class Control(Record, tag="control"):
    """What `infersan control` had a scheduler do, ahead of `step`."""

    engine: int
    step: int
    time: int
    command: str
    outcome: str
