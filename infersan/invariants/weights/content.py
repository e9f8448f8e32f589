from infersan.events import Finding
from infersan.events.weights import Summed
from infersan.invariants.rule import Rule, Runbook, quoted, ranks, span
from infersan.invariants.shadow.weights import Blanked, Change, Damaged, Unwritten

_MOST_DETAILS = 8
_SIGNS = {
    "bit": "one bit has flipped",
    "blank": "a stretch of it is now all zeros",
    "wild": "it now holds a NaN or a huge number",
}


class WeightsContent(Rule):
    name = "weights.content"
    holds_when = "Every weight was loaded, and has not changed but by an update"
    order = 255
    runbook = Runbook(
        means="A weight's bytes changed while nobody was updating the model, or no load ever wrote "
        "them. Every answer since the weight was last seen sound is suspect.",
        now="Take the replica out of service, and restart it or reload its weights and reset its "
        "prefix cache. `contain` fails each request and the health route meanwhile. "
        "`infersan affected --violation ID` lists the suspect responses.",
        cause="The violation names the tensor and the rank. One flipped bit points to the device's "
        "memory: look at its ECC counts and the kernel's log. A wider change points to a stray "
        "write by a kernel or a transfer. A tensor that was never loaded is missing from the "
        "checkpoint, or the model's loader skips it.",
        fix="Replace a device that flips bits. If the write was meant, make it through "
        "`load_weights`, or to the parameter itself and not to its `.data`.",
    )

    def on_summed(self, summed: Summed) -> list[Finding]:
        self.count(len(summed.sums))
        return []

    def on_damaged(self, damaged: Damaged) -> list[Finding]:
        changes = damaged.changes
        tensors = quoted(change.part.tensor for change in changes)
        signs = {change.sign for change in changes}
        finding = Finding(
            self.name,
            [],
            f"{tensors} changed on {ranks([damaged.rank])} without an update",
            expected="a weight keeps the bytes that its last load or update left",
            actual="; ".join(_SIGNS[sign] for sign in _SIGNS if sign in signs)
            or "its checksum differs",
            details=[*map(_where, changes[:_MOST_DETAILS])],
            remedy="fail",
            ranks=[damaged.rank],
        )
        return [finding]

    def on_blanked(self, blanked: Blanked) -> list[Finding]:
        (finding,) = self.on_damaged(blanked)
        finding.severity = "hazard"
        return [finding]

    def on_unwritten(self, unwritten: Unwritten) -> list[Finding]:
        finding = Finding(
            self.name,
            [],
            f"no load has written {quoted(unwritten.tensors)} on {ranks([unwritten.rank])}",
            expected="every weight is loaded from the checkpoint",
            actual=f"{len(unwritten.tensors)} left as allocated",
            severity="corruption" if unwritten.are_read else "hazard",
            remedy="fail",
            ranks=[unwritten.rank],
        )
        return [finding]


def _where(change: Change) -> str:
    part = change.part
    when = f"before step {change.since}" if change.since else "at start-up"
    return f'{span("byte", part.start, part.end)} of "{part.tensor}": last seen sound {when}'
