"""device.finite: real rows of the logits hold no NaN or +inf. Masked tokens are -inf on purpose."""

from collections.abc import Callable, Mapping

from infersan.events import Finding, RequestId, WorkerSchedule
from infersan.events.device import NonFinite
from infersan.invariants.device.findings import if_news
from infersan.invariants.rule import Handler, Rule, quoted


class DeviceFinite(Rule):
    """A request whose client sent embeddings that are not finite is excused."""

    name = "device.finite"

    def handlers(self) -> Mapping[type, Handler]:
        return {NonFinite: self.on_logits}

    def on_logits(self, seen: NonFinite) -> list[Finding]:
        excused = set(seen.look.excused)
        rows = [row for i in seen.rows if (row := seen.look.rows[i]).request not in excused]
        if not rows or (excused and not seen.by_row):
            return []
        finding = Finding(
            self.name,
            [row.request for row in rows],
            f"the logits of request {quoted(row.name for row in rows)} are not finite",
            expected="no NaN or +inf",
            actual=f"NaN or +inf for {len(rows)} of the step's {len(seen.look.rows)} requests",
        )
        return if_news(finding, seen.look)


RULE = DeviceFinite
