"""A thread that shows a rank to its checker and to its peers, even while the rank is stuck."""

import atexit
import contextlib
import multiprocessing.util
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from infersan.catalog import COLLECTIVE_RULES
from infersan.events.collectives import (
    Backlog,
    Declared,
    Gathered,
    Leaving,
    Life,
    Links,
    Misdeclared,
    NewRank,
    Pose,
    Pulse,
    Role,
)
from infersan.events.process import PROCESS, Beat
from infersan.instrument import topology
from infersan.instrument.collectives import stacks
from infersan.instrument.collectives.world import World
from infersan.instrument.recorder import Recorder
from infersan.instrument.topology.links import bare_uuid
from infersan.instrument.watchdog import every
from infersan.settings import Mode
from infersan.trace import journal

_SHUTDOWN = 0.1  # seconds in which a server that is stopping has killed all of its ranks
_LAST_TRIES, _SILENT_TRIES = 4, 4
# A short program may end before its peers' checkers have started, which takes seconds under load.
_EXIT_SECONDS = 3.0
_instances: dict[tuple[int, int], "Collectives"] = {}


def of(recorder: Recorder) -> "Collectives":
    """The one for this process. A forked child gets its own."""
    key = os.getpid(), id(recorder)
    if key not in _instances:
        _instances[key] = Collectives(recorder)
    return _instances[key]


