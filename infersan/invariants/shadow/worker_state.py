"""The worker-side books: what the scheduler told one worker about each request."""

from array import array
from collections.abc import Mapping
from itertools import compress

from infersan.events import Growth, RequestId, Tokens, WorkerSchedule


class ScheduledRequest:
    """One request. `slot` is where the worker was last seen to hold all of this correctly."""

    __slots__ = ("name", "slot", "state", "tables")

    def __init__(self, name: str, state: Mapping[str, object]) -> None:
        self.name = name
        self.state = state
        self.slot = -1
        self.tables: list[Tokens] = []


class WorkerState:
    """Tables are append-only, as a worker's are: freeing behind a window is not sent to it."""

    def __init__(self) -> None:
        self.requests: dict[RequestId, ScheduledRequest] = {}
        self.grown: dict[int, list[Growth]] = {}  # by slot, since the last batch
        self.is_settled = False  # every row of the last batch is still known to be in its slot

    def follow(self, orders: WorkerSchedule) -> None:
        requests = self.requests
        for request in orders.finished:
            requests.pop(request, None)
        for new_request in orders.new_requests:
            self.is_settled = False
            if new_request.state is not None:
                name = (orders.header.names or {}).get(new_request.request, new_request.request)
                requests[new_request.request] = ScheduledRequest(name, new_request.state)
            if planned := requests.get(new_request.request):  # not one from before a restart
                planned.slot = -1
                planned.tables = [array("i", table) for table in new_request.tables]
        if any(orders.appended):
            self._append(orders)

    def _append(self, orders: WorkerSchedule) -> None:
        requests = self.requests
        for request, appended in compress(zip(orders.running, orders.appended), orders.appended):  # noqa: B905
            planned = requests.get(request)
            for group, blocks in enumerate(appended or ()):
                if blocks and planned:
                    table = planned.tables[group]
                    self.grown.setdefault(planned.slot, []).append((group, len(table), blocks))
                    table.extend(blocks)
