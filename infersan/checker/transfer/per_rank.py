"""Transfers in an engine whose ranks each have a scheduler, which polls them between steps."""

from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.checker.transfer.tracker import Transfers
from infersan.events import BlockId, Origin
from infersan.events import transfers as events
from infersan.events.reports import RankReport
from infersan.events.transfers import TransferReport
from infersan.ids import shorten
from infersan.invariants.shadow.facts import Dispatched, Rows
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transit import Described, Received, Reused, Transit


class RankTransfers(Transfers):
    """One rank's transfers. It is their only reporter, and its reports need no step's output."""

    def __init__(self, monitor: Monitor, scheduler: Scheduler, new: events.NewConnector) -> None:
        super().__init__(monitor, scheduler, new)
        self._rank = new.rank or 0
        self._published: dict[int, Transit] = {}  # by the hooks' own serial
        self._released: set[int] = set()
        self.books.caches[self._rank] = events.CacheReport(events.Profile(), [], 0, 0)
        kinds = events.Published, events.Progressed, events.Polled
        self.handlers |= dict.fromkeys(kinds, self._at_gate)
        self.handlers |= {events.Labelled: self._labelled, events.Summed: self._summed}

    def _labelled(self, event: events.Labelled) -> None:
        if load := self._published.get(event.serial):
            self.response.judge([Described(load, event.differences)])

    def _summed(self, event: events.Summed) -> None:
        if load := self._published.get(event.serial):
            load.refused = event.is_refused
            self.response.judge([Received(load, self._rank, event.differences, event.parts)])

    def _at_gate(self, event: events.Published | events.Progressed | events.Polled) -> None:
        with self._scheduler.at_gate():
            if isinstance(event, events.Polled):
                self._hear(self._rank, TransferReport(sent=[*event.sent]))
                self._watch_the_clock()
                self._settle(Dispatched(event.step, Rows([], [], []), [], [], {}))
            elif isinstance(event, events.Published):
                self._publish(event)
            elif load := self._published.get(event.serial):
                self._progressed(load, event)
                if load.over and event.serial in self._released:
                    self._released.remove(event.serial)
                    del self._published[event.serial]

    def _publish(self, event: events.Published) -> None:
        origin = Origin(shorten(event.request), None, None)
        where = event.request, origin, event.peer, event.start, event.end
        self._published[event.serial] = load = Transit(next(self._serials), "load", *where)
        load.blocks, load.awaits_peer = set(event.blocks), True
        self._issue(load)
        self.response.judge(self.books.overlaps(load))

    def _progressed(self, load: Transit, event: events.Progressed) -> None:
        if event.what in ("landed", "failed"):
            wire, failed = events.Wire(handles=[*event.handles]), event.what == "failed"
            completion = events.Completion(load.serial, self._monitor.now, failed, wire)
            self._hear(self._rank, TransferReport(completions=[completion]))
        elif event.what == "committed":
            self._credit([load.request], vouched=False)
            self._settle()
            if event.is_cached and load.cause:
                self.response.abandoned(load)
        elif event.what == "settled":
            self._hear(self._rank, TransferReport(settled=[load.serial]))
        elif event.what == "released":
            self._released.add(event.serial)
            if not load.over:
                self.response.reused([Reused(load, "freed", sorted(load.blocks))])
            if not load.credited:
                self._record(load, "credited")
            self.books.forget(load)
        elif load.blocks and not load.over:
            self.response.judge([Reused(load, "abandoned", sorted(load.blocks))])

    def _reported(self, reports: list[RankReport], step: Dispatched) -> None:
        """Only now does the ledger have the step, and its rows' blocks."""
        if not (self.books.loads or self.books.open):
            return
        self._begin(step)
        live = self._ledger.live
        for load in [*self.books.open.values()]:
            if load.moving and load.cause:  # its blocks may have been freed under it
                for holder in self._ledger.blocks.holders_of(load.blocks, live.values()):
                    if holder.request != load.request and not holder.cause:
                        both = sorted(load.blocks.intersection(holder.tables[0]))
                        self.response.judge([Reused(load, "granted", both, [holder.name])])
        self._settle(step)

    def _held(self, sequence: Sequence, length: int) -> set[BlockId]:
        """Where the ledger has no slots, a request is taken to read those of its load."""
        return super()._held(sequence, length) or self.books.loads[sequence.request].blocks
