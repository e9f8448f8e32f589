from infersan.events import Finding
from infersan.invariants.rule import Rule, Runbook, blocks, quoted
from infersan.invariants.shadow.facts import Conflict


class KvOwnership(Rule):
    """A block is in use while a live request's next token can attend to it or be written to it.

    Shared prefixes, the null block and blocks that have left a window are not conflicts.
    """

    name = "kv.ownership"
    holds_when = "No block is writable by two requests, or free while in use"
    order = 30
    mends_pool = True
    routine = "table change"
    runbook = Runbook(
        means="A block was freed, zeroed or given to a second writer while a request still used "
        "it. Either request may read the other's data.",
        now="Restart with `INFERSAN=contain`, even if it was contained: the block pool's own "
        "counts may stay wrong. If suspect tokens were sent, treat it as a possible leak.",
        cause="Search for the block in `infersan view` to see who held it and which step took "
        "it. Suspect what frees blocks: a custom scheduler, a KV connector, or a sliding "
        "window.",
    )

    def on_conflict(self, conflict: Conflict) -> list[Finding]:
        return [self._describe(conflict)]

    def _describe(self, conflict: Conflict) -> Finding:
        where = blocks(conflict.blocks)
        holders = quoted(holder.name for holder in conflict.holders)
        requests = [holder.request for holder in conflict.holders]
        if conflict.what == "freed":
            return Finding(
                self.name,
                requests,
                f"the pool freed {where}, still in use by request {holders}",
                expected="a block stays allocated while a request can attend to it",
                actual="it is on the free list, for any request to overwrite",
                taints=False,
            )
        if conflict.claimant is None:
            message = f"the pool handed out {where}, still in use by request {holders}"
        else:
            requests.append(conflict.claimant.request)
            message = f'request "{conflict.claimant.name}" is to write {where}, ' + (
                f"still in use by {holders}" if holders else "which its table already holds"
            )
        return Finding(
            self.name,
            requests,
            message,
            expected="a block that is written has one holder",
            actual="it has several",
            spoiled=conflict.blocks,
            exposed=[conflict.claimant.name] if conflict.claimant and conflict.holders else [],
        )
