"""graph.addresses: tensors that a graph captured have not moved or been freed."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.events.graphs import Moved
from infersan.invariants.rule import Handler, Rule, quoted


class GraphAddresses(Rule):
    name = "graph.addresses"

    def handlers(self) -> Mapping[type, Handler]:
        return {Moved: self.on_moved}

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


RULE = GraphAddresses
