from infersan.events import Finding
from infersan.events.layers import Restoration
from infersan.invariants.rule import Runbook, blocks, quoted, span
from infersan.invariants.shadow.transit import Fact, Landed, Trusted
from infersan.invariants.transfer.rule import TransferRule


class TransferOutcome(TransferRule):
    """A load that fails and says so breaks no rule, as long as the engine acts on it."""

    name = "transfer.outcome"
    holds_when = "Only tokens whose every buffer arrived are credited"
    order = 100
    runbook = Runbook(
        means="A load failed or left out part of a layer, and its tokens were counted as "
        "computed. The request decodes from blocks that never arrived.",
        now="Run with `INFERSAN=contain`, which computes such requests locally. Check the "
        "producer and the network.",
        cause="The violation says whether the connector hid the failure or the engine ignored "
        "it. The named rank's log may have the transport's error.",
        fix="If the violation names a buffer that HiCache has no copy of, serve that model "
        "without HiCache. Report a hidden failure to the connector's makers.",
    )

    def on_landed(self, fact: Landed) -> list[Finding]:
        transit, wire = fact.transit, fact.completion.wire
        if wire is None or fact.completion.failed or transit.failed:
            return []
        self.count(1)
        if failed := wire.handles.count("failed"):
            actual = f"{failed} of {len(wire.handles)} handles failed"
            return self._load(fact, "is reported as a success", actual)
        if wire.missing:
            lacking = blocks(block for its in wire.missing.values() for block in its)
            return self._load(fact, f"leaves out {quoted(wire.missing)}", f"no data for {lacking}")
        return []

    def on_trusted(self, fact: Trusted) -> list[Finding]:
        transit = fact.transit
        self.count(1)
        if failed := transit.failed & fact.blocks:
            actual = f"the connector reported {blocks(sorted(failed))} as not loaded"
            symptom = "a step kept after its load failed" if fact.rewound else ""
            return self._load(fact, "failed, and is counted as computed", actual, symptom)
        if fact.length > transit.end and transit.blocks & fact.blocks:
            actual = f"{span('position', transit.end, fact.length)} counted too"
            return self._load(fact, f"ends at position {transit.end}", actual)
        return []

    def on_restoration(self, event: Restoration) -> list[Finding]:
        self.count(event.buffers)
        if not event.left_out:
            return []
        first = event.left_out[0]
        finding = Finding(
            self.name,
            [load.request for load in event.loads],
            f'"{first.buffer}" is read for tokens that {event.connector} loaded without it',
            expected="a load fills every buffer that holds a part of its tokens",
            actual=f"no copy of {quoted([read.buffer for read in event.left_out])}",
            details=[f'"{first.buffer}" was taken by {first.by}'],
        )
        return [finding]

    def _load(self, fact: Fact, what: str, actual: str, symptom: str = "") -> list[Finding]:
        transit = fact.transit
        message = f'the load of request "{transit.name}"{transit.source} {what}'
        expected = f"every buffer of {span('position', transit.start, transit.end)}"
        return self.broken(fact, message, expected=expected, actual=actual, symptom=symptom)
