"""Transfers in an engine whose ranks each have a scheduler, which polls them between steps."""

from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.checker.transfer.tracker import Transfers
from infersan.events import BlockId, Origin, RequestId
from infersan.events.reports import RankReport
from infersan.events.transfers import (
    CacheReport,
    Completion,
    Profile,
    Progressed,
    TransferOrders,
    TransferReport,
    Wire,
)
from infersan.ids import shorten
from infersan.invariants.shadow import transit as facts
from infersan.invariants.shadow.facts import Dispatched, Rows
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transit import Transit
from infersan.records import TransferEvent


class RankTransfers(Transfers):
    """One rank's transfers. It is their only reporter, and its reports need no step's output."""

    def __init__(self, monitor: Monitor, replica: Replica, rank: int, *, leads: bool) -> None:
        super().__init__(monitor, replica, ranks=1, reporters=1, pins=False)
        self._rank = rank
        self._leads = leads
        self._tell(TransferReport(cache=CacheReport(Profile(), [], 0, 0)))

    def loading(
        self, request: RequestId, peer: str, start: int, end: int, blocks: list[BlockId]
    ) -> Transit:
        """The peer is told to write these blocks, once it has computed them."""
        origin = Origin(shorten(request), None, None)
        load = Transit(next(self._serials), "load", request, origin, peer, start, end)
        load.blocks, load.awaits_peer = set(blocks), True
        self._issue(load)
        self._response.judge(self.books.overlaps(load))
        return load

    def progressed(self, load: Transit, event: Progressed) -> None:
        if event.what in ("landed", "failed"):
            wire, failed = Wire(handles=[*event.handles]), event.what == "failed"
            completion = Completion(load.serial, self._monitor.now, failed, wire)
            self._tell(TransferReport(completions=[completion]))
        elif event.what == "committed":
            self.completed([load.request], (), vouched=False)
            if event.is_cached and load.cause:
                self._response.abandoned(load)
        elif event.what == "settled":
            self._tell(TransferReport(settled=[load.serial]))
        elif event.what == "released":
            self._released(load)
        elif load.blocks and not load.over:
            self._response.judge([facts.Reused(load, "abandoned", sorted(load.blocks))])

    def sent(self, request: RequestId) -> None:
        self._tell(TransferReport(sent=[request]))

    def _released(self, load: Transit) -> None:
        if not load.over:
            self._response.reused([facts.Reused(load, "freed", sorted(load.blocks))])
        if not load.credited:
            self._record(load, "credited")
        self.books.forget(load)

    def between_steps(self, upcoming: int) -> None:
        self._tick()
        self._settle(Dispatched(upcoming, Rows([], [], []), [], [], {}))

    def _hear(self, reports: list[RankReport], step: Dispatched) -> None:
        """Only now does the ledger have the step, and its rows' blocks."""
        if not (self.books.loads or self.books.open):
            return
        self.scheduled(step, (), ())
        self._orders = TransferOrders()  # there are no workers to tell
        live = self._ledger.live
        for load in [*self.books.open.values()]:
            if load.moving and load.cause:  # its blocks may have been freed under it
                for holder in self._ledger.blocks.holders_of(load.blocks, live.values()):
                    if holder.request != load.request and not holder.cause:
                        both = sorted(load.blocks.intersection(holder.tables[0]))
                        self._response.judge([facts.Reused(load, "granted", both, [holder.name])])
        self._settle(step)

    def _tell(self, report: TransferReport) -> None:
        for fact in self.books.hear(self._rank, report):
            if isinstance(fact, facts.Landed):
                self._record(fact.transit, "landed", self._rank, fact.completion)
            self._response.judge([fact])

    def _held(self, sequence: Sequence, length: int) -> set[BlockId]:
        """Where the ledger has no slots, a request is taken to read those of its load."""
        return super()._held(sequence, length) or self.books.loads[sequence.request].blocks

    def _count(self) -> None:
        if self._leads:
            super()._count()

    def _record(
        self,
        transit: Transit,
        event: TransferEvent,
        rank: int = -1,
        completion: Completion | None = None,
    ) -> None:
        """Every rank numbers the transfers alike, so the others add only their landings."""
        if self._leads or completion:
            super()._record(transit, event, rank, completion)