class Collectives:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder.open("rank")
        self.journal = recorder.journal
        self.context = self.journal.context
        self._channel, self._source = recorder.channel, recorder.declare(NewRank())
        self.send = partial(self._channel.send, self._source)
        # An engine's hooks set these.
        self.thread = threading.get_ident()  # that makes the calls
        self.busy = True
        self.excuse = ""  # for keeping its peers waiting, where its stack would not tell
        self.has_loop = False  # its ranks also meet between steps
        self.may_miss_calls: Callable[[], bool] = lambda: False
        self.backlog: Callable[[], Backlog | None] = lambda: None

        self._worlds: list[World] = []
        self._period = min(0.5, max(0.02, recorder.settings.stall_seconds / 8))
        self._pose = Pose(socket.gethostname())
        self._tally, self._still = journal.Tally(0, 0), 0.0
        self._beat(0)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.journal.show(self._pose)
        threading.Thread(target=self._run, name="infersan-collectives", daemon=True).start()
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)  # a forked child's end

    def serve(self, engine: int, worker: int, *, leads_replica: bool) -> None:
        self._channel.declare(self._source, Role(engine, worker, leads_replica))

    def enter(self, store: Any, name: str, rank: int, size: int) -> World:
        """Joins the ranks that share `store`. Waits for none of them."""
        world = World(self.journal, store, name, rank, size)
        self._worlds = [*self._worlds, world]
        return world

    def leave(self, world: World, life: Life = "exited") -> None:
        """Has the checker take a last look. Once it has left every world, this rank is `life` to
        its peers."""
        with self._lock:
            if world not in self._worlds or os.getpid() != self._pid:
                return
            self._worlds = [other for other in self._worlds if other is not world]
            failed = stacks.raised_in_collective(
                sys.exc_info()[2] or getattr(sys, "last_traceback", None)
            )
            if not self._worlds and self.journal.life == "running":
                self.journal.beat(life)
            try:
                if self.journal.life != "retired":
                    self._last_look(world, life, failed and life == "exited")
            finally:
                world.close()
        self.recorder.flush()

    def on_device(self, uuid: str) -> None:
        self._pose.device = bare_uuid(uuid)

        def read() -> None:
            if known := topology.live():
                phrases = [(a, b, known.link(a, b)) for a in known.uuids for b in known.uuids]
                self._channel.declare(self._source, Links(phrases))

        # Now, because nvidia-smi may itself hang once a GPU has.
        threading.Thread(target=read, name="infersan-topology", daemon=True).start()

    def declared(self, fact: Declared, world: World) -> None:
        """Sent at once: the call that follows may crash."""
        identifier = f"{world.name}-declared-{world.rank}-{world.written}"
        self.send(Misdeclared(fact, world.rank, self.context.step, identifier))
        if self.recorder.settings.mode is Mode.STRICT:
            self.recorder.sync()

    def stop(self, life: Life) -> None:
        if self.journal.life == "running":
            self.journal.beat(life)
        for world in self._worlds:
            self.leave(world, life)

    def retire(self, where: str, error: Exception) -> None:
        """A record with a call missing would make a healthy rank look guilty."""
        if self.journal.life != "retired":
            self.journal.beat("retired")
            self.recorder.broke(where, error, COLLECTIVE_RULES)

    def _at_exit(self) -> None:
        try:
            if os.getpid() == self._pid:
                self.stop("exited")
        except Exception as error:
            self.retire("the last look at collectives", error)

    def _beat(self, mark: int | None, busy: bool = False) -> None:
        self._channel.send(PROCESS, Beat(None, mark, busy))

    def _run(self) -> None:
        for elapsed in every(self._period, threading.Event()):
            try:
                with self._lock:
                    self._poll(elapsed)
            except Exception as error:
                self.retire("the watchdog of collectives", error)
                self._beat(None)
                for world in self._worlds:  # or other hosts would take the silence for death
                    with contextlib.suppress(Exception):
                        world.exchange(1.0, is_last=True)
                return

    def _poll(self, elapsed: float) -> None:
        worlds, pose = self._worlds, self._pose
        before, self._tally = self._tally, journal.tally(self.journal.read, self.has_loop)
        queued, pose.backlog = pose.backlog, self.backlog()
        has_woken = self.busy and not (pose.busy or pose.is_held)  # until now it was idle
        is_still = self._tally == before and pose.backlog == queued and not has_woken
        self._still = self._still + elapsed if is_still else 0.0
        is_working = self._tally.work != before.work
        pose.step, pose.busy = self.context.step, self.busy
        seen = ([], False, "") if is_working else stacks.sample_stack(self.thread)
        pose.stack, pose.inside, excuse = seen
        pose.excuse = excuse or self.excuse
        self.journal.show(pose)
        is_held_up = self._still > 0 or any(world.errand.is_still for world in worlds)
        self._beat(self._tally.work, self.busy or (self.has_loop and is_held_up))
        self.journal.beat()
        for world in worlds:
            self._exchange(world, self._period / 2)
        memberships = [world.membership() for world in worlds]
        flags = self.has_loop, self.may_miss_calls()
        self.send(Pulse(elapsed, self._still, *self._tally, *flags, memberships))

    def _exchange(self, world: World, patience: float, *, is_last: bool = False) -> None:
        for errand in self._channel.take(self._source):
            for each in (world, *self._worlds):
                if each.name == errand.world:
                    each.errand = errand
        world.exchange(patience, is_last=is_last)
        for fingerprints in world.fingerprints():
            self.send(Gathered(fingerprints, world.name))

    def _last_look(self, world: World, life: Life, failed: bool) -> None:
        def look(patience: float, *, is_final: bool = False) -> bool:
            """Returns whether some call has yet to be compared."""
            self.journal.beat()
            self._exchange(world, patience, is_last=True)
            flags = self.has_loop, self.may_miss_calls()
            leaving = Leaving(world.membership(), *flags, failed, is_final)
            return self.recorder.ask(self._source, leaving) is True

        for _ in range(_LAST_TRIES):  # its peers are leaving at the same moment
            if not ((is_open := look(1.0)) or world.has_open_fingerprints()):
                break
            time.sleep(0.1)
        deadline = time.monotonic() + _EXIT_SECONDS
        while is_open and life == "exited" and time.monotonic() < deadline:
            time.sleep(0.1)
            is_open = look(0.1)
        if failed:
            time.sleep(_SHUTDOWN if self.has_loop else 0)  # in a loop, any end is in a call
            for _ in range(_SILENT_TRIES):  # until a heartbeat can be missed
                look(0.1)
                time.sleep(0.5 if world.errand.remote else 0)
            look(0.1, is_final=True)
