"""Which transfers are under way, which blocks they touch, and which ranks have finished them."""

from collections.abc import Iterable, Iterator

from infersan.events import BlockId, RequestId
from infersan.events.transfers import CacheReport, TransferReport
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transit import Credited, Fact, Landed, Reused, Transit


class TransferState:
    """A transfer is over when enough distinct ranks say so and none still has a handle open.

    Where some rank's hooks cannot be heard, the scheduler's own word stands in for that.
    """

    def __init__(self, ledger: Ledger, ranks: int, reporters: int) -> None:
        self.caches: dict[int, CacheReport] = {}
        self.reporters = reporters  # how many ranks the connector has report each transfer
        self.loads: dict[RequestId, Transit] = {}  # until their first read
        self.sends: dict[RequestId, Transit] = {}
        self.open: dict[int, Transit] = {}  # not over, by serial, oldest first
        self.ended: list[Transit] = []  # for the monitor to take
        self._ledger = ledger
        self._ranks = ranks
        self._sent_early: dict[RequestId, set[int]] = {}  # a peer may be done before its request is
        self._heard: dict[int, int] = {}  # the number of each rank's last news
        # Several sends may share a cached prefix. A load's blocks stay here until they are read.
        self._users: dict[BlockId, list[Transit]] = {}

    @property
    def hears_all(self) -> bool:
        return len(self.caches) == self._ranks

    def issue(self, transit: Transit) -> Iterator[Fact]:
        known = self.loads if transit.direction == "load" else self.sends
        if earlier := known.get(transit.request):
            self.forget(earlier)
        known[transit.request] = transit
        transit.over = not transit.asynchronous
        if transit.asynchronous:
            self.open[transit.serial] = transit
            for block in transit.blocks:
                self._users.setdefault(block, []).append(transit)
            if transit.direction == "load":
                yield from () if transit.ordered else self._still_written(transit)
            elif early := self._sent_early.pop(transit.request, None):
                transit.reported = early
                self._review(transit)

    def hear(self, rank: int, news: TransferReport) -> Iterator[Landed]:
        if news.number:
            if news.number <= self._heard.get(rank, 0):
                return
            self._heard[rank] = news.number
        if news.cache:
            self.caches[rank] = news.cache
        if news.retired:
            self.caches.pop(rank, None)
        for block in news.invalid:
            for user in self._users.get(block, ()):
                user.failed.add(block)
        for completion in news.completions:
            if transit := self.open.get(completion.serial):
                transit.reported.add(rank)
                if completion.failed:
                    transit.failed |= transit.blocks
                if completion.wire and "open" in completion.wire.handles:
                    transit.moving.add(rank)
                self._review(transit)
                yield Landed(transit, rank, completion)
        for serial in news.settled:
            if transit := self.open.get(serial):
                transit.moving.discard(rank)
                self._review(transit)
        for request in news.sent:
            if transit := self.sends.get(request):
                transit.reported.add(rank)
                self._review(transit)
            elif request in (live := self._ledger.live):
                self._sent_early = {r: ranks for r, ranks in self._sent_early.items() if r in live}
                self._sent_early.setdefault(request, set()).add(rank)

    def credit(self, transit: Transit, *, vouched: bool) -> Credited:
        """`vouched`: the scheduler's half of the connector says so, on evidence of its own."""
        transit.credited = True
        if (vouched or not self.hears_all) and not transit.moving:
            self._end(transit)
        return Credited(transit, self.absent(transit), told=True)

    def absent(self, transit: Transit) -> list[int]:
        if transit.over or not self.hears_all or self._has_quorum(transit):
            return []
        return sorted(self.caches.keys() - transit.reported)

    def pool_changed(self, blocks: Iterable[BlockId], *, granted: bool) -> list[Reused]:
        concerned: dict[Transit, list[BlockId]] = {}
        for block in self._users.keys() & blocks:
            for user in self._users[block]:
                concerned.setdefault(user, []).append(block)
        facts = []
        for transit, its in concerned.items():
            if not transit.over:
                facts.append(Reused(transit, "granted" if granted else "freed", sorted(its)))
            else:
                self._let_go(transit, its)
                transit.blocks.difference_update(its)
                transit.failed.difference_update(its)
                if not transit.blocks:
                    self.forget(transit)
        return facts

    def loads_of(self, blocks: Iterable[BlockId]) -> set[Transit]:
        users = (user for block in self._users.keys() & blocks for user in self._users[block])
        return {user for user in users if self.loads.get(user.request) is user}

    def overlaps(self, load: Transit) -> Iterator[Reused]:
        for other in {user for block in load.blocks for user in self._users.get(block, ())}:
            if other is not load and other.direction == "load" and not other.over:
                yield Reused(load, "loaded", sorted(load.blocks & other.blocks), [other.name])

    def forget(self, transit: Transit) -> None:
        """Its request has no more use for it. It keeps its blocks until it is over."""
        for known in (self.loads, self.sends):
            if known.get(transit.request) is transit:
                del known[transit.request]
        if transit.over:
            self._let_go(transit, transit.blocks)

    def _has_quorum(self, transit: Transit) -> bool:
        return len(transit.reported) >= min(self.reporters, self._ranks)

    def _review(self, transit: Transit) -> None:
        if self._has_quorum(transit) and not transit.moving:
            self._end(transit)

    def _end(self, transit: Transit) -> None:
        if self.open.pop(transit.serial, None):
            transit.over = True
            self.ended.append(transit)
            if self.loads.get(transit.request) is not transit:
                self.forget(transit)

    def _let_go(self, transit: Transit, blocks: Iterable[BlockId]) -> None:
        for block in blocks:
            users = self._users.get(block)
            if users and transit in users:
                users.remove(transit)
                if not users:
                    del self._users[block]

    def _still_written(self, load: Transit) -> Iterator[Reused]:
        """A step that was scheduled past its request's end writes blocks that are free by now."""
        ledger = self._ledger
        writers = ledger.blocks.writers_of(load.blocks) if ledger.in_flight else set()
        for step in ledger.in_flight if any(not writer.sealed for writer in writers) else ():
            if step.sampled is not None:  # a load may start as the engine takes this step's output
                continue
            for row in zip(step.rows.sequences, step.starts, step.counts, strict=True):
                if row[0] in writers and (both := load.blocks & self._written(*row)):
                    yield Reused(load, "written", sorted(both), [row[0].name])

    def _written(self, sequence: Sequence, start: int, count: int) -> set[BlockId]:
        return {
            block
            for g, group in self._ledger.blocks.groups
            for block in sequence.tables[g][
                start // group.block_size : (start + count - 1) // group.block_size + 1
            ]
        }
