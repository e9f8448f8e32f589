"""What the schedule says of a step's rows, in the form that the device's check reads."""

import struct
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from infersan.events import BlockId, NewRequest, RequestId, WorkerSchedule
from infersan.events.device import Row
from infersan.instrument.kernels import step_check_layout
from infersan.instrument.kernels.step_check_layout import SERIAL, Shape

_SERIAL_OF = attrgetter("serial")


class _RunningRequest(NamedTuple):
    request: RequestId
    name: str
    serial: int
    tables: list["array[BlockId]"]


class Expected(Struct, gc=False):
    """One step's rows. It stays true when later steps have changed the requests."""

    running: list[_RunningRequest]
    job: bytes

    def rows(self) -> list[Row]:
        n, job = len(self.running), array("i", self.job)
        starts, slacks = job[2 * n + 1 :], job[3 * n + 1 :]
        return [
            Row(
                s.request,
                s.name,
                job[i],
                job[i + 1] - job[i],
                starts[i],
                slacks[i],
                s.tables,
                s.serial,
            )
            for i, s in enumerate(self.running)
        ]


class Expectations:
    """A block's entry in `owners` changes only when it is handed out, so a step's work does not
    follow its contexts. That may happen while an earlier step is still on the device, which then
    raises a suspicion that the rule clears against the tables."""

    def __init__(self, shape: Shape, blocks: int, ahead: int) -> None:
        """`ahead`: how many steps' drafts the scheduler may count before they are verified."""
        self._groups = shape.groups
        self.owners = step_check_layout.shared(shape, max(1, len(shape.groups)), max(1, blocks))
        self._lanes = list(self.owners.numpy())
        self._running: dict[RequestId, _RunningRequest] = {}
        self._serial = 0
        self._drafts: deque[Mapping[RequestId, list[int]]] = deque(maxlen=ahead)
        self._slack: dict[RequestId, int] = {}
        self._speculates = False
        self._requests: Sequence[RequestId] | None = None

    def follow(self, schedule: WorkerSchedule) -> None:
        self._schedule, running = schedule, self._running
        for request in schedule.finished:
            running.pop(request, None)
        if self._speculates or schedule.drafts:
            self._count_drafts(schedule)
        for new_request in schedule.new_requests:
            self._admit(new_request, schedule)
        if any(schedule.appended):
            grown = compress(schedule.running, schedule.appended)
            for request, appended in zip(grown, filter(None, schedule.appended), strict=True):
                self._append(running[request], appended)

    def _count_drafts(self, schedule: WorkerSchedule) -> None:
        self._speculates, self._slack = True, {}
        for drafts in self._drafts:
            for request, tokens in drafts.items():
                self._slack[request] = self._slack.get(request, 0) + len(tokens)
        # A copy, since a runner may trim the step's drafts after the scheduler has counted them.
        self._drafts.append({request: [*tokens] for request, tokens in schedule.drafts.items()})

    def _admit(self, new_request: NewRequest, schedule: WorkerSchedule) -> None:
        request, self._requests = new_request.request, None
        self._serial = self._serial % 0x7FFF_FFFF + 1
        self._slack.pop(request, None)
        tables = [array("i", table) for table in new_request.tables]
        name = (schedule.header.names or {}).get(request, request)
        self._running[request] = _RunningRequest(request, name, self._serial, tables)
        for lane, (group, size) in zip(self._lanes, self._groups, strict=False):
            first, table = new_request.start // size, tables[group]
            entry = self._serial * SERIAL
            lane[np.frombuffer(table, np.int32)[first:]] = np.arange(
                entry + first, entry + len(table)
            )

    def _append(self, known: _RunningRequest, appended: Sequence[list[BlockId]]) -> None:
        for lane, (group, _) in zip(self._lanes, self._groups, strict=False):
            table = known.tables[group]
            for entry, block in enumerate(appended[group], known.serial * SERIAL + len(table)):
                lane[block] = entry
            table.extend(appended[group])

    def expect(self, requests: list[RequestId], edges: Any) -> Expected | None:
        """For the rows in the runner's order. None if they are not those that were scheduled."""
        schedule = self._schedule
        starts = schedule.starts
        if requests != schedule.running:
            by_request = dict(zip(schedule.running, starts, strict=True))
            for each in schedule.new_requests:
                by_request[each.request] = each.start
            starts = [*map(by_request.pop, requests, repeat(-1))]
            if by_request or -1 in starts:
                return None
        if requests != self._requests:
            self._requests = [*requests]
            self._rows = [*map(self._running.__getitem__, requests)]
            self._serials = array("i", map(_SERIAL_OF, self._rows)).tobytes()
            n = len(requests)  # `s` cuts its bytes, or pads them with zeros, to the length
            self._pack = struct.Struct(f"{4 * n + 4}s{4 * n}s{n}i{4 * n}s").pack
        slacks = b""
        if slack := self._slack:
            slacks = array("i", [slack.get(request, 0) for request in requests]).tobytes()
        return Expected(self._rows, self._pack(edges.tobytes(), self._serials, *starts, slacks))
