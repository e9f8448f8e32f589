from collections.abc import Callable

from infersan.events import Finding
from infersan.events.graphs import Routed
from infersan.invariants.rule import Rule, Runbook


class GraphInvariance(Rule):
    """Harmless while all paths give the same bits, so each pair of paths is told once."""

    name = "graph.invariance"
    holds_when = "Under batch invariance, neighbours do not choose a request's numeric path"
    order = 210
    runbook = Runbook(
        means="Under `VLLM_BATCH_INVARIANT`, a request changed execution path because of its "
        "neighbours. If the two paths differ in any bit, its output is not reproducible.",
        now="Nothing, unless you rely on identical outputs. If so, compare one request alone and "
        "under load.",
        cause="The violation names both paths. `infersan doctor` and the start-up log list the "
        "settings that let neighbours choose.",
        fix="Only `--enforce-eager` keeps neighbours from choosing the model's own graph mode.",
    )

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._last: Routed | None = None
        self._told: set[frozenset[str]] = set()

    def on_routed(self, step: Routed) -> list[Finding]:
        if not step.decoding:
            return []
        self.count(1)
        last, self._last = self._last, step
        if last is None or last.path == step.path:
            return []
        pair, moved = frozenset((last.path, step.path)), set(last.decoding) & set(step.decoding)
        if pair in self._told or not moved:
            return []
        self._told.add(pair)
        finding = Finding(
            self.name,
            sorted(moved),
            f"the batch's other rows moved {len(moved)} decoding requests from the {last.path} "
            f"path to the {step.path} path",
            expected="one numeric path for a request, under batch invariance",
            actual=f"{last.path}, then {step.path}",
            details=["this is harmless only while both paths give the same bits"],
            severity="hazard",
        )
        return [finding]
