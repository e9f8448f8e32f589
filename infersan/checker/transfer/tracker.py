"""Follows one scheduler's transfers: keeps their books, records them and runs their rules."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.checker.transfer.response import TransferResponse
from infersan.events import BlockId, RequestId
from infersan.events.reports import RankReport
from infersan.events.transfers import Completion, NewConnector, Sending, TransferReport
from infersan.invariants.shadow import transit as facts
from infersan.invariants.shadow.facts import Dispatched
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transfers import TransferState
from infersan.invariants.shadow.transit import Fact, Transit
from infersan.invariants.transfer import manifests
from infersan.records import Transfer, TransferEvent


class Transfers:
    """What the engines have in common. They call some hooks from inside their loops, where nothing
    may be done about a finding. Those wait for the end of the schedule."""

    def __init__(self, monitor: Monitor, scheduler: Scheduler, new: NewConnector) -> None:
        self._monitor, self._scheduler, self._new = monitor, scheduler, new
        self._replica = replica = scheduler.replica
        self._ledger = ledger = replica.ledger
        self.books = TransferState(ledger, new.ranks, new.reporters)
        self.response = TransferResponse(replica.response, replica.rules, ledger, new.rank is None)
        self.handlers: dict[type, Callable[[Any], object]] = {Sending: self._sending}
        self._serials = itertools.count(1 + (monitor.restarts << 32))  # the trace has older ones
        self._limit = monitor.settings.stall_seconds
        self._clock, self._ticked = 0.0, monitor.now
        replica.on_reports, replica.on_gate = self._reported, self.response.resume

    def tick(self) -> None:
        """Called now and then, whether or not the engine steps."""

    def _reported(self, reports: list[RankReport], step: Dispatched) -> None:
        raise NotImplementedError

    def _sending(self, event: Sending) -> None:
        request, blocks = event.request, event.blocks
        if blocks is None:
            sequence = self._ledger.live.get(request)
            blocks = set(sequence.tables[0]) if sequence else set()
        elif request in self.books.loads or request in self.books.sends:
            return
        serial = event.serial or next(self._serials)
        send = Transit(serial, "send", request, event.origin, "", 0, event.end)
        send.blocks, send.awaits_peer = blocks - {self._ledger.layout.null_block}, event.awaits_peer
        self._issue(send)

    def _issue(self, transit: Transit) -> None:
        transit.step, transit.since = self._ledger.step + 1, self._clock
        self._monitor.add("paths/transfer", self._new.leads)
        self._record(transit, "issued")
        self.response.judge(self.books.issue(transit))

    def _hear(self, rank: int, report: TransferReport) -> None:
        for fact in self.books.hear(rank, report):
            self._record(fact.transit, "landed", rank, fact.completion)
            self.response.judge([fact])

    def _credit(self, loads: Iterable[RequestId], *, vouched: bool) -> None:
        for request in loads:
            if load := self.books.loads.get(request):
                self._record(load, "credited")
                self.response.judge([self.books.credit(load, vouched=vouched), *self._paired(load)])

    def _begin(self, step: Dispatched) -> None:
        """Call once the ledger has the step."""
        for sequence in step.notes.admitted if step.notes else ():
            if load := self.books.loads.get(sequence.request):
                held = self._held(sequence, sequence.cached)
                load.read = bool(load.blocks & held)  # a failed load's request starts over
                self.books.forget(load)
                if load.read:
                    self._first_read(load, sequence, held, step)
        self._watch_the_clock()
        self.response.act(step)

    def _first_read(
        self, load: Transit, sequence: Sequence, held: set[BlockId], step: Dispatched
    ) -> None:
        self._record(load, "read")
        found: list[Fact] = [facts.Trusted(load, sequence.cached, held), *self._paired(load)]
        if load.asynchronous and not load.credited:
            found.append(facts.Credited(load, self.books.absent(load), told=False))
        if moved := self._misplaced(sequence, load):
            found.append(facts.Misplaced(load, moved))
        self.response.first_read(load, step)
        self.response.judge(found)

    def _misplaced(self, sequence: Sequence, load: Transit) -> list[tuple[BlockId, int, int]]:
        """A block may have left the table, for a copy of it or as a window has moved on."""
        moved = []
        for g, span in enumerate(load.spans):
            if span.columns and self._ledger.layout.groups[g].kind != "recurrent":
                now = {block: column for column, block in enumerate(sequence.tables[g])}
                moved += [
                    (block, column * span.block_size, now[block] * span.block_size)
                    for block, column in zip(load.needed[g], span.columns, strict=True)
                    if now.get(block, column) != column and block in load.blocks
                ]
        return moved

    def _held(self, sequence: Sequence, length: int) -> set[BlockId]:
        groups = zip(self._ledger.layout.groups, sequence.tables, strict=True)
        return {
            block for group, table in groups for block in table[: -(-length // group.block_size)]
        }

    def _paired(self, load: Transit) -> Iterator[Fact]:
        """Our own profile comes with the first step's output, which may be after a match."""
        ours = manifests.own(self.books.caches, bool(self._ledger.weights_epoch))
        if load.manifest and ours and not load.profiled:
            load.profiled = True
            yield facts.Paired(load, ours, load.manifest.profile)

    def _settle(self, step: Dispatched | None = None) -> None:
        if step or self._ledger.in_flight:
            self.response.act(step or self._ledger.in_flight[0])
        while self.books.ended:
            self._ended(self.books.ended.pop())

    def _ended(self, transit: Transit) -> None:
        if transit.direction == "send":
            self._record(transit, "credited")
        self.response.ended(transit)

    def _watch_the_clock(self) -> None:
        """Time counts only while the engine steps: nobody looks at a transfer in between."""
        now = self._monitor.now
        self._clock += min(max(0, now - self._ticked) / 1e9, self._limit / 4)
        self._ticked = now
        for transit in self.books.open.values():
            if (age := self._clock - transit.since) < self._limit:
                break
            on_offer = transit.direction == "send" and transit.awaits_peer
            if not (transit.overdue or on_offer or transit.cause):
                transit.overdue = True
                absent = self.books.absent(transit)
                self.response.judge([facts.Overdue(transit, age, self._limit, absent)])

    def _record(
        self,
        transit: Transit,
        event: TransferEvent,
        rank: int = -1,
        completion: Completion | None = None,
    ) -> None:
        if not (self._new.leads or completion):
            return  # every rank numbers the transfers alike, so the others add only their landings
        wire = completion and completion.wire
        self._monitor.writer.write(
            Transfer(
                engine=self._replica.engine,
                step=transit.step if event == "issued" else self._ledger.step,
                time=completion.time if completion else self._monitor.now,
                transfer=transit.serial,
                event="failed" if completion and completion.failed else event,
                direction=transit.direction,
                request=transit.name,
                peer=transit.peer,
                start=transit.start,
                end=transit.end,
                blocks=sorted(transit.blocks) if event == "issued" else [],
                rank=rank,
                bytes=wire.bytes if wire else 0,
                buffers=wire.buffers if wire else 0,
            )
        )
