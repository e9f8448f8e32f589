"""device.finite: real rows of the logits hold no NaN or +inf. Masked tokens are -inf on purpose."""

from collections.abc import Callable, Mapping

from infersan.events import Finding, RequestId, WorkerSchedule
from infersan.events.device import NonFinite
from infersan.invariants.device.findings import if_news
from infersan.invariants.rule import Handler, Rule, quoted

_STEPS_KEPT = 64


class DeviceFinite(Rule):
    """A request whose client sent embeddings that are not finite is excused."""

    name = "device.finite"

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._excused: dict[int, list[RequestId]] = {}  # by step

    def handlers(self) -> Mapping[type, Handler]:
        return {WorkerSchedule: self.on_orders, NonFinite: self.on_logits}

    def on_orders(self, orders: WorkerSchedule) -> list[Finding]:
        if orders.header.excused:
            self._excused[orders.header.step] = orders.header.excused
            if len(self._excused) > _STEPS_KEPT:
                del self._excused[next(iter(self._excused))]
        return []

    def on_logits(self, seen: NonFinite) -> list[Finding]:
        excused = set(self._excused.get(seen.look.step, ()))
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
