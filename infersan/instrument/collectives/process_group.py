"""One rank's place among the ranks that share a store: its lanes, and what it is to compare."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from infersan.events.collectives import Fingerprint, Fingerprints, Group, RankView, Survey
from infersan.instrument.collectives import loop
from infersan.instrument.collectives.peers import Peers
from infersan.trace import journal as journals
from infersan.trace.journal import Journal, Lane
from infersan.trace.neighbours import Neighbours

_FINGERPRINTS_KEPT = 64
_Posted = list[tuple[Fingerprint, list[int]]]


class World:
    def __init__(
        self,
        journal: Journal,
        neighbours: Neighbours,
        store: Any,
        name: str,
        rank: int,
        size: int,
        period: float,
    ) -> None:
        # A connection of our own, so that we never hold up the host's use of the store.
        store = store.clone() if hasattr(store, "clone") else store
        self.name = agree(store, f"world/{name}", os.urandom(4).hex())
        self.rank, self.size = rank, size
        self.peers = Peers(self.name, rank, size, store, neighbours, period)
        self.has_loop = False  # its ranks also meet between steps
        self._journal = journal
        self._lanes: dict[Group, Lane] = {}
        self._compared: dict[Group, int] = {}  # our own entries when it was last up to date
        self._judges_all = False
        self._fingerprints: deque[tuple[Fingerprint, list[int]]] = deque(maxlen=_FINGERPRINTS_KEPT)
        self._fetched: dict[int, _Posted] = {}
        self._seen: deque[str] = deque(maxlen=4 * _FINGERPRINTS_KEPT)
        self._posted = ""
        journal.enrol(self.name, rank)
        if journal.life == "exited":  # from an earlier world
            journal.beat("running")

    def lane(self, group: Group, *, lockstep: bool = False) -> Lane:
        if group not in self._lanes:
            lane = self._journal.lane(self.name, self.rank, group, lockstep=lockstep)
            self._lanes = {**self._lanes, group: lane}  # the watchdog may be going through it
        return self._lanes[group]

    @property
    def progress(self) -> int:
        return sum(lane.written for lane in self._lanes.values())

    @property
    def work(self) -> int:
        """Its progress, less what an idle loop makes too."""
        lanes = self._lanes.items()
        return sum(its.written for g, its in lanes if not self.has_loop or loop.is_of_steps(g))

    def is_owed_a_call(self) -> bool:
        """Whether a rank of this host has yet to make a step's call that this one has made."""
        views = self.views(range(self.size), 1, only_local=True)
        return any(rank == self.rank for rank, _ in loop.owed(views))

    def judged(self, *, leads: bool) -> list[Group]:
        """The groups with new calls: those in which this rank comes first, or else the others."""
        return [
            group
            for group, lane in self._lanes.items()
            if group.kind != "pair"
            and lane.written != self._compared.get(group, 0)
            and leads
            == (group.members[0] == self.rank or (group.kind == "collective" and self._judges_all))
        ]

    def judge_all(self) -> None:
        self._judges_all = True

    def compared(self, survey: Survey) -> None:
        for group in survey.groups:
            leads = group.members[0] == self.rank
            views = [survey.views.get(rank) for rank in group.members[: None if leads else 1]]
            head = survey.views[self.rank].trail(group).head
            if all(view and view.trail(group).head >= head for view in views):
                lane = self._lanes[group]
                self._compared[group] = lane.written if lane.count == head else -1

    def views(
        self, ranks: Iterable[int], most: int, *, only_local: bool = False
    ) -> dict[int, RankView]:
        # More of our own: a view from another host is older.
        return {
            self.rank: self._view(4 * most),
            **self.peers.views(ranks, most, only_local=only_local),
        }

    def exchange(
        self, beat: int, wanted: Collection[int], wait: float, is_still: bool = True
    ) -> None:
        swap = self._swap_fingerprints if self.has_open_fingerprints() else None
        self.peers.exchange(self._view, beat, wanted, swap, wait, is_still)

    def add_fingerprint(self, fingerprint: Fingerprint, members: Iterable[int]) -> None:
        """A fingerprint derives from users' data, so it goes through the store and into no file."""
        fingerprint.result = fingerprint.result.tolist()
        self._fingerprints.append((fingerprint, list(members)))

    def fingerprints(self) -> Iterator[Fingerprints]:
        """Of the calls that this rank compares, once every member's is here."""
        if not self._fetched:
            return
        theirs = {
            (r, its.key): its for r, posted in list(self._fetched.items()) for its, _ in posted
        }
        for own, members in list(self._fingerprints):
            found = {r: own if r == self.rank else theirs.get((r, own.key)) for r in members}
            if members[0] == self.rank and own.key not in self._seen and all(found.values()):
                self._seen.append(own.key)
                yield Fingerprints({r: [_as_array(its)] for r, its in found.items() if its}, [])

    def _view(self, most: int) -> RankView:
        return journals.view(self._journal.read, self.name, most)

    def has_open_fingerprints(self) -> bool:
        kept = list(self._fingerprints)
        unseen = (members[0] == self.rank and its.key not in self._seen for its, members in kept)
        return bool(kept) and (kept[-1][0].key != self._posted or any(unseen))

    def _swap_fingerprints(self) -> None:
        kept = list(self._fingerprints)
        self.peers.post("fingerprints", msgspec.msgpack.encode(kept))
        self._posted = kept[-1][0].key
        wanted = {rank for _, members in kept if members[0] == self.rank for rank in members[1:]}
        for rank, data in self.peers.fetch("fingerprints", wanted).items():
            self._fetched[rank] = msgspec.msgpack.decode(data, type=_Posted)


def agree(store: Any, key: str, proposal: str) -> str:
    """What the first rank to ask proposed."""
    return str(store.compare_set(f"infersan/{key}", "", proposal).decode())


def _as_array(fingerprint: Fingerprint) -> Fingerprint:
    return msgspec.structs.replace(fingerprint, result=np.array(fingerprint.result, np.float32))
