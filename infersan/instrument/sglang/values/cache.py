"""Sums the slots that each forward wrote, and checks those that requests read: a prefix when it is
hit, and each running request's in turn.

A slot may change only in a forward that was told to write it, so nothing here follows the
allocator. The sums are queued on the scheduler's stream, for which the next forward waits.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from infersan.events.content import Mismatch, Reader
from infersan.events.reports import RankReport, Reported
from infersan.ids import shorten
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import table
from infersan.instrument.sglang.scheduler.launches import Launch, RunningRequest
from infersan.instrument.sglang.values.coverage import CONTENT
from infersan.instrument.sglang.values.slot_sums import Job, Slots, SlotSums, buffers_of
from infersan.instrument.sglang.worker.host_copies import HostCopy

_PERIOD = 0.1  # seconds between turns, unless a hit waits
_SHARE, _SAVED_SECONDS = 0.01, 2.0  # of the device's time, and how much of it a burst may spend
_KERNEL_SPEED, _TORCH_SPEED = 1e12, 1e9  # bytes a second
_MOST_SLOTS = 8192  # that a turn checks, since the host compares them
_MOST_WAITING = 256  # rows
_NO_SLOTS: Slots = np.zeros(0, np.int64)


@dataclass(slots=True, eq=False)
class _Holder:
    """One admission of a request."""

    running: RunningRequest
    admitted: int  # the step
    sound: int  # the position at which all that it read was last seen to be right
    row: Slots = field(default_factory=lambda: _NO_SLOTS)  # as it was last copied
    forward: int = 0  # the last one before that


class _Wish(NamedTuple):
    """To have a request's first slots checked."""

    holder: _Holder
    step: int
    forward: int
    copy: HostCopy


class _Turn(NamedTuple):
    job: Job
    forward: int  # the last one before it
    wishes: list[_Wish]
    is_whole: bool  # it leaves out none of their slots


