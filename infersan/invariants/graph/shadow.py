"""graph.shadow: a graph replay agrees with a run of the same code from the same state."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.events.graphs import Shadowed
from infersan.invariants.rule import Handler, Rule


class GraphShadow(Rule):
    name = "graph.shadow"

    def handlers(self) -> Mapping[type, Handler]:
        return {Shadowed: self.on_shadowed}

    def on_shadowed(self, run: Shadowed) -> list[Finding]:
        self.count(1)
        rows = zip(run.requests, run.distances, strict=True)
        wrong = [request for request, distance in rows if distance > run.tolerance]
        if not wrong:
            return []
        finding = Finding(
            self.name,
            wrong,
            f"a {run.path} graph computes something else than its own code does, "
            f"in {len(wrong)} of {len(run.requests)} rows",
            expected=f"hidden states within {run.tolerance:.2g} of their norm"
            if run.tolerance
            else "the same bits, under batch invariance",
            actual=f"up to {max(run.distances):.2g} apart",
            details=["the usual cause: a value or a branch on the host, frozen at the capture"],
        )
        return [finding]


RULE = GraphShadow
