"""Transfers in an engine with one scheduler, whose workers report them with a step's output."""

from collections.abc import Iterator, Mapping

from infersan.checker.channel import Channel
from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.checker.transfer.checksums import Checksums
from infersan.checker.transfer.tracker import Transfers
from infersan.events import BlockId, RequestId
from infersan.events import transfers as events
from infersan.events.reports import RankReport
from infersan.invariants.shadow import transit as facts
from infersan.invariants.shadow.facts import Dispatched
from infersan.invariants.shadow.sequence import SOUND, Sequence
from infersan.invariants.shadow.transit import Transit
from infersan.invariants.transfer import manifests


class RelayedTransfers(Transfers):
    """The hooks order the workers and make the manifests themselves. What only the checker can
    know is mailed to them, and they pick it up when they next look."""

    def __init__(
        self,
        monitor: Monitor,
        scheduler: Scheduler,
        new: events.NewConnector,
        line: Channel,
        caches: Mapping[int, events.CacheReport],
    ) -> None:
        super().__init__(monitor, scheduler, new)
        self.books.caches.update(caches)
        self._line = line
        self._checksums = Checksums(monitor, self.books)
        self._matches: dict[RequestId, Transit] = {}
        self._summed: Mapping[RequestId, events.DigestOrder] = {}  # in the last step
        self._reading: list[tuple[int, Transit]] = []  # loads with a manifest, and their first step
        self._suspects: set[Sequence] = set()  # that the hooks have been told of
        self.handlers |= {
            events.Match: self._matched,
            events.Allocated: self._allocated,
            events.PoolChanged: self._pool_changed,
            events.Copies: lambda copies: self._checksums.copied(copies, self._ledger.step),
            events.TransfersScheduled: self._scheduled,
            events.TransfersEnded: self._completed,
            events.LoadsFailed: self._failed,
            events.Finished: self._finished,
        }

    def tick(self) -> None:
        running = map(self._ledger.live.get, self._replica.response.escaping)
        suspects = {each for each in running if each and each.bad_from != SOUND}
        if new := suspects - self._suspects:
            mail = [events.Suspect(s.request, s.cause, s.admitted, s.bad_from) for s in new]
            self._line.mail(self._new.scheduler, mail)
        self._suspects = suspects
        if left := self._replica.response.left_in_cache:
            self._line.mail(self._new.scheduler, [events.Spoiled([*left])])
            left.clear()

    def _matched(self, match: events.Match) -> bool:
        """Whether the load must not take place."""
        match.inputs.origin = origin = self._scheduler.origin(match.request, match.inputs.origin)
        load = Transit(0, "load", match.request, origin, match.peer, match.start, match.end)
        load.awaits_peer, load.ordered = match.awaits_peer, match.ordered
        if manifest := match.manifest:
            load.manifest = manifest
            recurrent = any(group.kind == "recurrent" for group in self._ledger.layout.groups)
            advertised = facts.Advertised(load, manifest, match.inputs, recurrent)
            self.response.judge([advertised, *self._paired(load)])
        if load.cause and self._line.is_waited_for:
            return True
        self._matches[match.request] = load
        return False

    def _allocated(self, event: events.Allocated) -> None:
        order = event.order
        if load := self._matches.pop(order.request, None):
            load.serial, load.asynchronous = order.serial, order.asynchronous
            load.start, load.end = event.start, event.end
            load.blocks, load.needed, load.spans = set(order.allowed), order.blocks, order.spans
            self._issue(load)

    def _pool_changed(self, event: events.PoolChanged) -> None:
        if reused := self.books.pool_changed(event.blocks, granted=event.granted):
            self.response.reused(reused)

    def _scheduled(self, event: events.TransfersScheduled) -> None:
        if (step := self._replica.last) is None:
            return
        with self._scheduler.at_gate():
            for load in self.books.loads_of(event.zeroed) if event.zeroed else ():
                needed = {block for blocks in load.needed for block in blocks} & load.blocks
                if not load.failed and (lost := needed.intersection(event.zeroed)):
                    self.response.judge([facts.Zeroed(load, sorted(lost))])
            self._summed = event.summed
            self._begin(step)
        if self._replica.response.escaping:
            self.tick()

    def _first_read(
        self, load: Transit, sequence: Sequence, held: set[BlockId], step: Dispatched
    ) -> None:
        super()._first_read(load, sequence, held, step)
        if load.cause or load.failed:
            return
        if load.manifest:
            self._reading.append((step.step, load))
        if order := self._summed.get(load.request):
            self._checksums.first_read(load, order, held, step.step)

    def _reported(self, reports: list[RankReport], step: Dispatched) -> None:
        for rank, news in ((report.rank, news) for report in reports for news in report.transfers):
            self._hear(rank, news)
            for serial, checksums in news.digests.items():
                self._checksums.hear(rank, serial, checksums)
        while self._reading and self._reading[0][0] <= step.step:
            _, load = self._reading.pop(0)
            if load.manifest and (adapter := load.origin.adapter):
                by_rank = self._ledger.adapters.get(adapter.id, {})
                ours = manifests.adapter_weights(load.manifest.nonce, by_rank)
                fact = facts.Adapted(load, ours, load.manifest.adapter_weights)
                self.response.judge([fact, *self._paired(load)])
        for compared in self._checksums.ended(step.step):
            self.response.judge([compared, *self._paired(compared.transit)])
        self._settle(step)

    def _completed(self, event: events.TransfersEnded) -> None:
        books = self.books
        books.reporters = event.reporters or books.reporters
        self._credit(event.loads, vouched=event.vouched)
        for request in event.sends:
            if send := books.sends.get(request):
                books.credit(send, vouched=event.vouched)
            elif load := books.loads.get(request):  # some connectors end an aborted load so
                books.credit(load, vouched=True)
        self._settle()

    def _ended(self, transit: Transit) -> None:
        if transit.direction == "load" and len(transit.reported) < self._new.ranks:
            self._line.mail(self._new.scheduler, [events.Unreported(transit.serial)])
        super()._ended(transit)

    def _failed(self, event: events.LoadsFailed) -> None:
        live, unclaimed = self._ledger.live, event.invalid
        kept = {live[r]: min(n, live[r].cached) for r, n in event.credits.items() if r in live}
        held = {sequence: self._held(sequence, length) for sequence, length in kept.items()}
        loaded = {sequence: self._held(sequence, sequence.cached) for sequence in kept}
        for sequence in kept:  # of the requests that share a block, one computes it again for all
            unclaimed = unclaimed - (loaded[sequence] - held[sequence])
        sampling = {each for each in self._sampling() if each.request not in event.muted}
        for sequence, length in kept.items():
            if lost := unclaimed & held[sequence]:
                # The engine has already appended this step's tokens to the request.
                self.response.judge([_trusted(sequence, length, lost)], remedy="fail")
            elif sequence in sampling and (lost := event.invalid & loaded[sequence]):
                # The next step was sent before the failure was known.
                self.response.judge([_trusted(sequence, sequence.cached, lost, rewound=True)])
        self._settle()

    def _sampling(self) -> Iterator[Sequence]:
        """Those that a step whose output is still to come samples a token for."""
        for step in self._ledger.in_flight:
            if step.sampled is None:
                rows = zip(step.rows.sequences, step.starts, step.counts, strict=True)
                yield from (each for each, start, count in rows if start + count >= each.known)

    def _finished(self, event: events.Finished) -> None:
        self._matches.pop(event.request, None)
        load = self.books.loads.get(event.request)
        if load and load.credited and load.manifest:
            self.response.abandoned(load)


def _trusted(
    sequence: Sequence, length: int, failed: set[BlockId], rewound: bool = False
) -> facts.Trusted:
    """Of a synchronous load, which the books have forgotten since its first read."""
    load = Transit(0, "load", sequence.request, sequence.origin, "", 0, sequence.cached)
    load.failed, load.read, load.over = failed, True, True
    return facts.Trusted(load, length, failed, rewound)
