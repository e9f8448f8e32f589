"""Whether a request is recomputed once more, and which cached blocks it may read then."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from infersan.events import Finding, Origin, RequestId
from infersan.events.actions import Retry
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence

FAULTS_PER_MINUTE = 1024
TRIES_PER_FAULT = 2
FAILURES_PER_FAULT = 4  # with no recovery, after which its other requests are not tried
MOST_WORK = 16  # that may be repeated for one request, in multiples of its length
RECOVERY = 4  # steps since a recomputation, and positions past the fault


@dataclass(eq=False)
class _Fault:
    """All that is found in one step."""

    step: int
    struck: list[Sequence] = field(default_factory=list)
    failed: set[RequestId] = field(default_factory=set)


@dataclass
class _History:
    origin: Origin
    fault: _Fault | None = None  # that it has yet to recover from
    tries: int = 0
    position: int = 0  # the furthest at which that fault struck it
    work: int = 0
    has_namespace: bool = False


class Retries:
    """Tries are counted for each fault, so a long request survives any number that go away."""

    def __init__(self, ledger: Ledger, is_open: Callable[[RequestId], bool]) -> None:
        self._ledger = ledger
        self._is_open = is_open
        self._histories: dict[RequestId, _History] = {}
        self._prune_at = 0
        self._fault: _Fault | None = None
        self._recent: deque[float] = deque(maxlen=FAULTS_PER_MINUTE)
        self._said_spent = False
        self.hopeless: list[Sequence] = []  # waiting for a recomputation; the caller fails them

    def plan(
        self, sequence: Sequence, finding: Finding, *, blamed: bool, is_source: bool
    ) -> Retry | str:
        """Or why the request must fail, which is empty if that has been said.

        `blamed`: it did not merely read what another request damaged. `is_source`: it computed
        a prefix for others that the fault has struck.
        """
        history = self._history(sequence.request, sequence.origin)
        if sequence.origin.recomputed:
            history.work += min(sequence.cursor, sequence.known) - sequence.cached
        if self._has_recovered(sequence, history):
            history.fault, history.tries, history.position = None, 0, 0
        if history.work > MOST_WORK * sequence.known:
            return f"faults have had it computed {MOST_WORK} times over"
        came_back, is_new = blamed and history.tries > 0, history.fault is None
        if (refusal := self._spend(history, blamed)) is not None:
            if came_back and history.fault and history.tries >= TRIES_PER_FAULT:
                self._give_up(sequence.request, history.fault)
            return refusal
        if is_new and history.fault:
            history.fault.struck.append(sequence)
        history.position = max(history.position, sequence.done)

        namespace, use_cache = "", True
        if came_back:
            # The cause may be in cached data that looks sound, or in whoever computed it.
            blames_hit = (
                sequence.cached and finding.taints and not (finding.spoiled or finding.ranks)
            )
            use_cache = not (is_source or blames_hit)
            namespace = f"step {self._ledger.step}" if use_cache else f"request {sequence.serial}"
        elif finding.remedy != "recompute" or self._ledger.layout.has_loads:
            # Hashes would collide again; and other requests load what a connector has stored.
            namespace = "" if history.has_namespace else "first"
        if namespace:
            history.has_namespace, origin = True, sequence.origin
            weights = self._ledger.weights_epoch, origin.adapter, sequence.adapter_digest
            namespace = repr((namespace, origin.salt, weights))
        return Retry(sequence.request, namespace, use_cache)

    def refuses_load(self, request: RequestId, origin: Origin) -> str | None:
        """For a request that is to compute what it was loading. None if it may."""
        return self._spend(self._history(request, origin), True)

    def _spend(self, history: _History, blamed: bool) -> str | None:
        if blamed and history.tries >= TRIES_PER_FAULT:
            return f"the fault came back after {TRIES_PER_FAULT} recomputations"
        if not (self._fault and self._fault.step == self._ledger.step):
            now = time.monotonic()
            if len(self._recent) == self._recent.maxlen and now - self._recent[0] < 60:
                said, self._said_spent = self._said_spent, True
                return "" if said else f"the engine's {len(self._recent)} faults a minute are spent"
            self._recent.append(now)
            self._fault, self._said_spent = _Fault(self._ledger.step), False
        history.fault = history.fault or self._fault
        history.tries += blamed
        return None

    def _give_up(self, request: RequestId, fault: _Fault) -> None:
        """Otherwise each request that waits would compute the shared prefix and fail in turn."""
        fault.failed.add(request)
        if len(fault.failed) != FAILURES_PER_FAULT:
            return
        untried = []
        for struck in fault.struck:
            if struck.request in fault.failed:
                continue
            history = self._histories.get(struck.request)
            now = self._ledger.live.get(struck.request)
            if not (history and history.fault is fault and self._is_open(struck.request)):
                return
            if now and self._has_recovered(now, history):
                return
            if now is None and history.tries < TRIES_PER_FAULT:
                untried.append(struck)
        self.hopeless += untried

    def _has_recovered(self, sequence: Sequence, history: _History) -> bool:
        ended = self._ledger.step - len(self._ledger.in_flight)
        return ended + 1 - sequence.admitted >= RECOVERY <= sequence.done - history.position

    def _history(self, request: RequestId, origin: Origin) -> _History:
        history = self._histories.get(request)
        if history is None or history.origin is not origin:
            if len(self._histories) >= self._prune_at:
                self._histories = {r: h for r, h in self._histories.items() if self._is_open(r)}
                self._prune_at = 2 * len(self._histories) + 16
            history = self._histories[request] = _History(origin)
        return history
