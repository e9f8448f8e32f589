"""What is done about a bad transfer, whose request is mostly not in the batch yet."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from infersan.checker.response import Response
from infersan.checker.rules import Rules
from infersan.events import BlockId, Finding, Remedy
from infersan.invariants.shadow.facts import Dispatched
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.transit import Fact, Reused, Transit
from infersan.records import Violation

# One fault breaks several rules. The one that is named says most about its cause.
_TELLING = ("transfer.identity", "transfer.order", "transfer.lease")


class TransferResponse:
    """A transfer is named once, unless it goes on to harm another request."""

    def __init__(self, response: Response, rules: Rules, ledger: Ledger, pins: bool) -> None:
        """`pins`: the engine's levers can keep blocks out of the pool."""
        self._pins = pins
        self._response = response
        self._step: Dispatched | None = None  # whose findings wait for a gate
        self._rules = rules
        self._ledger = ledger
        self._found: list[tuple[Transit, Finding]] = []
        self._granted: list[tuple[int, Reused]] = []  # with their steps
        # Reported, and left to be read.
        self._unread: WeakKeyDictionary[Transit, tuple[Finding, Violation]] = WeakKeyDictionary()
        self._pinned: dict[Transit, list[BlockId]] = {}

    def judge(self, facts: Iterable[Fact], remedy: Remedy = "recompute") -> None:
        found = [(fact.transit, finding) for fact in facts for finding in self._rules.check(fact)]
        found.sort(key=lambda pair: (*_TELLING, pair[1].invariant).index(pair[1].invariant))
        for transit, finding in found:
            if not transit.cause or finding.spoiled:
                finding.remedy = remedy
                self._found.append((transit, finding))
                if finding.severity == "corruption":
                    transit.cause = transit.cause or finding.invariant
            else:
                self._add_ranks(transit, finding)

    @property
    def has_findings(self) -> bool:
        return bool(self._found)

    def resume(self) -> None:
        if self._found and (step := self._step or next(reversed(self._ledger.in_flight), None)):
            self.act(step)

    def reused(self, facts: list[Reused]) -> None:
        """A grant waits for the schedule, which says to whom. A free can still be undone."""
        for fact in facts:
            if fact.what == "granted":
                self._granted.append((self._ledger.step + 1, fact))
            else:
                self.judge([fact])
                if fact.transit.cause:
                    self._pin(fact.transit)

    def first_read(self, load: Transit, step: Dispatched) -> None:
        if unread := self._unread.pop(load, None):
            finding, violation = unread
            finding.spoiled = sorted(load.blocks)
            self._response.follow(finding, violation, step)

    def act(self, step: Dispatched) -> None:
        granted, self._granted = self._granted, []
        for number, fact in granted:
            if fact.transit.over:
                continue
            # Workers look at a stray handle only in a step, so it may have ended long ago.
            if fact.transit.moving and any(s.step <= number for s in self._ledger.in_flight):
                self._granted.append((number, fact))
                continue
            holders = self._ledger.blocks.holders_of(fact.blocks, self._ledger.live.values())
            fact.others = [holder.name for holder in holders]
            self.judge([fact])
        self._step = (self._step or step) if self._found else None
        if self._response.must_wait:
            return
        step, self._step = self._step or step, None
        while self._found:
            transit, finding = self._found.pop(0)
            if transit.refused and finding.invariant == transit.cause:
                self._response.handle_refused(finding, transit, step)
                continue
            if finding.severity == "corruption":
                self._pin(transit)
            if transit.read and finding.severity == "corruption":
                finding.spoiled = sorted({*finding.spoiled, *transit.blocks, *transit.failed})
                self._response.handle(finding, step)
                continue
            if not (self._pins or finding.spoiled or self._is_open(transit)):
                self._response.announce(finding, step.step, [transit.name])
                continue
            violation = self._response.handle_transfer(finding, transit, step)
            if violation.action == "reported" and finding.severity == "corruption":
                self._unread.setdefault(transit, (finding, violation))

    def abandoned(self, load: Transit) -> None:
        """Its data is in the prefix cache, and is wrong or will never be checked."""
        if self._response.contains:
            self._response.actions.soon("evict", load.blocks)

    def ended(self, transit: Transit) -> None:
        if blocks := self._pinned.pop(transit, None):
            self._response.actions.soon("unpin", blocks)

    def _is_open(self, transit: Transit) -> bool:
        return not self._response.contains or self._response.actions.is_open(transit.request)

    def _pin(self, transit: Transit) -> None:
        """Data may still be on its way, into blocks that the engine thinks it can hand out."""
        is_moving = transit.step and not transit.over
        if self._response.contains and is_moving and transit not in self._pinned:
            self._pinned[transit] = blocks = sorted(transit.blocks)
            self._response.actions.soon("pin", blocks)

    def _add_ranks(self, transit: Transit, finding: Finding) -> None:
        for other, first in self._found:
            if other is transit and first.invariant == finding.invariant:
                first.ranks = sorted({*first.ranks, *finding.ranks})
