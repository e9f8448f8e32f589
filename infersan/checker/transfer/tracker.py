"""Follows one scheduler's transfers: keeps their books, records them and runs their rules."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.checker.transfer.consumer import Consumer
from infersan.checker.transfer.producer import Producer
from infersan.checker.transfer.response import TransferResponse
from infersan.checker.transfer.stores import Stores
from infersan.events import BlockId, Origin, RequestId, Tables
from infersan.events.reports import RankReport
from infersan.events.transfers import Completion, Copies, LoadOrder, Match, TransferOrders
from infersan.invariants.shadow import transit as facts
from infersan.invariants.shadow.facts import Dispatched
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transfers import TransferState
from infersan.invariants.shadow.transit import Fact, Transit
from infersan.records import Transfer, TransferEvent


class Transfers:
    """The engine calls some hooks from inside its loops, where nothing may be done about a
    finding. Those wait for the end of the schedule."""

    def __init__(
        self,
        monitor: Monitor,
        replica: Replica,
        ranks: int,
        reporters: int,
        *,
        pins: bool = True,
        stores: bool = False,
    ) -> None:
        """`stores`: `copied` will be told of every copy to and from the connector's store."""
        self._writer = monitor.writer
        self._replica = replica
        self._ledger = ledger = replica.ledger
        self._monitor = monitor
        self._serials = itertools.count(1 + (monitor.restarts << 32))  # workers may have older ones
        self.books = TransferState(ledger, ranks, reporters)
        self.offers = Producer(ledger, self.books, self._serials.__next__, monitor.settings)
        self._arrivals = Consumer(monitor, ledger, self.books)
        parts = monitor, ledger, self.books, self._serials.__next__
        self._stores = Stores(*parts) if stores else None
        self._response = TransferResponse(replica.response, replica.rules, ledger, pins)
        self._orders = TransferOrders()
        self._path = self._writer.counter("paths/transfer")
        self._limit = monitor.settings.stall_seconds
        self._clock, self._ticked = 0.0, monitor.now
        replica.on_reports, replica.on_gate = self._hear, self._response.resume

    @property
    def has_findings(self) -> bool:
        return self._response.has_findings

    def matched(self, match: Match) -> Transit:
        """It has a `cause` if it should not take place."""
        manifest = self._arrivals.manifest(match, summed=self._stores is not None)
        where = match.request, match.inputs.origin, match.peer, match.start, match.end
        how = match.asynchronous, manifest, match.exact, match.awaits_peer, match.connector
        load = Transit(next(self._serials), "load", *where, *how, match.ordered)
        if manifest:
            recurrent = any(group.kind == "recurrent" for group in self._ledger.layout.groups)
            advertised = facts.Advertised(load, manifest, match.inputs, recurrent)
            self._response.judge([advertised, *self._paired(load)])
        return load

    def issued(self, load: Transit, tables: Tables, allowed: list[BlockId]) -> None:
        """`tables` is empty for the groups that the connector does not load."""
        layout = self._ledger.layout
        load.blocks = set(allowed)
        load.spans = [facts.span(layout, *its, load.start, load.end) for its in enumerate(tables)]
        pairs = zip(tables, load.spans, strict=True)
        load.needed = tuple([table[column] for column in span.columns] for table, span in pairs)
        sources = self._arrivals.sources(load, self.offers.profile())
        producer = load.manifest.profile if load.manifest else None
        self._orders.loads.append(
            LoadOrder(
                load.request,
                load.asynchronous,
                load.needed,
                load.serial,
                allowed,
                load.spans,
                sources,
                producer,
            )
        )
        self._issue(load)

    def sending(
        self, request: RequestId, origin: Origin, end: int, blocks: set[BlockId], awaits_peer: bool
    ) -> None:
        send = Transit(next(self._serials), "send", request, origin, "", 0, end)
        send.blocks, send.awaits_peer = blocks - {self._ledger.layout.null_block}, awaits_peer
        self._issue(send)

    def pool_changed(self, blocks: Iterable[BlockId], *, granted: bool) -> None:
        if reused := self.books.pool_changed(blocks, granted=granted):
            self._response.reused(reused)

    def copied(self, copies: Copies, step: Dispatched) -> None:
        """Call before `scheduled`."""
        if self._stores and (order := self._stores.copied(copies, step.step)):
            self._orders.digests.append(order)

    def scheduled(
        self, step: Dispatched, requests: Collection[RequestId], zeroed: Collection[BlockId]
    ) -> None:
        """Call once the ledger has the step."""
        books, orders = self.books, self._orders
        for load in books.loads_of(zeroed) if zeroed else ():
            needed = {block for blocks in load.needed for block in blocks} & load.blocks
            if not load.failed and (lost := needed.intersection(zeroed)):
                self._response.judge([facts.Zeroed(load, sorted(lost))])
        for sequence in step.notes.admitted if step.notes else ():
            if read := books.loads.get(sequence.request):
                self._first_read(read, sequence, step)
        self._tick()
        self._response.act(step)
        orders.digests += self.offers.orders(requests)

    def take_orders(self, step: Dispatched) -> TransferOrders | None:
        """What the workers must know with the step."""
        orders = self._orders
        if not (
            orders.loads or orders.digests or orders.ended or step.step in self._arrivals.reading
        ):
            return None
        self._orders = TransferOrders()
        return orders

    def completed(
        self, loads: Iterable[RequestId], sends: Iterable[RequestId], vouched: bool
    ) -> None:
        """The scheduler is told that these have ended, and has not acted on it yet."""
        books = self.books
        for request in loads:
            if load := books.loads.get(request):
                self._record(load, "credited")
                self._response.judge([books.credit(load, vouched=vouched), *self._paired(load)])
        for request in sends:
            if send := books.sends.get(request):
                books.credit(send, vouched=vouched)
            elif load := books.loads.get(request):  # some connectors end an aborted load so
                books.credit(load, vouched=True)
        self._settle()

    def failed(
        self, invalid: set[BlockId], credits: Mapping[RequestId, int], muted: Collection[RequestId]
    ) -> None:
        """The engine has acted on blocks that were not loaded. `credits` is how many tokens it
        now counts as computed for each running request. It will drop the tokens in flight of
        those that are `muted`."""
        live, unclaimed = self._ledger.live, invalid
        kept = {live[r]: min(n, live[r].cached) for r, n in credits.items() if r in live}
        held = {sequence: self._held(sequence, length) for sequence, length in kept.items()}
        loaded = {sequence: self._held(sequence, sequence.cached) for sequence in kept}
        for sequence in kept:  # of the requests that share a block, one computes it again for all
            unclaimed = unclaimed - (loaded[sequence] - held[sequence])
        sampling = {sequence for sequence in self._sampling() if sequence.request not in muted}
        for sequence, length in kept.items():
            if lost := unclaimed & held[sequence]:
                # The engine has already appended this step's tokens to the request.
                self._response.judge([_trusted(sequence, length, lost)], remedy="fail")
            elif sequence in sampling and (lost := invalid & loaded[sequence]):
                # The next step was sent before the failure was known.
                self._response.judge([_trusted(sequence, sequence.cached, lost, rewound=True)])
        self._settle()

    def finished(self, request: RequestId) -> None:
        self.offers.drop(request)
        load = self.books.loads.get(request)
        if load and load.credited and load.manifest:
            self._response.abandoned(load)

    def _issue(self, transit: Transit) -> None:
        transit.step, transit.since = self._ledger.step + 1, self._clock
        self._count()
        self._record(transit, "issued")
        self._response.judge(self.books.issue(transit))

    def _count(self) -> None:
        self._writer.counts[self._path] += 1

    def _first_read(self, load: Transit, sequence: Sequence, step: Dispatched) -> None:
        held = self._held(sequence, sequence.cached)
        load.read = bool(load.blocks & held)  # a failed load's request starts over
        self.books.forget(load)
        if not load.read:
            return
        self._record(load, "read")
        if not load.asynchronous:
            for its in (its for its in self._orders.loads if its.serial == load.serial):
                its.moves = self._moves(sequence, its)
        found: list[Fact] = [facts.Trusted(load, sequence.cached, held), *self._paired(load)]
        if load.asynchronous and not load.credited:
            found.append(facts.Credited(load, self.books.absent(load), told=False))
        if moved := self._misplaced(sequence, load):
            found.append(facts.Misplaced(load, moved))
        self._response.first_read(load, step)
        self._response.judge(found)
        if order := self._arrivals.first_read(load, step.step, self.offers.profile()):
            self._orders.digests.append(order)
        if self._stores and (order := self._stores.first_read(load, held, step.step)):
            self._orders.digests.append(order)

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

    def _moves(self, sequence: Sequence, load: LoadOrder) -> list[tuple[int, BlockId, BlockId]]:
        """A step runs in the block of its last token, to which the engine first copies a state."""
        moves = []
        for g, group in enumerate(self._ledger.layout.groups):
            if group.kind == "recurrent" and (loaded := load.blocks[g]):
                running = sequence.tables[g][(sequence.cursor - 1) // group.block_size]
                moves += [(g, loaded[-1], running)] * (running != loaded[-1])
        return moves

    def _sampling(self) -> Iterator[Sequence]:
        """Those that a step whose output is still to come samples a token for."""
        for step in self._ledger.in_flight:
            if step.sampled is None:
                rows = zip(step.rows.sequences, step.starts, step.counts, strict=True)
                yield from (each for each, start, count in rows if start + count >= each.known)

    def _held(self, sequence: Sequence, length: int) -> set[BlockId]:
        groups = zip(self._ledger.layout.groups, sequence.tables, strict=True)
        return {
            block for group, table in groups for block in table[: -(-length // group.block_size)]
        }

    def _paired(self, load: Transit) -> Iterator[Fact]:
        """Our own profile comes with the first step's output, which may be after a match."""
        if load.manifest and not load.profiled and (ours := self.offers.profile()):
            load.profiled = True
            yield facts.Paired(load, ours, load.manifest.profile)

    def _hear(self, verdicts: list[RankReport], step: Dispatched) -> None:
        for rank, its in ((v.rank, news) for v in verdicts for news in v.transfers):
            for fact in self.books.hear(rank, its):
                if isinstance(fact, facts.Landed):
                    self._record(fact.transit, "landed", rank, fact.completion)
                self._response.judge([fact])
            for serial, checksums in its.digests.items():
                self.offers.hear(rank, serial, checksums)
                self._arrivals.hear(rank, serial, checksums)
                if self._stores:
                    self._stores.hear(rank, serial, checksums)
        if self._stores:
            self._response.judge(self._stores.ended(step.step))
        for fact in self._arrivals.ended(step.step):
            self._response.judge([fact, *self._paired(fact.transit)])
        self._settle(step)

    def _settle(self, step: Dispatched | None = None) -> None:
        if step or self._ledger.in_flight:
            self._response.act(step or self._ledger.in_flight[0])
        while self.books.ended:
            transit = self.books.ended.pop()
            if transit.direction == "send":
                self._record(transit, "credited")
            elif self.books.lacks_reports(transit):
                self._orders.ended.append(transit.serial)
            self._response.ended(transit)

    def _tick(self) -> None:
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
                self._response.judge([facts.Overdue(transit, age, self._limit, absent)])

    def _record(
        self,
        transit: Transit,
        event: TransferEvent,
        rank: int = -1,
        completion: Completion | None = None,
    ) -> None:
        wire = completion and completion.wire
        self._writer.write(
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


def _trusted(
    sequence: Sequence, length: int, failed: set[BlockId], rewound: bool = False
) -> facts.Trusted:
    """Of a synchronous load, which the books have forgotten since its first read."""
    load = Transit(0, "load", sequence.request, sequence.origin, "", 0, sequence.cached)
    load.failed, load.read, load.over = failed, True, True
    return facts.Trusted(load, length, failed, rewound)
