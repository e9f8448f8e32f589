"""Shows a rank its peers: through their memory on this host, and a store on others."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec

from infersan.events.calls import Trail
from infersan.events.collectives import Group, Life, Pose, RankView
from infersan.trace import journal
from infersan.trace.neighbours import Neighbour, Neighbours
from infersan.trace.pauses import PAUSES

_SENT_CALLS = 512
_SCAN_SECONDS = 0.5
_RETRY_SECONDS = 30
_SILENCE = 1.5  # seconds without a heartbeat


class _Posted(msgspec.Struct, array_like=True):
    pose: Pose
    trails: list[tuple[Group, bytes]]


class Heartbeat:
    """Tells a heartbeat that has stopped, by our own clock."""

    def __init__(self, period: float) -> None:
        self._patience = max(_SILENCE, 3 * period)
        self._seen: dict[object, tuple[object, float]] = {}
        PAUSES.follow()  # a peer that was paused with us has had no chance to beat

    def take(self, who: object, beat: object, view: RankView, stopped: Life) -> None:
        now = PAUSES.clock()
        if who not in self._seen or self._seen[who][0] != beat:
            self._seen[who] = beat, now
        view.quiet = now - self._seen[who][1]
        if view.life == "running" and view.quiet > self._patience:
            view.life = stopped


class Peers:
    """The other ranks of one world.

    A store may block for minutes when its host is lost, so a thread of its own talks to it.
    """

    def __init__(
        self, world: str, rank: int, size: int, store: Any, neighbours: Neighbours, period: float
    ) -> None:
        self._world, self._rank, self._size = world, rank, size
        self._store = inner = store
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        # Such a store never forgets a value, so it gets none that keep coming.
        self.is_file = type(inner).__name__ == "FileStore"
        self.is_cut_off = False
        self._neighbours = neighbours
        self._heartbeat = Heartbeat(period)
        self._local: dict[int, Neighbour] = {}
        self._scans = 0
        self._remote: dict[int, tuple[int, Life, RankView]] = {}
        self._errand: Callable[[], None] | None = None
        self._wake, self._done = threading.Event(), threading.Event()
        self._courier: threading.Thread | None = None
        self._posted: tuple[bytes, Life] | None = None
        self._closed = False

    @property
    def local(self) -> Collection[int]:
        return self._local.keys()

    def exchange(
        self,
        own: Callable[[int], RankView],
        beat: int,
        wanted: Collection[int],
        also: Callable[[], None] | None,
        wait: float,
        is_still: bool,
    ) -> None:
        """Posts this rank's view if anyone needs it, fetches those of `wanted`, and runs `also`."""
        self._discover(now=wait >= 1)
        remote = [rank for rank in wanted if rank not in self._local and rank != self._rank]
        # Ranks on one host open their traces at about the same time, and then need no store.
        posts = len(self._local) < self._size - 1 and (self._scans > 2 or not self.is_file)
        posts &= is_still or not self.is_file
        if self._closed or not (posts or also):
            return
        view = own(_SENT_CALLS) if posts else None

        def errand() -> None:
            if view:
                self._call(view, beat, remote)
            if also:
                also()

        self._errand = errand
        if self._courier is None:
            self._courier = threading.Thread(target=self._run, name="infersan-store", daemon=True)
            self._courier.start()
        self._done.clear()
        self._wake.set()
        self._done.wait(wait)

    def views(self, wanted: Iterable[int], most: int, *, only_local: bool) -> dict[int, RankView]:
        views = {}
        for rank in wanted:
            if neighbour := self._local.get(rank):
                views[rank] = neighbour.view(self._world, most)
                self._heartbeat.take(rank, journal.status(neighbour.read)[0], views[rank], "frozen")
            elif not only_local and (known := self._remote.get(rank)):
                beat, life, its = known
                views[rank] = RankView(life, its.pose, its.trails)
                if not self.is_file:
                    self._heartbeat.take(rank, beat, views[rank], "silent")
        return views

    def close(self) -> None:
        """A thread that is inside torch when the interpreter ends can abort the process."""
        self._closed = True
        self._wake.set()
        if self._courier:
            self._courier.join(1)
        self._store = None

    def post(self, key: str, value: bytes) -> None:
        """Only within an errand."""
        self._store.set(self._key(key, self._rank), value)

    def fetch(self, key: str, ranks: Iterable[int]) -> dict[int, bytes]:
        store = self._store
        there = [rank for rank in ranks if store.check([self._key(key, rank)])]
        return {rank: store.get(self._key(key, rank)) for rank in there}

    def _key(self, what: str, rank: int) -> str:
        return f"infersan/{self._world}/{what}/{rank}"

    def _discover(self, *, now: bool) -> None:
        self._scans += 1
        if len(self._local) < self._size - 1 and (now or self._scans < 20 or self._scans % 8 == 0):
            for neighbour in self._neighbours.scan(_SCAN_SECONDS):
                for listing in neighbour.listings:
                    if listing.world == self._world and listing.rank != self._rank:
                        self._local[listing.rank] = neighbour

    def _run(self) -> None:
        while self._wake.wait() and not self._closed:
            self._wake.clear()
            try:
                if errand := self._errand:
                    errand()
                self.is_cut_off = False
            except Exception:
                # The store's host is gone. Its ranks fall silent, which is all that can be known.
                self.is_cut_off = True
            self._done.set()
            for _ in range(_RETRY_SECONDS * 10 if self.is_cut_off else 0):  # torch logs each try
                time.sleep(0 if self._closed else 0.1)
        self._errand = None

    def _call(self, own: RankView, beat: int, remote: list[int]) -> None:
        trails = [(group, trail.data) for group, trail in own.trails.items()]
        posted = msgspec.msgpack.encode(_Posted(own.pose, trails))
        if has_changed := (posted, own.life) != self._posted:
            self.post("view", posted)
            self._posted = posted, own.life
        if has_changed or not self.is_file:
            self.post("beat", msgspec.msgpack.encode((beat, own.life)))
        beats = self.fetch("beat", remote)
        for rank, data in self.fetch("view", beats).items():
            its = msgspec.msgpack.decode(data, type=_Posted)
            number, life = msgspec.msgpack.decode(beats[rank], type=tuple[int, Life])
            trails_of = {group: Trail(data) for group, data in its.trails}
            self._remote[rank] = number, life, RankView(life, its.pose, trails_of)
