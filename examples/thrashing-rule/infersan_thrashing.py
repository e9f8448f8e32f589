"""A rule that another package adds to infersan. Install it beside the engine:

pip install examples/thrashing-rule
infersan runbook scheduler.thrashing
"""

from collections import Counter
from collections.abc import Callable

from infersan.events import Finding, RequestId, Schedule
from infersan.invariants.rule import Rule, Runbook

LIMIT = 3


class SchedulerThrashing(Rule):
    """vLLM counts preemptions, but does not say when they keep falling on one request."""

    name = "scheduler.thrashing"
    holds_when = f"No request is preempted and resumed {LIMIT} times"
    runbook = Runbook(
        means="A request keeps losing its KV cache to others. Its answer is right, but its client "
        "sees long pauses, and the GPU computes the same tokens again.",
        now="Nothing at night. If it is frequent, send this replica less traffic.",
        cause="The running requests outgrow the KV cache, or others have a higher priority.",
        fix="Lower `--max-num-seqs`, or raise `--gpu-memory-utilization`.",
    )

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._preemptions = Counter[RequestId]()

    def on_schedule(self, schedule: Schedule) -> list[Finding]:
        if (update := schedule.batch_update) is None:  # nobody enters or leaves the batch
            return []
        for request in update.finished:
            del self._preemptions[request]
        self._preemptions.update(update.preempted)
        self.count(len(update.admissions))
        return [
            Finding(
                self.name,
                [admission.request],
                f'request "{admission.origin.name}" resumes after {LIMIT} preemptions',
                expected=f"fewer than {LIMIT}",
                actual=f"{LIMIT}, and it has {len(admission.tokens) - admission.start} tokens "
                "to compute again",
                severity="hazard",
            )
            for admission in update.admissions
            if self._preemptions[admission.request] == LIMIT
        ]
