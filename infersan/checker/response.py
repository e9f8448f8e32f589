"""Turns a replica's findings into violations, and acts on them."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from infersan import ids
from infersan.checker import content
from infersan.checker.channel import LateError
from infersan.checker.containment import Containment, Outcome
from infersan.checker.incidents import Harm, Incidents
from infersan.checker.monitor import Monitor
from infersan.checker.rules import rule_of
from infersan.events import BlockId, Finding, Identity, RequestId
from infersan.events.actions import Actions
from infersan.invariants.device import taint
from infersan.invariants.rule import quoted
from infersan.invariants.shadow import lineage
from infersan.invariants.shadow.blocks import OVERWRITTEN
from infersan.invariants.shadow.facts import Dispatched
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import SOUND, Sequence
from infersan.invariants.shadow.transit import Transit
from infersan.records import Action, Violation
from infersan.settings import Mode
from infersan.trace import health

_MOST_OVERDUE, _MOST_RECENT = 1024, 256


@dataclass
class _Overdue:
    finding: Finding
    affected: list[Sequence]
    blocks: set[BlockId]
    violation: Violation | None = None
    stalled: Transit | None = None  # a load, which no step will come to read


def worker_violation_id(replica: str, step: int, invariant: str) -> str:
    """The same on every rank and in the scheduler, so that their records merge."""
    return f"{replica}-{step}-{invariant}"


class Response:
    """A request is named once: what follows from its first fault is no new violation.

    Without containment the damage stays in the cache, and requests that hit it later join the
    violation that caused it.
    """

    def __init__(
        self, monitor: Monitor, ledger: Ledger, actions: Actions, identity: Identity
    ) -> None:
        self._monitor = monitor
        self._ledger = ledger
        self._identity = identity
        self._numbers = itertools.count(1 + monitor.restarts * 10**9)
        self._lineage: lineage.Lineage | None = None
        self._rows: tuple[int, dict[RequestId, Sequence]] = -1, {}  # of one step
        self.actions, self.contains = actions, monitor.settings.mode is Mode.CONTAIN
        self._containment = Containment(ledger, actions)
        self._may_wait = True
        self._recent: deque[Violation] = deque(maxlen=_MOST_RECENT)
        # What could not be contained in time, because the engine had stopped waiting.
        self.overdue: deque[_Overdue] = deque(maxlen=_MOST_OVERDUE)
        self.left_in_cache: set[BlockId] = set()  # until a connector's hooks have been told
        self.incidents = Incidents(monitor, ledger)
        self.escaping, self.count_escapes = self.incidents.escaping, self.incidents.count_escapes

    @property
    def must_wait(self) -> bool:
        """Whether a finding is better held until the scheduler can act on it."""
        return self.contains and self._may_wait and not self.actions.are_possible

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        self._may_wait = False
        try:
            yield
        finally:
            self._may_wait = True

    def catch_up(self) -> None:
        """A request that has been sent a suspect token meanwhile can only be failed."""
        while self.overdue and self.actions.are_possible:
            late, violation = self.overdue[0], self.overdue[0].violation
            late.finding.starts = {}
            if violation is None or violation.tokens_escaped:
                late.finding.remedy = "fail"
            left = [sequence for sequence in late.affected if not sequence.action]
            if late.stalled is None:
                outcome = self._try(self._containment.contain, late.finding, left, late.blocks)
            else:
                outcome = self._try(self._containment.contain_transfer, late.finding, late.stalled)
            if outcome is None:
                return
            self.overdue.popleft()
            self._note_actions(left)
            if violation:
                violation.action, violation.action_detail = outcome
                if outcome.action != "reported":
                    self._monitor.add(f"actions/{outcome.action}")
                self.incidents.revise(self.incidents.of(violation))

    def _try(self, contain: Callable[..., Outcome], *arguments: object) -> Outcome | None:
        with contextlib.suppress(LateError):
            if self.contains and self.actions.are_possible:
                return contain(*arguments)
        return None

    def handle(self, finding: Finding, step: Dispatched) -> None:
        victims = self._victims(finding, step)
        if finding.severity != "corruption":
            self.announce(finding, step.step, [victim.name for victim in victims])
            return
        if not self.contains and (incident := lineage.known_cause(self._ledger, finding)):
            for victim in victims:
                self._join(incident, victim, step)
            self.incidents.expose(incident.violation, finding.exposed)
            return
        if self.contains and rule_of(finding).zeroes_blocks:
            finding.spoiled = taint.suspects(self._ledger, victims, step)
        affected, news, outcome = self._condemn(finding, victims)
        if victims and not news and not finding.recorded:
            if earlier := victims[0].incident:
                lineage.blame(self._ledger, finding, affected, earlier)
            return
        violation = self.violation(finding, step.step, [])
        violation.tokens_escaped = 0 if outcome else finding.already_sent
        sent = dict.fromkeys(victims[:1], violation.tokens_escaped)
        self._account(violation, finding, victims, affected, outcome, sent)
        self._monitor.announce(copy.copy(violation))  # the original goes on counting

    def handle_late(self, finding: Finding, step: Dispatched) -> None:
        """For a fault in an earlier step. A request that has been sent a token since then fails."""
        assert finding.starts is not None
        # A request that has ended is known by its short id, here and in the worker.
        whole = ids.restorer(s.request for s in self._ledger.open_sequences())
        starts = {ids.shorten(request): start for request, start in finding.starts.items()}
        finding.starts = {whole.get(request, request): start for request, start in starts.items()}
        victims = lineage.since(self._ledger, finding.starts, finding.step)
        sent = {s: s.sampled_from(finding.starts.get(s.request, s.cursor)) for s in victims}
        is_news = any(s.bad_from == SOUND or s.joined for s in victims)
        finding.evict = lineage.backdate(self._ledger, finding, victims)
        finding.remedy = "fail" if any(sent.values()) else "recompute"
        named = [s for s in victims if s.request in finding.starts]
        affected, _, outcome = self._condemn(finding, [s for s in named if not s.sealed])
        if not (is_news or finding.recorded):
            return
        violation = self.violation(finding, step.step, [s.name for s in named])
        self._account(violation, finding, named, affected, outcome, sent)
        for sequence in victims:
            sequence.joined = False
        if not outcome:
            lineage.blame(self._ledger, finding, victims, self.incidents.of(violation))
        violation.tokens_escaped = sum(sent.values())
        if finding.recorded:  # and announced, by the rank that found it
            self._monitor.keep(violation)
        else:
            self._monitor.announce(copy.copy(violation))

    def handle_content(self, finding: Finding, flawed: content.Flawed) -> None:
        """For blocks that may have been wrong for a while. What another rule has explained is
        still evicted, but is no new violation."""
        ledger, seen = self._ledger, flawed.seen
        blocks = content.in_place(ledger, seen)
        harmed = [each for each in flawed.harmed if each.is_new]
        is_news = bool(harmed or not flawed.harmed)
        is_news &= not (blocks and all(map(ledger.blocks.is_condemned, blocks)))
        victims = [each.sequence for each in harmed if each.sequence]
        finding.fails = [each.sequence.request for each in harmed if each.sequence and each.sent]
        finding.evict = [*blocks]
        for _, sequence, start, _ in harmed if is_news else ():
            if sequence:
                sequence.bad_from, sequence.cause = min(sequence.bad_from, start), finding.invariant
        if not is_news:
            victims, finding.fails = [], []
        finding.evict += ledger.blocks.left_by({s for s in victims if s.sealed})
        affected, _, outcome = self._condemn(finding, [s for s in victims if not s.sealed])
        ledger.blocks.spoil(blocks)
        if not is_news:
            earlier = (each.sequence.incident for each in flawed.harmed if each.sequence)
            if incident := next(filter(None, earlier), None):
                ledger.blocks.blame(blocks, OVERWRITTEN, incident)
            return
        finding.spoiled = blocks
        violation = self.violation(finding, seen.step, [each.name for each in harmed])
        sent = {each.sequence: each.sent for each in harmed if each.sequence}
        self._account(violation, finding, victims, affected, outcome, sent)
        for each in (each for each in harmed if not each.sequence):
            self.incidents.record(violation, each.name, 0, Harm(each.start, each.sent))
        if not outcome:
            lineage.blame(ledger, finding, victims, self.incidents.of(violation))
        violation.tokens_escaped = sum(each.sent for each in harmed)
        self._monitor.announce(copy.copy(violation))

    def handle_answer(
        self, finding: Finding, violation: Violation, sent: Mapping[Sequence, int], start: int
    ) -> None:
        """Adds to `violation` a request whose KV is suspect from `start` on. It may have ended."""
        sequences = [*sent]
        ledger, before = self._ledger, Outcome(violation.action, violation.action_detail)
        finding.starts = {s.request: max(start, s.cached) for s in sequences}
        finding.evict = lineage.backdate(ledger, finding, sequences)
        affected, _, outcome = self._condemn(finding, [s for s in sequences if not s.sealed])
        self._account(violation, finding, affected, affected, outcome, sent)
        if not outcome:
            lineage.blame(ledger, finding, sequences, self.incidents.of(violation))
        elif outcome.action == "reported" != before.action or not outcome.detail:
            violation.action, violation.action_detail = before

    def explain(self, invariant: str, name: str, detail: str) -> None:
        """Adds to the first of the recent violations of this rule that names the request."""
        recent = (each for each in self._recent if each.invariant == invariant)
        if violation := next((each for each in recent if name in each.requests), None):
            violation.details = [*violation.details, detail]
            self.incidents.revise(self.incidents.of(violation))
            said = "infersan: %s at step %d: %s"
            self._monitor.log.warning(said, invariant, violation.step, detail)

    def handle_transfer(self, finding: Finding, transit: Transit, step: Dispatched) -> Violation:
        """For a transfer that no step has read. It may have overwritten what others read."""
        violation = self.violation(finding, step.step, [transit.name])
        if finding.spoiled:
            affected, _, outcome = self._condemn(finding, [])
            self._account(violation, finding, [], affected, outcome, {})
            violation.counting = finding.severity == "corruption"  # its own request may yet read it
        own = None
        if finding.severity != "hazard":
            own = self._try(self._containment.contain_transfer, finding, transit)
        if own:
            violation.action = violation.action if own.action == "reported" else own.action
            details = violation.action_detail, own.detail
            violation.action_detail = " and ".join(filter(None, details))
        elif self.contains and finding.severity == "stall" and transit.direction == "load":
            self.overdue.append(_Overdue(finding, [], set(), violation, transit))
        self._monitor.announce(copy.copy(violation))
        return violation

    def handle_refused(self, finding: Finding, transit: Transit, step: Dispatched) -> None:
        """For a load that is failed already, whichever rank this is."""
        violation = self.violation(finding, step.step, [transit.name])
        violation.action, violation.action_detail = "failed", f"failed {quoted([transit.name])}"
        violation.counting = False
        if peers := self._monitor.peers:
            peers.contained.append(violation.id)
        self._monitor.announce(copy.copy(violation))

    def follow(self, finding: Finding, violation: Violation, step: Dispatched) -> None:
        """A step reads a load that `violation` has named."""
        victims = self._victims(finding, step)
        affected, _, outcome = self._condemn(finding, victims)
        self._account(violation, finding, victims, affected, outcome, {})
        self.incidents.revise(self.incidents.of(violation))

    def _join(self, incident: Incident, victim: Sequence, step: Dispatched) -> None:
        for sequence, was_sound in self._current_lineage().inherit(victim, step.step).items():
            if was_sound:
                sequence.incident, sequence.joined = incident, True
                sequence.cause = incident.violation.invariant
                if self._is_open(sequence):
                    self.incidents.join(incident, sequence, sequence.bad_from)

    def _victims(self, finding: Finding, step: Dispatched) -> list[Sequence]:
        live = [self._ledger.live.get(request) for request in finding.requests]
        if all(sequence and sequence.admitted <= step.step for sequence in live):
            return [*filter(None, live)]
        if self._rows[0] != step.step:  # an id may have been taken by another request since
            self._rows = step.step, step.rows.by_request()
        rows = self._rows[1]
        sequences = (rows.get(r) or self._ledger.live.get(r) for r in finding.requests)
        return [sequence for sequence in sequences if sequence]

    def _condemn(
        self, finding: Finding, victims: list[Sequence]
    ) -> tuple[list[Sequence], bool, Outcome | None]:
        """Returns who is affected, whether that is news, and what was done."""
        affected, were_sound, blocks = self._current_lineage().condemn(finding, victims)
        if not rule_of(finding).zeroes_blocks:  # a NaN may be the effect of what they joined
            were_sound += [sequence for sequence in affected if sequence.joined]
        news = [sequence for sequence in were_sound if _is_news(finding, sequence)]
        for sequence in news:
            sequence.joined &= not finding.taints
            sequence.cause = finding.invariant
        outcome = self._try(self._containment.contain, finding, affected, blocks)
        if outcome:
            self._note_actions(affected)
        else:
            self.left_in_cache |= blocks
        is_dealt_with = affected and all(sequence.action for sequence in affected)
        if self.contains and not (outcome or is_dealt_with):
            self._monitor.add(health.LATE)
            self.overdue.append(_Overdue(finding, affected, blocks))
        return affected, bool(news), outcome

    def _note_actions(self, sequences: list[Sequence]) -> None:
        for sequence in sequences if self.escaping else ():
            if sequence.action:
                self.incidents.contained(sequence.request, sequence.action)

    def _current_lineage(self) -> lineage.Lineage:
        if not (self._lineage and self._lineage.is_current):
            self._lineage = lineage.Lineage(self._ledger)
        return self._lineage

    def _is_open(self, sequence: Sequence) -> bool:
        return bool(sequence.preempted) or sequence.request in self._ledger.live

    def _account(
        self,
        violation: Violation,
        finding: Finding,
        victims: list[Sequence],
        affected: list[Sequence],
        outcome: Outcome | None,
        sent: Mapping[Sequence, int],
    ) -> None:
        """`sent` has the suspect tokens that have left, also of requests that have ended."""
        names = [*violation.requests, *(sequence.name for sequence in affected)]
        unlisted = violation.request_count - len(violation.requests)
        violation.requests = list(dict.fromkeys(names))
        violation.victims = len(violation.requests) + unlisted
        incident = self.incidents.of(violation)
        named = set(victims)
        if others := [s.name for s in affected if s not in named]:
            violation.details = [*violation.details, f"{quoted(others)} read the same data"]
        if outcome:
            violation.action, violation.action_detail = outcome
        else:
            if self.overdue and self.overdue[-1].affected is affected:
                self.overdue[-1].violation = violation
            lineage.blame(self._ledger, finding, affected, incident)
        self._list_victims(incident, [*dict.fromkeys([*affected, *sent])], outcome, sent)
        writers = victims if others and rule_of(finding).misdirects_writes else []
        self.incidents.expose(violation, [*finding.exposed, *(s.name for s in writers)])
        violation.counting = incident.open_requests > 0
        incident.is_settled = not violation.counting

    def _list_victims(
        self,
        incident: Incident,
        sequences: list[Sequence],
        outcome: Outcome | None,
        sent: Mapping[Sequence, int],
    ) -> None:
        admissions: dict[tuple[RequestId, int], list[Sequence]] = {}
        for sequence in sequences:
            admissions.setdefault((sequence.request, sequence.origin.serial), []).append(sequence)
        for (_, serial), own in admissions.items():
            # A fault that leaves the KV sound shows in the next token.
            position = min(s.bad_from if s.bad_from != SOUND else max(0, s.done) for s in own)
            harm, last = Harm(position, sum(sent.get(s, 0) for s in own)), own[-1]
            if not (outcome or last.sealed) and self._is_open(last):
                self.incidents.watch(incident, last, harm)
            else:
                action = _action_on(last, outcome) if outcome else "reported"
                self.incidents.record(incident.violation, last.name, serial, harm, action)

    def announce(self, finding: Finding, step: int, names: list[str]) -> None:
        """For what is never contained."""
        self._monitor.announce(self.violation(finding, step, names))

    def violation(self, finding: Finding, step: int, names: list[str]) -> Violation:
        if finding.identifier:
            identifier = finding.identifier
        elif finding.recorded:
            identifier = worker_violation_id(self._identity.replica, step, finding.invariant)
        else:
            identifier = f"{self._identity.replica}-{next(self._numbers)}"
        violation = self._monitor.violation(identifier, self._identity.engine, step, finding, names)
        violation.revision = 1  # 0 is a worker's own record
        self._recent.append(violation)
        return violation


def _action_on(sequence: Sequence, outcome: Outcome) -> Action:
    return sequence.action or ("repaired" if outcome.action == "repaired" else "reported")


def _is_news(finding: Finding, sequence: Sequence) -> bool:
    """A fault that leaves the KV sound may be seen on step after step."""
    return finding.taints or sequence.cause != finding.invariant
