from infersan.events import Finding
from infersan.events.weights import Woken
from infersan.invariants.rule import Rule, Runbook, quoted


class WeightsRestored(Rule):
    """A tensor may come back with other values, since a sleep is the time for a weight update."""

    name = "weights.restored"
    holds_when = "What a sleep discarded is written again before a step uses it"
    order = 250
    runbook = Runbook(
        means="The model runs after a sleep with a weight or buffer that holds only zeros. Every "
        "answer is suspect until it is restored.",
        now="Take the replica out of service, and reload all its weights or restart it. "
        "`contain` fails each request meanwhile.",
        cause="The violation names the tensors. If it names most of them, no reload followed a "
        "level-2 sleep. If it names a few, the checkpoint or the update does not hold "
        "them.",
        fix="Sleep at level 1, or have the engine keep those tensors over a sleep.",
    )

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
