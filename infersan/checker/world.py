"""A rank's peers, as its checker sees them: through their memory on this host, and on other hosts
by what the rank has fetched from torch's store."""

import math
import time
from collections.abc import Iterable

from infersan.events.calls import Trail
from infersan.events.collectives import Group, Life, Membership, Posted, RankView, Survey
from infersan.trace import journal
from infersan.trace.neighbours import Neighbour

_SILENCE = 1.5  # seconds without a heartbeat
_LONGEST_STEP = 1.0  # seconds that the clock moves between two looks


class World:
    def __init__(self, read: journal.Read, membership: Membership) -> None:
        self.name, self.rank, self.size = membership.world, membership.rank, membership.size
        self.is_file, self.is_cut_off = membership.is_file, False
        self.local: dict[int, Neighbour] = {}
        self._read = read
        self._asked: dict[int, float] = {}  # when each rank first was
        self._posted: dict[int, Posted] = {}
        self._compared: dict[Group, int] = {}  # our own last call when it was last up to date
        self._beats: dict[int, tuple[int, float]] = {}  # each rank's last, and when it was seen
        self._clock, self._turned = 0.0, time.monotonic()

    @property
    def remote(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.local and rank != self.rank]

    def hear(self, membership: Membership) -> None:
        self.is_cut_off = membership.is_cut_off
        self._posted |= membership.news
        # A peer that was paused with this rank has had no chance to beat.
        before, self._turned = self._turned, time.monotonic()
        self._clock += min(self._turned - before, _LONGEST_STEP)
        for rank in membership.asked:
            self._asked.setdefault(rank, self._clock)

    def meet(self, neighbours: Iterable[Neighbour]) -> None:
        for neighbour in neighbours:
            for listing in neighbour.listings:
                if listing.world == self.name and listing.rank != self.rank:
                    self.local[listing.rank] = neighbour

    def views(
        self, ranks: Iterable[int], most: int, *, only_local: bool = False
    ) -> dict[int, RankView]:
        # More of our own: a view from another host is older.
        views = {self.rank: journal.view(self._read, self.name, 4 * most)}
        for rank in ranks:
            if neighbour := self.local.get(rank):
                views[rank] = neighbour.view(self.name, most)
                self._listen(rank, journal.status(neighbour.read)[0], views[rank], "frozen")
            elif not only_local and (posted := self._posted.get(rank)):
                trails = {group: Trail(data) for group, data in posted.trails}
                views[rank] = RankView(posted.life, posted.pose, trails)
                if not self.is_file:
                    self._listen(rank, posted.beat, views[rank], "silent")
        return views

    def uncompared(self) -> list[Group]:
        """The groups with new calls."""
        trails = journal.view(self._read, self.name, 1).trails.items()
        return [g for g, its in trails if g.kind != "pair" and its.head != self._compared.get(g, 0)]

    def partners(self, group: Group) -> tuple[int, ...]:
        """A group's first rank compares itself with all, and any other with the first."""
        return group.members if group.members[0] == self.rank else group.members[:1]

    def is_ready(self, group: Group, *, may_wait: bool) -> bool:
        """Without a rank that has yet to be asked, or to answer, the majority could not be told."""
        due = self._clock - _SILENCE * may_wait
        unheard = {*self.partners(group)} - {self.rank, *self.local, *self._posted}
        return all(self._asked.get(rank, math.inf) <= due for rank in unheard)

    def compared(self, survey: Survey) -> None:
        for group in survey.groups:
            views = [survey.views.get(rank) for rank in self.partners(group)]
            head = survey.views[self.rank].trail(group).head
            if all(view and view.trail(group).head >= head for view in views):
                self._compared[group] = head

    def _listen(self, rank: int, beat: int, view: RankView, stopped: Life) -> None:
        if rank not in self._beats or self._beats[rank][0] != beat:
            self._beats[rank] = beat, self._clock
        view.quiet = self._clock - self._beats[rank][1]
        if view.life == "running" and view.quiet > _SILENCE:
            view.life = stopped
