"""graph.invariance: under batch invariance, neighbours do not choose a request's numeric path."""

from collections.abc import Callable, Mapping

from infersan.events import Finding
from infersan.events.graphs import Routed
from infersan.invariants.rule import Handler, Rule


class GraphInvariance(Rule):
    """Harmless while all paths give the same bits, so each pair of paths is told once."""

    name = "graph.invariance"

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._last: Routed | None = None
        self._told: set[frozenset[str]] = set()

    def handlers(self) -> Mapping[type, Handler]:
        return {Routed: self.on_routed}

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


RULE = GraphInvariance
