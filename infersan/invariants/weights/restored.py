"""weights.restored: what a sleep discarded is written again before a step uses it."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.events.weights import Woken
from infersan.invariants.rule import Handler, Rule, quoted


class WeightsRestored(Rule):
    """A tensor may come back with other values, since a sleep is the time for a weight update."""

    name = "weights.restored"

    def handlers(self) -> Mapping[type, Handler]:
        return {Woken: self.on_woken}

    def on_woken(self, woken: Woken) -> list[Finding]:
        self.count(woken.examined)
        if not woken.blank:
            return []
        finding = Finding(
            self.name,
            woken.requests,
            f"the model runs with {quoted(woken.blank)} blank since it slept",
            expected="every weight and buffer is restored or reloaded after a wake-up",
            actual=f"{len(woken.blank)} hold only zeros, and did not before the sleep",
            remedy="fail",
        )
        return [finding]


RULE = WeightsRestored
