from infersan.events import Finding
from infersan.invariants.rule import Runbook, blocks, quoted, span
from infersan.invariants.shadow.transit import Compared, Landed, Received, Restored
from infersan.invariants.transfer.rule import TransferRule


class TransferContent(TransferRule):
    name = "transfer.content"
    holds_when = "What arrived equals what was sent (on vLLM: NIXL on CUDA, or under INFERSAN_DEEP)"
    order = 130
    runbook = Runbook(
        means="The KV that arrived differs from what was sent. On vLLM, except with NIXL on "
        "CUDA, only the share of requests that `INFERSAN_DEEP` gives is checked, so others may "
        "be wrong too, even under `INFERSAN=contain`.",
        now="Take the pair out of service, or run both servers with `INFERSAN=contain`, and "
        "on vLLM with `INFERSAN_DEEP=1`, to check every request.",
        cause="The violation names the layers, and often the rank. The same rank each time "
        "points at its device or link; the same layers, at the connector. For offloaded "
        "blocks, look for a copy that does not wait for compute, and restart the server to "
        "empty its store.",
        fix="For a connector that compresses with loss, set `INFERSAN_SKIP=transfer.content`.",
    )

    def on_landed(self, fact: Landed) -> list[Finding]:
        transit, wire = fact.transit, fact.completion.wire
        if wire is None or not wire.lost or fact.completion.failed:
            return []
        return self.broken(
            fact,
            f'the connector misplaced what request "{transit.name}" loaded{transit.source}, '
            "as it joined the producer's smaller blocks",
            expected="each of the producer's blocks becomes the tokens that it stands for",
            actual=f"other bytes in {blocks([b for its in wire.lost.values() for b in its])}",
            details=[f"seen in {quoted(wire.lost)}; other layers were not looked at"],
            symptom="smaller blocks that were joined wrongly",
        )

    def on_compared(self, fact: Compared) -> list[Finding]:
        self.count(fact.deep)
        if not (fact.deep and fact.differences):
            return []
        transit, found = fact.transit, fact.differences
        wrong = [fact.blocks[d.group][index] for d in found for index in d.blocks]
        names = [fact.buffers[d.group][index] for d in found for index in d.buffers or ()]
        swaps = [
            '"{}" holds what was sent for "{}"'.format(*(fact.buffers[d.group][i] for i in pair))
            for d in found
            for pair in d.swapped
        ]
        return self.broken(
            fact,
            f'request "{transit.name}" loaded other bytes{transit.source} than were sent'
            + (f", in {quoted(names)}" if names else ""),
            expected="the producer's checksums, in every buffer",
            actual=f"others in {blocks(wrong)}",
            details=swaps[:2],
            ranks=sorted({rank for difference in found for rank in difference.ranks}),
        )

    def on_received(self, fact: Received) -> list[Finding]:
        self.count(1)
        if not fact.differences:
            return []
        transit, positions = fact.transit, span("position", fact.transit.start, fact.transit.end)
        return self.broken(
            fact,
            f'request "{transit.name}" loaded other bytes{transit.source} than were sent, '
            f"in {quoted(fact.differences)}",
            expected=f"the producer's checksums of {positions}",
            actual=f"others in {len(fact.differences)} of {fact.parts} parts of the cache",
            ranks=[fact.rank],
        )

    def on_restored(self, fact: Restored) -> list[Finding]:
        self.count(1)
        if not fact.blocks:
            return []
        return self.broken(
            fact,
            f'request "{fact.transit.name}" loaded other bytes than this engine offloaded, '
            f"in {quoted(fact.buffers)}",
            expected="the checksums that the blocks had when they were saved",
            actual=f"others in {blocks(fact.blocks)}",
            details=[f"{len(set(fact.blocks))} of the {fact.compared} blocks compared differ"],
            ranks=sorted(set(fact.ranks)),
        )
