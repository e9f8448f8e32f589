"""Notes what a step is at its launch, and asks the device for the rest."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from infersan.events import Adapter, Origin, RequestId
from infersan.events.slots import SlotResult, SlotStep
from infersan.ids import shorten
from infersan.instrument.sampling import summary
from infersan.instrument.sglang import coverage
from infersan.instrument.sglang.scheduler import namespaces
from infersan.instrument.sglang.scheduler.slots import SlotWatch
from infersan.instrument.sglang.worker import checkpoints
from infersan.instrument.sglang.worker.host_copies import HostCopy, upload
from infersan.patches import undo

# Rows are also read again in turn, at this many slots a step whatever the contexts' lengths.
_AUDITED_PER_STEP = 256
_WIDE = 2**31 - 1
_serials = itertools.count(1)


class RunningRequest:
    """A request's time with one row of the slot table."""

    __slots__ = ("end", "request", "retractions", "row", "serial")

    def __init__(self, request: Any) -> None:
        self.request = request
        self.row: int = request.kv.req_pool_idx
        self.retractions: int = request.retraction_count
        self.end = 0  # of the positions launched so far
        self.serial = next(_serials)

    def has_left(self) -> bool:
        request = self.request
        return bool(
            request.retraction_count != self.retractions or request.kv.req_pool_idx != self.row
        )


@dataclass(slots=True)
class Launch:
    """A step until its values are on the host. The copies are for the event's fields."""

    event: SlotStep
    unsampled: RequestId | None  # a prefill that goes on in a later step
    iteration: int = 0  # SGLang's own number for it
    running: list[RunningRequest] = field(default_factory=list)  # by row
    slots: HostCopy | None = None
    inputs: HostCopy | None = None
    finite: HostCopy | None = None
    outputs: HostCopy | None = None  # tokens
    accepted: HostCopy | None = None  # of a verification: each row's tokens, and how many count
    states: HostCopy | None = None
    saving: Sequence[int] = ()  # the rows that are to save their recurrent state
    saved: HostCopy | None = None  # whether each of those did
    sent_before: list[int] | None = None  # each request's output length, ahead of the result
    values: Any = None  # the `values.steps.Step` that follows it
    is_ahead: bool = False  # its event has been sent, without the result
    result: SlotResult | None = None

    def has_slots(self) -> bool:
        return all(each.is_ready() for each in (self.slots, self.inputs, self.states) if each)

    def is_ready(self) -> bool:
        copies = self.finite, self.outputs, self.saved, self.values, self.accepted
        return all(each.is_ready() for each in copies if each) and self.has_slots()


