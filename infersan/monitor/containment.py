"""What `INFERSAN=contain` does about a corruption."""

import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple, Protocol

from infersan.events import BlockId, Finding, RequestId
from infersan.invariants.ledger import Ledger
from infersan.invariants.rule import quoted
from infersan.invariants.sequence import Sequence
from infersan.records import Action

RECOMPUTES_PER_REQUEST = 2
RECOMPUTES_PER_MINUTE = 1024


class Levers(Protocol):
    """What an engine's scheduler lets us do, between two of its own calls."""

    def is_open(self, request: RequestId) -> bool:
        """Whether the request can still be sent tokens."""

    def mend_pool(self) -> None:
        """Make the pool's reference counts cover its tables, so that releasing blocks is safe."""

    def recompute(self, request: RequestId, *, use_cache: bool) -> bool:
        """Drop the request's KV and its tokens in flight, and queue it again. False if it can't."""

    def fail(self, request: RequestId) -> None:
        """End the request with an error to its client, in place of any token not yet sent."""

    def evict(self, blocks: Collection[BlockId]) -> int:
        """Take blocks out of the prefix cache. Returns how many were in it."""


class Outcome(NamedTuple):
    action: Action
    detail: str


class Containment:
    """One decision for the replica, made in its scheduler, so all ranks see it in one step."""

    def __init__(self, ledger: Ledger, levers: Levers) -> None:
        self._ledger = ledger
        self._levers = levers
        self._recent: deque[float] = deque(maxlen=RECOMPUTES_PER_MINUTE)
        self._said_exhausted = False

    def contain(self, finding: Finding, affected: list[Sequence], blocks: set[BlockId]) -> Outcome:
        if finding.invariant == "kv.ownership":
            self._levers.mend_pool()
        reasons = []
        for sequence in affected:
            if finding.remedy == "fail":
                self._fail(sequence)
            elif not sequence.action and self._is_current(sequence):
                reasons.append(self._recompute_or_fail(sequence, finding))
        # Last, because an engine may publish more of a request's blocks as it releases them.
        evicted = self._levers.evict(blocks)

        parts = [f"evicted {evicted} block{'' if evicted == 1 else 's'}"] if evicted else []
        action: Action = "reported"
        taken: Action
        for taken in ("recomputed", "failed"):
            if names := [sequence.name for sequence in affected if sequence.action == taken]:
                parts.append(f"{taken} {quoted(names)}")
                action = taken
        because = [f" ({reason})" for reason in dict.fromkeys(reasons) if reason]
        return Outcome(action, " and ".join(parts) + "".join(because))

    def _is_current(self, sequence: Sequence) -> bool:
        """False once the request has ended, or has started over as another sequence."""
        successor = self._ledger.live.get(sequence.request, sequence)
        return successor is sequence and self._levers.is_open(sequence.request)

    def _recompute_or_fail(self, sequence: Sequence, finding: Finding) -> str:
        """Returns why the request failed, if that is worth saying."""
        origin, now = sequence.origin, time.monotonic()
        # A connector may have stored the bad blocks, beyond the reach of eviction.
        use_cache = finding.remedy == "recompute" and not (
            origin.recomputed or self._ledger.layout.has_loads
        )
        reason = ""
        if origin.recomputed >= RECOMPUTES_PER_REQUEST:
            reason = f"the fault came back after {RECOMPUTES_PER_REQUEST} recomputations"
        elif len(self._recent) == self._recent.maxlen and now - self._recent[0] < 60:
            if not self._said_exhausted:
                reason = f"the engine's {RECOMPUTES_PER_MINUTE} recomputations a minute are spent"
            self._said_exhausted = True
        elif self._levers.recompute(sequence.request, use_cache=use_cache):
            origin.recomputed += 1
            self._recent.append(now)
            self._said_exhausted = False
            sequence.action = "recomputed"
            return ""
        else:
            reason = "the engine cannot recompute a request in this state"
        self._fail(sequence)
        return reason

    def _fail(self, sequence: Sequence) -> None:
        self._levers.fail(sequence.request)
        sequence.action = "failed"
