"""The worker-side books: what the scheduler told one worker about each request."""

from array import array
from collections.abc import Mapping

from infersan.events import Orders, RequestId, Tokens


class Planned:
    """One request. `slot` is where the worker was last seen to hold all of this correctly."""

    __slots__ = ("name", "slot", "start", "state", "tables")

    def __init__(self, name: str, state: Mapping[str, object]) -> None:
        self.name = name
        self.state = state
        self.start = 0
        self.slot = -1
        self.tables: list[Tokens] = []


class Plan:
    """Tables are append-only, as a worker's are: freeing behind a window is not sent to it."""

    def __init__(self) -> None:
        self.requests: dict[RequestId, Planned] = {}

    def follow(self, orders: Orders) -> None:
        requests = self.requests
        for request in orders.finished:
            requests.pop(request, None)
        for enrolment in orders.enrolments:
            if enrolment.state is not None:
                name = (orders.stamp.names or {}).get(enrolment.request, enrolment.request)
                requests[enrolment.request] = Planned(name, enrolment.state)
            planned = requests[enrolment.request]
            planned.start = enrolment.start
            planned.slot = -1
            planned.tables = [array("i", table) for table in enrolment.tables]
        for request, start, appended in zip(
            orders.running, orders.starts, orders.appended, strict=True
        ):
            planned = requests[request]
            planned.start = start
            if appended is not None:
                planned.slot = -1
                for table, blocks in zip(planned.tables, appended, strict=True):
                    table.extend(blocks)
