"""Takes the events of one scheduler's KV connector."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from infersan.checker.actions import Line
from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.checker.transfer.per_rank import RankTransfers
from infersan.checker.transfer.tracker import Transfers
from infersan.events import RequestId
from infersan.events import transfers as events
from infersan.events.channel import CALM, HAS_FINDINGS
from infersan.invariants.shadow.transit import Transit


class Connector:
    """After a restart it knows only the transfers that begin once the ledger has had a step."""

    def __init__(
        self, monitor: Monitor, new: events.NewConnector, scheduler: Scheduler, line: Line
    ) -> None:
        self._monitor, self._new, self._scheduler, self._line = monitor, new, scheduler, line
        self._caches: dict[int, events.CacheReport] = {}
        self._matches: dict[RequestId, Transit] = {}
        self._published: dict[int, Transit] = {}  # by the hooks' own serial
        self._released: set[int] = set()

    @cached_property
    def _transfers(self) -> Transfers:
        new, parts = self._new, (self._monitor, self._scheduler.replica)
        if new.rank is not None:
            return RankTransfers(*parts, new.rank, leads=new.leads)
        transfers = Transfers(*parts, new.ranks, new.reporters, stores=new.stores)
        transfers.books.caches.update(self._caches)
        return transfers

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        self.tick()
        return {events.Cache: lambda kept: self._caches.update({kept.rank: kept.cache})}

    def otherwise(self, event: object) -> object:
        if not self._scheduler.has_begun:
            return None
        transfers, ledger = self._transfers, self._scheduler.replica.ledger
        match event:
            case events.Match():
                return self._matched(event)
            case events.Allocated() if load := self._matches.pop(event.request, None):
                load.start, load.end, load.asynchronous = event.start, event.end, event.asynchronous
                transfers.issued(load, event.tables, event.allowed)
            case events.Exported():
                transfers.offers.expect(event.request, exact=event.exact)
            case events.PoolChanged():
                transfers.pool_changed(event.blocks, granted=event.granted)
            case events.Copies() if step := self._scheduler.replica.last:
                transfers.copied(event, step)
            case events.TransfersScheduled() if step := self._scheduler.replica.last:
                with self._scheduler.at_gate():
                    transfers.scheduled(step, event.requests, event.zeroed)
                    return transfers.take_orders(step) if self._line.is_waited_for else None
            case events.TransfersEnded():
                transfers.books.reporters = event.reporters or transfers.books.reporters
                transfers.completed(event.loads, event.sends, event.vouched)
            case events.LoadsFailed():
                transfers.failed(event.invalid, event.credits, event.muted)
            case events.Sending():
                self._sending(event)
            case events.Offered() if sequence := ledger.live.get(event.request):
                if ledger.is_stranger(event.request):
                    return None
                event.inputs.origin = sequence.origin
                lengths = event.prompt, event.computed
                return transfers.offers.manifest(sequence, event.inputs, *lengths, event.connector)
            case events.Finished():
                self._matches.pop(event.request, None)
                transfers.finished(event.request)
            case events.Published() | events.Progressed() | events.Polled():
                assert isinstance(transfers, RankTransfers)
                with self._scheduler.at_gate():
                    self._polled(event, transfers)
        return None

    @property
    def urgency(self) -> int:
        is_due = self._scheduler.has_begun and self._transfers.has_findings
        return HAS_FINDINGS if is_due else CALM

    def tick(self) -> None:
        if self._scheduler.has_begun:
            _ = self._transfers  # which has the replica pass it the workers' reports

    def end(self) -> None:
        """The scheduler's own end deals with what has waited for a gate."""

    def _matched(self, match: events.Match) -> bool:
        """Whether the load must not take place."""
        match.inputs.origin = self._scheduler.origin(match.request, match.inputs.origin)
        load = self._transfers.matched(match)
        if load.cause and self._line.is_waited_for:
            return True
        self._matches[match.request] = load
        return False

    def _sending(self, send: events.Sending) -> None:
        books, blocks = self._transfers.books, send.blocks
        if blocks is None:
            sequence = self._scheduler.replica.ledger.live.get(send.request)
            blocks = set(sequence.tables[0]) if sequence else set()
        elif send.request in books.loads or send.request in books.sends:
            return
        self._transfers.sending(send.request, send.origin, send.end, blocks, send.awaits_peer)

    def _polled(
        self, event: events.Published | events.Progressed | events.Polled, transfers: RankTransfers
    ) -> None:
        if isinstance(event, events.Polled):
            for request in event.sent:
                transfers.sent(request)
            transfers.between_steps(event.step)
        elif isinstance(event, events.Published):
            where = event.request, event.peer, event.start, event.end, event.blocks
            self._published[event.serial] = transfers.loading(*where)
        elif load := self._published.get(event.serial):
            transfers.progressed(load, event)
            if event.what == "released":
                self._released.add(event.serial)
            if load.over and event.serial in self._released:
                self._released.remove(event.serial)
                del self._published[event.serial]
