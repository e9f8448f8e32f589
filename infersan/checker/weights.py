"""Follows the weights of a replica's ranks, and who was served while one may have been damaged."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable

from infersan.checker.channel import LateError
from infersan.checker.incidents import MOST_LISTED, Harm
from infersan.checker.monitor import Monitor
from infersan.checker.response import Response
from infersan.checker.rules import Rules
from infersan.events import Finding
from infersan.events.reports import RankReport
from infersan.invariants.shadow.facts import Dispatched, Rows
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.weights import Damaged, WeightLedger
from infersan.trace import health

_MOST_KEPT = 1 << 18  # requests, and steps
_MOST_OPEN = 8  # violations: when all weights are damaged, each turn of the patrol finds more
_DOUBT = (
    "weights changed to plausible values while the engine's user could write to them, "
    "which is taken for an update"
)


class Weights:
    """No recomputation helps, so `contain` fails every request until the weights are mended."""

    def __init__(self, monitor: Monitor, ledger: Ledger, rules: Rules, response: Response) -> None:
        self._monitor, self._ledger, self._rules, self._response = monitor, ledger, rules, response
        self._ranks: dict[int, WeightLedger] = {}
        self.open: dict[Incident, set[str]] = {}  # with the requests that it began with
        self._served: dict[str, int] = {}  # the last step of each request, the earliest first
        self._sent: deque[tuple[int, int]] = deque(maxlen=_MOST_KEPT)  # a step, and its tokens
        self._rows: Rows | None = None  # of the last step, and not yet in `_served`

    def delivered(self, step: Dispatched, tokens: int) -> None:
        if self._ranks and step.counts:
            if step.rows is not self._rows:
                self._note_rows()
                self._rows = step.rows
            self._sent.append((step.step, tokens))

    def _note_rows(self) -> None:
        served = self._served
        for sequence in self._rows.sequences if self._rows else ():
            served.pop(sequence.name, None)
            served[sequence.name] = self._sent[-1][0]
        if len(served) > _MOST_KEPT:
            self._served = dict([*served.items()][_MOST_KEPT // 4 :])

    def read(self, reports: Iterable[RankReport]) -> None:
        if not (turns := [(report.rank, each) for report in reports for each in report.weights]):
            return
        for rank, summed in turns:
            self._rules.check(summed)
            for fact in self._ranks.setdefault(rank, WeightLedger(rank)).read(summed):
                since = min(each.since for each in fact.changes) if type(fact) is Damaged else 0
                for finding in self._rules.check(fact) if len(self.open) < _MOST_OPEN else ():
                    if finding.severity == "hazard":
                        self._response.announce(finding, self._ledger.step, [])
                    else:
                        self._announce(finding, since)
        if any(each.has_doubt for each in self._ranks.values()):
            self._monitor.not_covered(["weights.content"], _DOUBT)
        if self.open and not any(each.damaged for each in self._ranks.values()):
            self._mended()
        oldest = min(each.oldest for each in self._ranks.values())
        while len(self._sent) > 1 and self._sent[0][0] < oldest:
            self._sent.popleft()
        if next(iter(self._served.values()), oldest) < oldest:
            self._served = {name: step for name, step in self._served.items() if step >= oldest}

    def _announce(self, finding: Finding, since: int) -> None:
        self._note_rows()
        response, step = self._response, self._ledger.step
        names = [name for name, last in self._served.items() if last >= since]
        violation = response.violation(finding, step, names[:MOST_LISTED])
        violation.victims, violation.counting = len(names), False
        violation.tokens_escaped = sum(tokens for number, tokens in self._sent if number >= since)
        if response.contains:
            violation.action = "failed"
            violation.action_detail = "fails the health route and each request until it is mended"
            self._monitor.set(health.DAMAGED, 1)
        for name in names:
            response.incidents.record(violation, name, 0, Harm(None))
        incident = response.incidents.of(violation)
        self.open[incident] = {*names}
        for flight in self._ledger.in_flight:
            self._join(incident, flight)
        incident.is_settled = not violation.counting
        self._monitor.announce(copy.copy(violation))

    def blame_cache(self) -> None:
        """What was computed on damaged weights stays wrong, and later hits on it are victims."""
        ledger = self._ledger
        for writer in (
            ledger.blocks.writers_of(range(ledger.layout.num_blocks)) if self.open else ()
        ):
            for incident, names in self.open.items():
                if writer.name in names or writer.admitted >= incident.violation.step:
                    writer.bad_from = min(writer.bad_from, writer.cached)
                    writer.incident = writer.incident or incident
                    writer.cause = writer.cause or incident.violation.invariant

    def _mended(self) -> None:
        if not self._response.contains:
            self.blame_cache()
        self.open.clear()
        if self._response.contains:  # whatever is cached may have come of the damage
            self._monitor.set(health.DAMAGED, 0)
            self._response.actions.soon("evict", range(self._ledger.layout.num_blocks))

    def condemn(self, step: Dispatched) -> None:
        """For a step that ran on damaged weights, before its output leaves."""
        for incident in self.open:
            self._join(incident, step)
        actions = self._response.actions
        with contextlib.suppress(LateError):  # then its tokens are counted as escaped
            for request in step.rows.requests if self._response.contains else ():
                if actions.is_open(request):
                    actions.fail(request)
                    self._response.incidents.contained(request, "failed")

    def _join(self, incident: Incident, step: Dispatched) -> None:
        incidents = self._response.incidents
        for sequence, start in zip(step.rows.sequences, step.starts, strict=True):
            if self._ledger.live.get(sequence.request) is not sequence:
                continue
            if sequence.name in self.open[incident]:
                incidents.watch(incident, sequence, Harm(None))
            else:
                incidents.join(incident, sequence, start)
