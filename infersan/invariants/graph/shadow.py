from infersan.events import Finding
from infersan.events.graphs import Shadowed
from infersan.invariants.rule import Rule, Runbook


class GraphShadow(Rule):
    name = "graph.shadow"
    holds_when = "A graph replay agrees with a run without the graph (under INFERSAN_DEEP)"
    order = 200
    graphs_off = "until restart"
    runbook = Runbook(
        means="A CUDA graph gave another result than its own code. Only the share of steps that "
        "`INFERSAN_DEEP` gives is checked, so earlier replays may have been wrong too.",
        now="Restart with `--enforce-eager`. Under `INFERSAN=contain` the server already runs "
        "without graphs, and is slower.",
        cause="Look for a value or a branch on the host that was frozen at the capture, in a "
        "custom model, operator or attention backend.",
        fix="Keep such a value in a device buffer that each step refreshes.",
    )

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
