"""device.indices: each sparse top-k index is -1 or within its token's causal range."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.events.device import Dangling
from infersan.invariants.device.findings import if_news, row_of
from infersan.invariants.rule import Handler, Rule, quoted


class DeviceIndices(Rule):
    name = "device.indices"

    def handlers(self) -> Mapping[type, Handler]:
        return {Dangling: self.on_indices}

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


RULE = DeviceIndices
