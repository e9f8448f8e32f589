"""What `INFERSAN=contain` does about a corruption."""

from typing import NamedTuple

from infersan.checker.retries import Retries
from infersan.checker.rules import rule_of
from infersan.events import BlockId, Finding
from infersan.events.actions import Actions, Retry
from infersan.invariants.rule import quoted
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transit import Transit
from infersan.records import Action

_CANNOT = "the engine cannot recompute a request in this state"


class Outcome(NamedTuple):
    action: Action
    detail: str


class Containment:
    """One decision for the replica, made in its scheduler, so all ranks see it in one step."""

    def __init__(self, ledger: Ledger, actions: Actions) -> None:
        self._ledger = ledger
        self.actions = actions
        self._retries = Retries(ledger, actions.is_open)
        self._mended = -1  # the step

    def contain(self, finding: Finding, affected: list[Sequence], blocks: set[BlockId]) -> Outcome:
        """Adds to `affected` any other request that it fails."""
        parts, reasons = [], []
        action: Action = "reported"
        struck = [s for s in affected if not s.action and self._is_current(s)]
        if rule_of(finding).mends_pool:
            if self._mended != self._ledger.step or not finding.taints:
                self.actions.mend_pool()
                self._mended = self._ledger.step
            if not finding.taints and len(left := self._unrepaired(struck)) < len(struck):
                parts.append("took what was freed back before anything overwrote it")
                struck, action = left, "repaired"
        scrubs = rule_of(finding).zeroes_blocks and blocks and self.actions.scrub(blocks)
        if finding.remedy != "fail":
            spared = [sequence for sequence in struck if sequence.request not in finding.fails]
            reasons = self._recompute_or_fail(spared, finding, affected)
        for sequence in affected:
            if finding.remedy != "fail" and sequence.request not in finding.fails:
                continue
            # A late finding may name a request that has had its whole answer.
            if finding.starts is None or self.actions.is_open(sequence.request):
                self._fail(sequence)
        # Last, because an engine may publish more of a request's blocks as it releases them.
        evicted = self.actions.evict(blocks)

        if evicted and isinstance(evicted, int):
            evicted = f"evicted {evicted} block{'' if evicted == 1 else 's'}"
        if evicted:
            parts.append(str(evicted))
        if scrubs:
            parts.append(f"zeroed {len(blocks)} block{'' if len(blocks) == 1 else 's'}")
        taken: Action
        for taken in ("recomputed", "failed"):
            if names := [sequence.name for sequence in affected if sequence.action == taken]:
                parts.append(f"{taken} {quoted(names)}")
                action = taken
        because = [f" ({reason})" for reason in dict.fromkeys(reasons) if reason]
        return Outcome(action, " and ".join(parts) + "".join(because))

    def contain_transfer(self, finding: Finding, transit: Transit) -> Outcome:
        """A load that never ends cannot be replaced: the connector may report it at any time."""
        request, name = transit.request, quoted([transit.name])
        if transit.direction == "send" or not self.actions.is_open(request):
            kept = finding.severity == "corruption" and not transit.over
            return Outcome("reported", "kept its blocks out of the pool" if kept else "")
        if finding.severity == "stall" and (transit.awaits_peer or transit.over):
            return Outcome("reported", "")  # the producer may only be busy, or was
        reason: str | None = ""
        if finding.severity == "corruption":
            reason = self._retries.refuses_load(request, transit.origin)
            # One that was never issued has been refused.
            if reason is None and transit.step and not self.actions.discard_load(request):
                reason = _CANNOT
        if reason is None:
            transit.origin.recomputed += 1
            self.actions.count_as_loaded(request, transit.start, transit.end)
            return Outcome("recomputed", f"dropped the load and recomputed {name} here")
        self.actions.fail(request)
        return Outcome("failed", f"failed {name}" + (f" ({reason})" if reason else ""))

    def _is_current(self, sequence: Sequence) -> bool:
        """False once the request has ended, or has started over as another sequence."""
        successor = self._ledger.live.get(sequence.request, sequence)
        return successor is sequence and self.actions.is_open(sequence.request)

    def _unrepaired(self, holders: list[Sequence]) -> list[Sequence]:
        """A block that was freed and not handed out still has its data. It is safe again if the
        engine's tables have it, since the mended pool then counts it for as long as they do."""
        left = []
        for sequence in holders:
            blocks: set[BlockId] = set()
            for g, _ in self._ledger.blocks.groups:
                blocks.update(sequence.tables[g][sequence.held_from[g] :])
            if self.actions.holds(sequence.request, blocks - {self._ledger.layout.null_block}):
                sequence.cause = ""  # it carries on, so the same fault again would be news
            else:
                left.append(sequence)
        return left

    def _recompute_or_fail(
        self, struck: list[Sequence], finding: Finding, affected: list[Sequence]
    ) -> list[str]:
        """Returns why requests failed."""
        named = set(finding.requests)
        sources = {source for sequence in struck for source, _ in sequence.sources}
        has_culprit = any(sequence.request in named for sequence in struck)
        plans = {
            sequence: self._retries.plan(
                sequence,
                finding,
                blamed=sequence.request in named or not has_culprit,
                is_source=sequence in sources,
            )
            for sequence in sorted(struck, key=lambda sequence: sequence.serial)
        }
        refused = set(self.actions.recompute([p for p in plans.values() if isinstance(p, Retry)]))
        reasons = []
        for sequence, plan in plans.items():
            if isinstance(plan, Retry) and sequence.request not in refused:
                sequence.action = "recomputed"
                sequence.origin.recomputed += 1
            else:
                reasons.append(_CANNOT if isinstance(plan, Retry) else plan)
                self._fail(sequence)
        while self._retries.hopeless:
            affected.append(self._retries.hopeless.pop())
            self._fail(affected[-1])
        return reasons

    def _fail(self, sequence: Sequence) -> None:
        self.actions.fail(sequence.request)
        sequence.action = "failed"
