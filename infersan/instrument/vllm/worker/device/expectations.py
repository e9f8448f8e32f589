"""What the schedule says of a step's rows, in the form that the device's check reads."""

import struct
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct

from infersan.events import BlockId, NewRequest, RequestId, Tokens, WorkerSchedule
from infersan.events.device import Row
from infersan.instrument.kernels.step_check_layout import RECORD, SERIAL, Kept, Page, Shape
from infersan.instrument.values.choices import UNJUDGED, Judging, Rules
from infersan.instrument.vllm.worker.sampling import Admitted

_RECORD_OF = attrgetter("record")


class RunningRequest(Struct, gc=False):
    request: RequestId
    name: str
    serial: int
    tables: list["array[BlockId]"]
    prompt: Tokens | None  # with -1 where a media item stands
    seat: int = -1
    rules: Rules = UNJUDGED
    record: bytes = b""


class Expected(Struct, gc=False):
    """One step's rows. It stays true when later steps have changed the requests."""

    requests: list[RequestId]
    running: list[RunningRequest]
    special: list[int]  # the rows whose choices are judged on the host too
    uncounted: list[int]  # those that the device does not judge by all of their settings
    job: bytes

    def rows(self) -> list[Row]:
        n = len(self.running)
        job = array("i", self.job[n * RECORD.size :])
        starts, slacks = job[n + 1 :], job[2 * n + 1 :]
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
    """What is kept changes only when a request or a block is new, so a step's work on the host
    does not follow its contexts."""

    def __init__(
        self, shape: Shape, kept: Kept, ahead: int, judging: Judging | None, *, has_seats: bool
    ) -> None:
        """`ahead`: how many steps' drafts the scheduler may count before they are verified."""
        self._judging = judging
        tables = (each.numpy() for each in kept.tables)
        self._lanes = [*zip(shape.groups, kept.owners.numpy(), tables, strict=False)]
        self._seats = deque(range(shape.seats if has_seats else 0))
        self._running: dict[RequestId, RunningRequest] = {}
        self._prefilling: set[RequestId] = set()
        self._special: set[RequestId] = set()
        self._uncounted: set[RequestId] = set()
        self._serial = 0
        self._drafts: deque[Mapping[RequestId, list[int]]] = deque(maxlen=ahead)
        self._slack: dict[RequestId, int] = {}
        self._speculates = False
        self._requests: list[RequestId] | None = None

    def follow(
        self, step: Any, schedule: WorkerSchedule, admitted: Mapping[RequestId, Admitted]
    ) -> None:
        self._schedule, running = schedule, self._running
        for request in schedule.finished:
            self._unseat(request)
            running.pop(request, None)
        for request in step.preempted_req_ids or ():
            self._unseat(request)
        if self._speculates or schedule.drafts:
            self._count_drafts(schedule)
        for new_request in schedule.new_requests:
            self._admit(new_request, schedule, admitted.get(new_request.request))
        if any(schedule.appended):
            grown = compress(schedule.running, schedule.appended)
            for request, appended in zip(grown, filter(None, schedule.appended), strict=True):
                self._append(running[request], appended)
        if self._judging:
            for request, rules in self._judging.take_turns(self._prefilling).items():
                self._set_rules(running[request], rules)

    def excuse(self, request: RequestId) -> None:
        """Its choices are not judged from now on."""
        if self._judging and (known := self._running.get(request)):
            self._judging.release(request)
            self._set_rules(known, UNJUDGED)

    def lose_tokens(self) -> None:
        """What the step samples goes unseen, so no rule that needs a history holds any more."""
        for request in self._schedule.counts:
            if self._judging and self._judging.has_claim(request):
                self.excuse(request)

    def _count_drafts(self, schedule: WorkerSchedule) -> None:
        self._speculates, self._slack = True, {}
        for drafts in self._drafts:
            for request, tokens in drafts.items():
                self._slack[request] = self._slack.get(request, 0) + len(tokens)
        # A copy, since a runner may trim the step's drafts after the scheduler has counted them.
        self._drafts.append({request: [*tokens] for request, tokens in schedule.drafts.items()})

    def _unseat(self, request: RequestId) -> None:
        """Its rules stay with it, for the steps that are still in flight."""
        self._special.discard(request)
        self._uncounted.discard(request)
        if (known := self._running.get(request)) and known.seat >= 0:
            self._seats.append(known.seat)
            self._prefilling.discard(request)
            known.seat = -1
        if self._judging:
            self._judging.release(request)

    def _admit(
        self, entering: NewRequest, schedule: WorkerSchedule, admitted: Admitted | None
    ) -> None:
        request = entering.request
        if before := self._running.get(request):
            self._unseat(request)
        self._serial = serial = self._serial % 0x7FFF_FFFF + 1
        self._slack.pop(request, None)
        tables = [array("i", table) for table in entering.tables]
        name = (schedule.header.names or {}).get(request, request)
        prompt = _prompt(admitted) if admitted else before.prompt if before else None
        known = self._running[request] = RunningRequest(request, name, serial, tables, prompt)
        rules = UNJUDGED
        if self._seats:
            known.seat = self._seats.popleft()
            if prompt:
                self._prefilling.add(request)
            if self._judging and admitted and admitted.data.sampling_params is not None:
                data, tokens, sampling = admitted
                size = getattr(data, "prompt_len", 0) or len(data.prompt_token_ids or tokens or ())
                rules = self._judging.rules(request, sampling, tokens, size)
        self._set_rules(known, rules)
        for (group, size, entries, *_), owners, scheduled in self._lanes:
            first, table = entering.start // size, np.frombuffer(tables[group], np.int32)
            owners[table[first:]] = np.arange(serial * SERIAL + first, serial * SERIAL + len(table))
            if known.seat >= 0:
                scheduled[known.seat, : len(table)] = table[:entries]

    def _set_rules(self, known: RunningRequest, rules: Rules) -> None:
        known.rules, self._requests = rules, None
        known.record = RECORD.pack(known.serial, known.seat, *rules.settings)
        if rules.limits:
            self._special.add(known.request)
        (self._uncounted.discard if rules.is_counted else self._uncounted.add)(known.request)

    def _append(self, known: RunningRequest, appended: Sequence[list[BlockId]]) -> None:
        for (group, _, entries, _, _), owners, scheduled in self._lanes:
            table = known.tables[group]
            for block in appended[group]:
                owners[block] = known.serial * SERIAL + (entry := len(table))
                if entry < entries and known.seat >= 0:
                    scheduled[known.seat, entry] = block
                table.append(block)

    def expect(
        self, page: Page, requests: list[RequestId], edges: Any, line_edges: bytes
    ) -> Expected | None:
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
            self._records = b"".join(map(_RECORD_OF, self._rows))
            self._special_rows = _among(requests, self._special) if self._special else []
            self._uncounted_rows = _among(requests, self._uncounted) if self._uncounted else []
            n = len(requests)  # `s` cuts its bytes, or pads them with zeros, to the length
            form = f"{RECORD.size * n}s{4 * n + 4}s{n}i{4 * n}s{4 * n}s{4 * n + 4}s"
            self._pack = struct.Struct(form).pack
        slacks = given = b""
        if slack := self._slack:
            slacks = array("i", [slack.get(request, 0) for request in requests]).tobytes()
        if self._prefilling:
            given = self._give(page, requests, starts, edges)
        job = self._pack(self._records, edges.tobytes(), *starts, slacks, given, line_edges)
        rows = self._rows, self._special_rows, self._uncounted_rows
        return Expected(self._requests or [], *rows, job)

    def _give(
        self, page: Page, requests: list[RequestId], starts: Sequence[int], edges: Any
    ) -> bytes:
        """Puts on the page the parts of their prompts that rows are to be fed."""
        given = array("i", bytes(4 * len(requests)))
        for row in _among(requests, self._prefilling):
            prompt, start, begin = self._rows[row].prompt, starts[row], edges.item(row)
            assert prompt is not None
            chunk = prompt[start : start + edges.item(row + 1) - begin]
            page.prompt[begin : begin + len(chunk)], given[row] = chunk, len(chunk)
            if start + len(chunk) >= len(prompt):
                self._prefilling.discard(requests[row])
        return given.tobytes()


def _among(requests: list[RequestId], chosen: set[RequestId]) -> list[int]:
    return [*compress(count(), map(chosen.__contains__, requests))]


def _prompt(admitted: Admitted) -> Tokens | None:
    """A model may overwrite the placeholders of media, and is not fed those of embeddings."""
    data, tokens, _ = admitted
    if tokens is None or data.prompt_embeds is not None:
        return None
    if data.mm_features:
        tokens = array("i", tokens)
        for place in (item.mm_position for item in data.mm_features):
            np.frombuffer(tokens, np.int32)[place.offset : place.offset + place.length] = -1
    return tokens