class CachePatrol:
    def __init__(self, recorder: Recorder, scheduler: Any, watch: Any, in_flight: Any) -> None:
        """`watch` is the `SchedulerWatch`, and `in_flight` its launches that are not settled."""
        self._recorder, self._scheduler = recorder, weakref.proxy(scheduler)
        self._link, self._rank, self._actions = watch.link, watch.rank.number, watch.actions
        self._runner = watch.runner
        self._in_flight: deque[Launch] = in_flight
        self._guard = Guard(recorder, "the patrol of the cache", [CONTENT])
        self._guard.on = CONTENT in watch.link.rules
        self._holders: dict[str, _Holder] = {}
        self._writes: deque[HostCopy] = deque()  # of the latest forwards
        self._unsummed: deque[tuple[int, Slots]] = deque()
        self._wishes: deque[_Wish] = deque(maxlen=_MOST_WAITING)
        self._turns: deque[_Turn] = deque()
        self._found: deque[Mismatch] = deque()
        self._forwards = self._rotation = 0
        self._before_step = -1  # the number of forwards ahead of the last step
        self._credit = self._paid = self._due = 0.0
        self._guard(self._attach, scheduler)

    def _attach(self, scheduler: Any) -> None:
        buffers = buffers_of(scheduler)
        assert buffers is not None
        self._sums = SlotSums(buffers)
        speed = _KERNEL_SPEED if self._sums.is_fast else _TORCH_SPEED
        self._rate = _SHARE * speed / self._sums.slot_bytes  # slots a second
        self._page = scheduler.token_to_kv_pool_allocator.page_size
        self._counter = self._recorder.counter(f"checks/{CONTENT}")
        table.WRITES.patch(scheduler.tp_worker.model_runner, self._guard.before(self._writing))
        self._actions.scrubber.on_write = partial(self._guard, self._will_write)
        table.IDLE.patch(scheduler, self._guard.before(self._idle))

    def _writing(self, forward_batch: Any, *_: Any, **__: Any) -> None:
        """Also for a forward that is no live step, and may write to free slots."""
        self._will_write(forward_batch.out_cache_loc, partial(self._runner.copy_of, forward_batch))

    def _will_write(self, slots: Any, copy: Callable[[list[Any]], HostCopy] = HostCopy) -> None:
        if slots is not None and slots.numel():
            self._forwards += 1
            self._writes.append(copy([slots.flatten()]))

    def before_step(self, launch: Launch | None) -> None:
        if launch:
            self._guard(self._step, launch)

    def _step(self, launch: Launch) -> None:
        if not self._actions.tracks_slots:
            return self._stop("from the first request whose slots are not followed on")
        if self._before_step == self._forwards:
            return self._stop("from the first step that writes the cache in a way of its own on")
        self._before_step, event, now = self._forwards, launch.event, monotonic()
        for name in (*event.finished, *event.preempted):
            self._holders.pop(name, None)
        for row, name in enumerate(event.requests) if event.admitted else ():
            if name in event.admitted:
                self._holders[name] = _Holder(launch.running[row], event.step, event.starts[row])
                self._wish(launch, row)
        if (is_due := now >= self._due) and not self._wishes:
            self._rotation += 1
            self._wish(launch, self._rotation % len(event.requests))
        told = self._absorb()
        self._read(told - 1)
        if is_due or (self._wishes and self._credit >= 1):
            self._turn(told - 1, now)
        return self._send()

    def _idle(self) -> None:
        has_work = self._writes or self._unsummed or self._turns or self._wishes or self._found
        if not has_work or self._in_flight or self._absorb() != self._forwards:
            return
        self._read(self._forwards)
        if self._scheduler.weight_updater.offload_tags:  # reading released memory would kill us
            self._unsummed.clear()
            self._wishes.clear()
        elif self._unsummed or self._credit >= 1 or monotonic() >= self._due:
            self._turn(self._forwards, monotonic())
            self._read(self._forwards)  # nothing else is on the device
        self._send()

    def _stop(self, reason: str) -> None:
        self._recorder.not_covered([CONTENT], reason)
        self._guard.on = False

    def _wish(self, launch: Launch, row: int) -> None:
        event, slots = launch.event, self._scheduler.req_to_token_pool.req_to_token
        if start := event.starts[row]:
            holder = self._holders[event.requests[row]]
            copy = HostCopy([slots[holder.running.row, :start]])
            self._wishes.append(_Wish(holder, event.step, self._forwards, copy))

    def _absorb(self) -> int:
        """Returns the last forward whose writes are known. Those before it have ended."""
        while self._writes and self._writes[0].is_ready():
            slots = self._sums.inside(self._writes.popleft().open()[0])
            self._sums.wrote(slots, number := self._forwards - len(self._writes))
            self._unsummed.append((number, slots))
        return self._forwards - len(self._writes)

    def _turn(self, complete: int, now: float) -> None:
        earned = self._credit + (now - self._paid) * self._rate
        self._credit = min(earned, _SAVED_SECONDS * self._rate)
        self._paid, self._due = now, now + _PERIOD
        new, rows, wishes = [_NO_SLOTS], [_NO_SLOTS], []
        while self._unsummed and self._unsummed[0][0] <= complete:
            new.append(self._unsummed.popleft()[1])
        room = left = int(min(self._credit, _MOST_SLOTS))
        while left > 0 and self._wishes and self._wishes[0].copy.is_ready():
            wishes.append(wish := self._wishes.popleft())
            holder = wish.holder
            holder.row, holder.forward = wish.copy.open()[0], wish.forward
            rows.append(self._sums.known(self._sums.inside(holder.row), wish.forward))
            left -= len(rows[-1])
        checked = np.unique(np.concatenate(rows))
        if not (is_whole := len(checked) <= room):  # another stretch each time
            checked = np.roll(checked, -room * self._forwards)[:room]
        self._credit -= len(checked)
        if len(fresh := np.concatenate(new)) or len(checked):
            job = self._sums.start(fresh, checked, complete)
            self._turns.append(_Turn(job, self._forwards, wishes, is_whole))

    def _read(self, complete: int) -> None:
        """A turn has ended once the forward behind it has begun."""
        while self._turns and self._turns[0].forward <= complete:
            job, _, wishes, is_whole = self._turns.popleft()
            compared, changed = self._sums.read(job)
            self._recorder.counts[self._counter] += compared
            if changed:
                self._found.append(self._mismatch(changed, wishes))
            for wish in wishes if is_whole and not changed else ():
                wish.holder.sound = len(wish.holder.row)

    def _mismatch(self, changed: dict[int, list[str]], wishes: list[_Wish]) -> Mismatch:
        layers: dict[int, list[str]] = {}
        for slot, names in changed.items():
            layers[slot // self._page] = [*{*layers.get(slot // self._page, ()), *names}]
        slots, readers = np.array([*changed]), []
        for holder in dict.fromkeys([*(wish.holder for wish in wishes), *self._holders.values()]):
            own = slots[self._sums.written_in[slots] <= holder.forward]
            places = np.flatnonzero(np.isin(holder.row, own)).tolist()[::-1]
            if starts := {int(holder.row[n]) // self._page: max(holder.sound, n) for n in places}:
                running, request = holder.running, holder.running.request
                ends = len(request.origin_input_ids) - 1, request.seqlen - 1
                who = request.rid, shorten(request.rid), holder.admitted
                readers.append(Reader(*who, starts, *ends, not running.has_left()))
        return Mismatch(max(wish.step for wish in wishes), "changed", layers, readers)

    def _send(self) -> None:
        """Once the ledger has the step in which the slots were read."""
        found, in_flight = self._found, self._in_flight
        while found and not (in_flight and in_flight[0].event.step <= found[0].step):
            self._link.send(Reported([RankReport(self._rank, mismatches=[found.popleft()])]))
