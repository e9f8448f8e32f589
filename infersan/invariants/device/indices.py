from infersan.events import Finding
from infersan.events.device import Dangling
from infersan.invariants.device.findings import if_news, row_of
from infersan.invariants.rule import Rule, Runbook, quoted


class DeviceIndices(Rule):
    name = "device.indices"
    holds_when = "Each sparse top-k index is -1 or within its token's causal range"
    order = 240
    sees_effects = True
    runbook = Runbook(
        means="A sparse-attention index pointed past its own token, so attention may have read a "
        "rejected draft's KV or a block's old contents.",
        now="Run with `INFERSAN=contain` and the fix.",
        cause="Search for the request in `infersan view`, and look for a rollback of drafts in "
        "the step before. If `device.slots` fired too, start there.",
        fix="Masking such indices cannot help if the indexer's own length is wrong.",
    )

    def on_indices(self, seen: Dangling) -> list[Finding]:
        rows = [row_of(seen.look, token) for token in seen.indices]
        position, index = next(iter(seen.indices.values()))
        finding = Finding(
            self.name,
            list(dict.fromkeys(row.request for row in rows)),
            f"sparse attention for request {quoted(row.name for row in rows)} "
            "selects an entry outside its context",
            expected=f"-1 or an index below {(position + 1) // seen.ratio} at position {position}",
            actual=f"index {index}",
        )
        return if_news(finding, seen.look)
