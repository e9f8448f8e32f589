"""What is done about a failed audit, and about a replica whose audits keep failing."""

import copy

from infersan.checker.incidents import MOST_LISTED
from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.events import Finding
from infersan.invariants.model.replay import Disagreement
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.sequence import Sequence
from infersan.trace import health

_GRAPH_PATHS = {"full", "piecewise", "breakable"}
_CLEAN_TO_CLOSE = 32  # audits in a row
_FAILURES_A_STEP = 2  # after which the next fallback is taken


class Fallbacks:
    """Mismatches are one incident until many audits in a row have passed."""

    def __init__(self, monitor: Monitor, scheduler: Scheduler, *, has_graphs: bool) -> None:
        self._monitor, self._scheduler, self._has_graphs = monitor, scheduler, has_graphs
        self._incident: Incident | None = None
        self._clean = self._failures = 0
        self._since = 0  # the step of the last fallback
        self._has_emptied = self._has_given_up = False

    @property
    def is_open(self) -> bool:
        return self._incident is not None

    def passed(self) -> None:
        self._clean += 1
        if self._incident and self._clean >= _CLEAN_TO_CLOSE:
            self._incident, self._failures = None, 0
            self._has_emptied = self._has_given_up = False
            self._scheduler.replica.judge_health(health.DISAGREES, is_unfit=False)

    def failed(
        self,
        finding: Finding,
        seen: Disagreement,
        sequences: list[Sequence],
        start: int,
        is_in_graphs: bool,
    ) -> bool:
        """The request's KV is suspect from `start` on. Returns whether it fell back."""
        replica, is_first, self._clean = self._scheduler.replica, self._incident is None, 0
        response, step = replica.response, replica.ledger.step
        self._incident = self._incident or response.incidents.of(
            response.violation(finding, step, [])
        )
        violation = self._incident.violation
        listed, victims = violation.requests, violation.victims
        violation.requests, violation.victims = [seen.name], 0
        replica.ledger.catch_up()
        sent = {each: each.sampled_from(seen.position) for each in sequences}
        response.handle_answer(finding, violation, sent, start)
        new = [name for name in violation.requests if name not in listed]
        violation.requests, violation.victims = [*listed, *new][:MOST_LISTED], victims + len(new)
        violation.tokens_escaped += sum(sent.values())
        # What was admitted before a fallback does not show that it has failed.
        self._failures += bool(sequences) and sequences[0].admitted > self._since
        is_due = response.contains and (is_in_graphs or self._failures >= _FAILURES_A_STEP)
        if taken := self._fall_back(seen) if is_due else "":
            violation.details = [*violation.details, f"fallback: {taken}"]
        if is_first:
            self._monitor.announce(copy.copy(violation))
        else:
            response.incidents.update(self._incident)
            if taken:
                response.incidents.revise(self._incident)
                self._monitor.log.warning("infersan: model.replay keeps failing: %s", taken)
        return bool(taken)

    def _fall_back(self, seen: Disagreement) -> str:
        replica, actions = self._scheduler.replica, self._scheduler.actions
        if self._has_given_up:
            return ""
        self._failures, self._since = 0, replica.ledger.step
        if self._has_graphs and _GRAPH_PATHS & {*seen.paths}:
            self._has_graphs, taken = False, "this replica runs without graphs until it restarts"
            actions.soon("avoid_graphs", None)
        elif not self._has_emptied:
            taken = "the prefix cache was emptied"
        else:
            self._has_given_up = True
            replica.judge_health(health.DISAGREES, is_unfit=True)
            return "none has helped, so the health route fails"
        self._has_emptied = True
        actions.soon("evict", range(replica.ledger.layout.num_blocks))
        return taken
