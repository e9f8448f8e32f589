import math
from collections.abc import Callable

from infersan.events import Finding, Pending, Poll, RequestId
from infersan.invariants.collective.stall import LONGEST_EXCUSE
from infersan.invariants.rule import Rule, Runbook, quoted
from infersan.invariants.shadow.transit import Overdue

_LEAST_PREEMPTIONS = 4


class StepProgress(Rule):
    """Judges the watchdog's polls. Time counts only while the engine is trying: an engine that
    its caller is not stepping, or that is loading weights, is not stalled.

    A request that waits behind others that are being served is not stalled either, however long
    it waits. Each stall is reported once.
    """

    name = "step.progress"
    holds_when = "Queued work gets scheduled, and dispatched steps and started transfers end"
    order = 50
    routine = "request served"
    runbook = Runbook(
        means="For `INFERSAN_STALL_SECONDS`, a step or a transfer did not end, a request was "
        "not scheduled, or the engine kept preempting and answered nobody. Those clients hang, "
        "while vLLM's own health route may still answer 200.",
        now="If `infersan_stalled` is 1, restart the server. If other requests are being served, "
        "abort and retry the named ones; for a transfer, check its peer.",
        cause="For a stuck step, the violation holds each worker's last collective and Python "
        "stack: look for the one that differs. If all are alike, suspect the device. For a "
        "transfer, it names the peer and the ranks that have not reported. A request that is "
        "preempted again and again does not fit in the KV cache, which is too small or leaks.",
        fix="If healthy steps really take this long, raise `INFERSAN_STALL_SECONDS`.",
    )

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._last: Poll | None = None
        self._frozen_for = 0.0
        self._excused_until = 0.0
        self._since_census = 0.0
        self._worked_at_census = 0
        self._stuck_for: dict[RequestId, tuple[int, float]] = {}  # its position, and how long
        self._looping: dict[RequestId, tuple[int, float]] = {}  # its preemptions, and how long

    def on_poll(self, poll: Poll) -> list[Finding]:
        last, self._last = self._last, poll
        if last is None:
            return []
        self.count(poll.dispatched > poll.ended or poll.dispatched > last.dispatched)
        stepped = (poll.dispatched, poll.ended) != (last.dispatched, last.ended) or poll.has_turned
        if poll.inside_step and not stepped:
            self._frozen_for += poll.elapsed
            return self._if_frozen(poll)
        self._frozen_for = self._excused_until = 0.0
        self._since_census += poll.elapsed
        if poll.census is None:
            return []
        elapsed, self._since_census = self._since_census, 0.0
        has_worked = poll.worked != self._worked_at_census
        return self._passed_over(poll, stepped, elapsed) + self._loops(poll, elapsed * has_worked)

    def on_overdue(self, fact: Overdue) -> list[Finding]:
        transit = fact.transit
        finding = Finding(
            self.name,
            [transit.request],
            f'the {transit.direction} of request "{transit.name}"{transit.source} '
            f"has not ended after {fact.age:.1f} s",
            expected=f"an end within {fact.limit:g} s",
            actual=f"reports from {len(transit.reported)} ranks",
            details=[
                f"it was issued at step {transit.step}, and holds {len(transit.blocks)} blocks"
            ],
            severity="stall",
            ranks=fact.absent,
        )
        return [finding]

    def _if_frozen(self, poll: Poll) -> list[Finding]:
        """The limit starts anew after each sight of a compiler or a loader at work."""
        due = self._excused_until + poll.limit
        if self._frozen_for < self._excused_until + poll.limit / 2:
            return []
        if poll.is_excused and self._frozen_for < LONGEST_EXCUSE:
            self._excused_until = self._frozen_for
        elif self._frozen_for >= due:
            self._excused_until = float("inf")  # said once
            finding = self._frozen(poll)
            finding.details += poll.places
            return [finding]
        return []

    def _frozen(self, poll: Poll) -> Finding:
        if poll.ended < poll.dispatched:
            step, message = (
                poll.ended + 1,
                f"step {poll.ended + 1} was dispatched and has not ended",
            )
        else:
            step, message = poll.dispatched + 1, "the scheduler has not produced the next step"
        stuck = [*poll.in_flight] or [pending.request for pending in poll.census or ()]
        finding = self._stall(stuck, message, poll)
        finding.step = step
        return finding

    def _passed_over(self, poll: Poll, stepped: bool, elapsed: float) -> list[Finding]:
        idle = stepped and poll.worked == self._worked_at_census
        self._worked_at_census = poll.worked
        owed = {"lost": True, "running": stepped and poll.has_room, "waiting": idle}
        before, self._stuck_for = self._stuck_for, {}
        overdue: dict[str, list[Pending]] = {}
        for pending in poll.census or ():
            if not owed[pending.state]:
                continue
            position, age = before.get(pending.request, (-1, 0.0))
            now = age + elapsed if position == pending.position else 0.0
            self._stuck_for[pending.request] = (pending.position, now)
            if age < poll.limit <= now:
                overdue.setdefault(pending.state, []).append(pending)
        return [self._stall_of(stuck, state, poll) for state, stuck in overdue.items()]

    def _loops(self, poll: Poll, elapsed: float) -> list[Finding]:
        """Each step has work in it, and a preemption throws that work away. One recomputation may
        take long, so it is said only at yet another preemption."""
        before, self._looping, stuck = self._looping, {}, []
        for pending in poll.census or ():
            if (count := poll.preemptions.get(pending.request, 0)) < _LEAST_PREEMPTIONS:
                continue
            earlier, age = before.get(pending.request, (count + 1, 0.0))
            age = age + elapsed if count >= earlier else 0.0
            if count > earlier and age >= poll.limit:
                stuck.append(pending)
                age = -math.inf  # said once
            self._looping[pending.request] = count, age
        return [self._stall_of(stuck, "preempted", poll)] if stuck else []

    def _stall_of(self, stuck: list[Pending], why: str, poll: Poll) -> Finding:
        message = f"request {quoted(pending.name for pending in stuck)} {_WHY[why]}"
        return self._stall([pending.request for pending in stuck], message, poll)

    def _stall(self, stuck: list[RequestId], message: str, poll: Poll) -> Finding:
        return Finding(
            self.name,
            stuck,
            message,
            expected=f"progress within {poll.limit:g} s",
            actual="none",
            details=[f"the last step with any work in it was step {poll.worked}"],
            severity="stall",
        )


_WHY = {
    "lost": "is unfinished but in none of the scheduler's queues",
    "running": "is running but is left out of steps that have room for it",
    "waiting": "is queued, and the scheduler keeps producing empty steps",
    "preempted": "is preempted again and again, and no client gets a token",
}
