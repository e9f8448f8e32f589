"""What the findings about one transfer have in common."""

from typing import Any

from infersan.events import Finding
from infersan.invariants.rule import Rule
from infersan.invariants.shadow.transit import Fact, Landed


class TransferRule(Rule):
    def broken(self, fact: Fact, message: str, **fields: Any) -> list[Finding]:
        """The finding names the transfer's request, and for a landing, the rank that saw it."""
        if isinstance(fact, Landed):
            fields["ranks"] = [fact.rank]
        return [Finding(self.name, [fact.transit.request], message, **fields)]
