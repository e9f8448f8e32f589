from infersan.events import Finding
from infersan.invariants.rule import Runbook, blocks, quoted
from infersan.invariants.shadow.transit import Compared, Credited, Landed, Reused
from infersan.invariants.transfer.rule import TransferRule


class TransferLease(TransferRule):
    """Each server sees its own pool. That the producer's blocks went to another request before
    they were read shows only in their checksums, on the receiving side."""

    name = "transfer.lease"
    holds_when = "No block is reused while a transfer touches it"
    order = 90
    runbook = Runbook(
        means="A block was reused while a transfer read or wrote it. A request may have "
        "received, or been overwritten by, another request's KV.",
        now="Run with `INFERSAN=contain`, and restart if it was not contained. If suspect tokens "
        "were sent, treat it as a possible leak.",
        cause="Give `infersan view` the folders of both servers. Look for an abort during the "
        "transfer, a producer that gave up waiting for its consumer, or a proxy that "
        "retried with old `kv_transfer_params`.",
        fix="A proxy that retries must run the prefill again. On SGLang, a `hazard` means that "
        "an aborted load's slots are freed at once: leave "
        "`SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE` on.",
    )

    def on_credited(self, _: Credited) -> list[Finding]:
        self.count(1)  # the shadow state has watched its blocks until now
        return []

    def on_reused(self, fact: Reused) -> list[Finding]:
        transit, where = fact.transit, blocks(fact.blocks)
        its = f'the {transit.direction} of request "{transit.name}"'
        touches = "writes" if transit.direction == "load" else "reads"
        is_free = fact.what in ("freed", "abandoned")
        if fact.what == "written":
            message = (
                f"{its} fills {where}, which a step in flight writes for {quoted(fact.others)}"
            )
        elif fact.what == "loaded":
            message = f"{its} fills {where}, which the load of {quoted(fact.others)} still writes"
        elif fact.what == "freed":
            message = f"the pool freed {where}, which {its} still {touches}"
        elif fact.what == "abandoned":
            message = f"the pool freed {where} without waiting for {its} to stop"
        else:
            to = f" to {quoted(fact.others)}" if fact.others else ""
            message = f"the pool handed out {where}{to}, which {its} still {touches}"
        return self.broken(
            fact,
            message,
            expected="a block belongs to a transfer until every rank has finished it",
            actual="it is on the free list" if is_free else "it has two users",
            details=[f"the {transit.direction} was issued at step {transit.step}"],
            severity="hazard" if fact.what == "abandoned" else "corruption",
            spoiled=fact.blocks if fact.what == "granted" and transit.direction == "load" else [],
        )

    def on_landed(self, fact: Landed) -> list[Finding]:
        transit, wire = fact.transit, fact.completion.wire
        if wire is None or not wire.strays:
            return []
        return self.broken(
            fact,
            f'the load of request "{transit.name}" wrote {blocks(wire.strays)}, not among its own',
            expected="a load writes only the blocks that were allocated for it",
            actual=f"{len(wire.strays)} others",
            spoiled=wire.strays,
        )

    def on_compared(self, fact: Compared) -> list[Finding]:
        transit = fact.transit
        self.count(1)
        if not any(difference.everywhere for difference in fact.differences):
            return []  # damage to some layers only is `transfer.content`'s
        wrong = [fact.blocks[d.group][index] for d in fact.differences for index in d.blocks]
        return self.broken(
            fact,
            f'request "{transit.name}" loaded other data{transit.source} than was offered for it',
            expected="the producer's blocks are unchanged from the offer until they are read",
            actual=f"{len(set(wrong))} of {sum(map(len, fact.blocks))} blocks differ",
            details=[
                "the usual cause: the parameters were used again or too late, "
                "after the producer had given the blocks to another request",
                f"here: {blocks(wrong)}",
            ],
        )
