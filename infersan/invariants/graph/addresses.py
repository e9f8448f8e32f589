from infersan.events import Finding
from infersan.events.graphs import Moved
from infersan.invariants.rule import Rule, Runbook, quoted


class GraphAddresses(Rule):
    name = "graph.addresses"
    holds_when = "Tensors that a graph captured have not moved or been freed"
    order = 190
    graphs_off = "until restart"
    runbook = Runbook(
        means="A tensor that a CUDA graph points at has moved or been freed. Each replay then "
        "uses stale weights or another tensor's memory.",
        now="Restart, which captures the graphs again. Under `INFERSAN=contain` the server runs "
        "without graphs until then, and is slower.",
        cause="The violation names the tensor. Look just before it for a weight update, a "
        "wake-up from sleep, or a batch that made a workspace grow.",
        fix="Update weights in place, or run with `--enforce-eager`.",
    )

    def on_moved(self, moved: Moved) -> list[Finding]:
        (first, fate), *others = moved.fates.items()
        finding = Finding(
            self.name,
            list(moved.requests),
            f'a graph is replayed that captured "{first}", which has since been {fate}',
            expected="every tensor is where it was at the capture",
            actual=f"{len(moved.fates)} are not",
            details=[f"also {quoted(name for name, _ in others)}"] * bool(others),
        )
        return [finding]
