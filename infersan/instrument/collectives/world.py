"""One rank among those that share a store: its lanes, and what it swaps with other hosts."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from infersan.events.channel import decode, encode
from infersan.events.collectives import (
    Errand,
    Fingerprint,
    Fingerprints,
    Group,
    Life,
    Membership,
    Pose,
    Posted,
)
from infersan.instrument.collectives.store import StoreThread, agree, own_connection
from infersan.trace import journal as journals
from infersan.trace.journal import Journal, Lane

_SENT_CALLS = 512
_FINGERPRINTS_KEPT = 64
_Fingerprints = list[tuple[Fingerprint, list[int]]]  # each with the ranks that should share it
_View = tuple[Pose, list[tuple[Group, bytes]]]


class World:
    def __init__(self, journal: Journal, store: Any, name: str, rank: int, size: int) -> None:
        self._store = inner = own_connection(store)
        self.name = agree(self._store, f"world/{name}", os.urandom(4).hex())
        self.rank, self.size = rank, size
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        # Such a store never forgets a value, so it gets none that keep coming.
        self.is_file = type(inner).__name__ == "FileStore"
        # Until the checker has found some of the others on this host.
        self.errand = Errand(self.name, [r for r in range(size) if r != rank], [], False)
        self._journal = journal
        self._lanes: dict[Group, Lane] = {}
        self._thread: StoreThread | None = None
        self._posts, self._wanted = False, self.errand.wanted
        self._posted: tuple[bytes, Life] | None = None
        self._news: dict[int, Posted] = {}
        self._fingerprints: deque[tuple[Fingerprint, list[int]]] = deque(maxlen=_FINGERPRINTS_KEPT)
        self._fetched: dict[int, _Fingerprints] = {}
        self._seen: deque[str] = deque(maxlen=4 * _FINGERPRINTS_KEPT)
        self._last_posted = ""
        journal.enrol(self.name, rank)
        if journal.life == "exited":  # from an earlier world
            journal.beat("running")

    def lane(self, group: Group, *, lockstep: bool = False) -> Lane:
        if group not in self._lanes:
            self._lanes[group] = self._journal.lane(self.name, self.rank, group, lockstep=lockstep)
        return self._lanes[group]

    @property
    def written(self) -> int:
        return sum(lane.written for lane in [*self._lanes.values()])

    def membership(self) -> Membership:
        """With what has been fetched since the last time."""
        news = {rank: self._news.pop(rank) for rank in [*self._news]}
        is_cut_off = bool(self._thread and self._thread.is_cut_off)
        place = self.name, self.rank, self.size
        return Membership(*place, self.is_file, is_cut_off, self._wanted, news)

    def exchange(self, patience: float, *, is_last: bool = False) -> None:
        """Posts this rank's view if another host needs it, and fetches what its checker wants."""
        errand = self.errand
        self._posts = bool(errand.remote) and (is_last or errand.is_still or not self.is_file)
        self._wanted = errand.remote if is_last else errand.wanted
        if self._posts or self.has_open_fingerprints():
            self._thread = self._thread or StoreThread(self._swap)
            self._thread.run(patience)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        self._store = None

    def add_fingerprint(self, fingerprint: Fingerprint, members: Iterable[int]) -> None:
        """A fingerprint derives from users' data, so it goes through the store and into no file."""
        self._fingerprints.append((fingerprint, list(members)))

    def fingerprints(self) -> Iterator[Fingerprints]:
        """Of the calls that this rank compares, once every member's is here."""
        fetched = list(self._fetched.items())
        theirs = {(rank, its.key): its for rank, posted in fetched for its, _ in posted}
        for own, members in self._open_fingerprints():
            found = {r: own if r == self.rank else theirs.get((r, own.key)) for r in members}
            if all(found.values()):
                self._seen.append(own.key)
                yield Fingerprints({rank: [its] for rank, its in found.items() if its}, [])

    def has_open_fingerprints(self) -> bool:
        is_unposted = self._fingerprints and self._fingerprints[-1][0].key != self._last_posted
        return bool(is_unposted or self._open_fingerprints())

    def _open_fingerprints(self) -> _Fingerprints:
        led = (each for each in list(self._fingerprints) if each[1][0] == self.rank)
        return [(own, members) for own, members in led if own.key not in self._seen]

    def _swap(self) -> None:
        if self._posts:
            self._swap_views()
        if self.has_open_fingerprints():
            kept = list(self._fingerprints)
            self._post("fingerprints", encode(kept))
            self._last_posted = kept[-1][0].key
            wanted = {rank for _, members in self._open_fingerprints() for rank in members[1:]}
            self._fetched |= self._fetch("fingerprints", wanted, _Fingerprints)

    def _swap_views(self) -> None:
        read = self._journal.read
        own = journals.view(read, self.name, _SENT_CALLS)
        posted = encode((own.pose, [(group, trail.data) for group, trail in own.trails.items()]))
        if has_changed := (posted, own.life) != self._posted:
            self._post("view", posted)
            self._posted = posted, own.life
        if has_changed or not self.is_file:
            self._post("beat", encode(journals.status(read)))
        beats = self._fetch("beat", self._wanted, tuple[int, Life])
        for rank, view in self._fetch("view", beats, _View).items():
            self._news[rank] = Posted(*beats[rank], *view)

    def _post(self, what: str, value: bytes) -> None:
        self._store.set(f"infersan/{self.name}/{what}/{self.rank}", value)

    def _fetch(self, what: str, ranks: Iterable[int], kind: Any) -> dict[int, Any]:
        store, keys = self._store, {rank: f"infersan/{self.name}/{what}/{rank}" for rank in ranks}
        return {r: decode(store.get(key), kind) for r, key in keys.items() if store.check([key])}