class Launcher:
    def __init__(self, scheduler: Any, slots: SlotWatch | None) -> None:
        self.live: dict[RequestId, RunningRequest] = {}
        self.slots = slots
        self.obstacle = ""  # a request has come that the shadow state cannot follow
        self._pool = scheduler.req_to_token_pool
        self._is_speculative = not scheduler.spec_algorithm.is_none()
        self._follows_drafts = coverage.follows_drafts(scheduler)
        self._page = scheduler.token_to_kv_pool_allocator.page_size
        self._saves_states = checkpoints.are_copies(scheduler.tp_worker.model_runner)
        self._allowance = self._turn = 0

    def launch(self, step: int, batch: Any) -> Launch:
        requests, is_decode = batch.reqs, batch.forward_mode.is_decode()
        if not is_decode:
            starts, counts = [*batch.prefix_lens], [*batch.extend_lens]
        elif self._is_speculative:  # only the device knows how many drafts were accepted
            starts, counts = [request.seqlen - 1 for request in requests], [1] * len(requests)
        else:
            lengths = batch.seq_lens_cpu.tolist()[: len(requests)]
            starts, counts = [length - 1 for length in lengths], [1] * len(requests)
        chunked = None if is_decode else batch.chunked_req
        names = [request.rid for request in requests]
        event = SlotStep(step, names, [], starts, counts, is_decode)
        launch = Launch(event, chunked and chunked.rid)
        self._release(event)
        for request in requests:
            known = self.live.get(request.rid)
            if known is None or known.request is not request:
                known = self._admit(request, event)
            launch.running.append(known)
            event.serials.append(known.serial)
        if self._follows_drafts:
            decoding = len(requests if is_decode else batch.decoding_reqs or ())
            event.reserved = dict.fromkeys(range(len(requests) - decoding, len(requests)), 0)
        if self.slots and self.obstacle:
            undo(self.slots.patches)
            self.slots = None
        if self.slots:
            self._ask(launch, self.slots)
            if self._saves_states and is_decode and any(due := batch.mamba_track_mask_cpu or ()):
                launch.saving = [row for row, is_due in enumerate(due) if is_due]
        for each, start, count in zip(launch.running, starts, counts, strict=True):
            each.end = start + count
        for row in event.reserved:
            launch.running[row].end = requests[row].kv.kv_allocated_len
        return launch

    def _release(self, event: SlotStep) -> None:
        for name, each in [*self.live.items()]:
            request = each.request
            if request.retraction_count != each.retractions:
                event.preempted.append(name)
            elif request.kv.req_pool_idx != each.row:
                event.finished.append(name)
            else:
                continue
            del self.live[name]

    def _admit(self, request: Any, event: SlotStep) -> RunningRequest:
        self.obstacle = self.obstacle or coverage.obstacle_in(request)
        self.live[request.rid] = running = RunningRequest(request)
        try:
            tokens = array("i", request.origin_input_ids)
        except OverflowError:  # media stand in the prompt as wide hashes
            tokens = array(
                "i", (t if t < _WIDE else -1 - t % _WIDE for t in request.origin_input_ids)
            )
        tokens.fromlist([*request.output_ids])
        event.admitted[request.rid] = _origin(request), tokens
        return running

    def _ask(self, launch: Launch, slots: SlotWatch) -> None:
        """For the slot table as attention will read it, by the rows that the host assigned."""
        table, event = self._pool.req_to_token, launch.event
        width, rows = table.shape[1], zip(launch.running, event.starts, event.counts, strict=True)
        wanted: dict[RequestId, tuple[RunningRequest, int, int]] = {}
        last = []
        for each, start, count in rows:
            last.append(each.row * width + start + count - 1)
            if not each.end:
                wanted[each.request.rid] = each, 0, start + count
            elif count > 1:
                wanted[each.request.rid] = each, start, start + count
        for row in event.reserved:
            each, size = launch.running[row], self._page
            base, end = each.row * width, each.request.kv.kv_allocated_len
            if each.end:
                pages = range(base + -(-each.end // size) * size, base + end, size)
                event.reserved[row] = len(pages)
                last += pages
            else:
                wanted[each.request.rid] = each, 0, end
        for request in (*slots.take_repointed(), *self._audited(launch)):
            if (known := self.live.get(request.rid)) and known.request is request and known.end:
                end = wanted[request.rid][2] if request.rid in wanted else known.end
                wanted[request.rid] = known, 0, end
        event.stretches = [(name, begin) for name, (_, begin, _) in wanted.items()]
        stretches = [table[each.row, begin:end] for each, begin, end in wanted.values()]
        lasts = table.view(-1)[upload(last, table.device)]
        launch.slots = HostCopy(slots.parts([lasts, *stretches], event))

    def _audited(self, launch: Launch) -> list[Any]:
        self._allowance += _AUDITED_PER_STEP
        due = launch.running[self._turn % len(launch.running)]
        if self._allowance < due.end:
            return []
        self._allowance, self._turn = 0, self._turn + 1
        return [due.request]


def _origin(request: Any) -> Origin:
    """One object for all of a request's admissions."""
    keys = namespaces.own_key(request), request._user_cache_salt
    salt = shorten(repr(keys)) if any(keys) else None
    origin: Origin | None = getattr(request, "_infersan", None)
    if origin is None or origin.salt != salt:
        adapter = Adapter(0, shorten(request.lora_id)) if request.lora_id else None
        request._infersan = origin = Origin(
            shorten(request.rid), salt, adapter, serial=next(_serials)
        )
        origin.arrived = getattr(request, "_infersan_arrived", 0)
        origin.settings = summary(request.sampling_params, request.lora_id, any(keys))
    return origin
