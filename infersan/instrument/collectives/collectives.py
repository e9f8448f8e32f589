"""A thread that compares a rank's collectives with its peers', even while the rank is stuck."""

import atexit
import contextlib
import multiprocessing.util
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.checker.rules import Rules
from infersan.events import Finding
from infersan.events.collectives import Declared, Life, Pose, RankView, Standstill, Survey
from infersan.events.process import PROCESS, Beat, Found
from infersan.instrument import topology
from infersan.instrument.collectives import loop, stacks
from infersan.instrument.collectives.process_group import World
from infersan.instrument.recorder import Recorder
from infersan.invariants.collective.stall import waits
from infersan.settings import Mode
from infersan.trace.neighbours import Neighbours

_FULL, _GLANCE = 1024, 4  # calls read from each lane
_HEAD_START = 1.0  # seconds that a host's first waiting rank has to report before the others do
_SHUTDOWN = 0.1  # seconds in which a server that is stopping has killed all of its ranks
_LAST_TRIES, _SILENT_TRIES = 3, 4
_instances: dict[tuple[int, int], "Collectives"] = {}


def of(recorder: Recorder) -> "Collectives":
    """The one for this process. A forked child gets its own."""
    key = os.getpid(), id(recorder)
    if key not in _instances:
        _instances[key] = Collectives(recorder)
    return _instances[key]


class Collectives:
    def __init__(self, recorder: Recorder) -> None:
        writer = recorder.open("rank")
        self.recorder = recorder
        self.journal = writer.journal
        self.context = self.journal.context
        self.rules = Rules(
            recorder, writer, [rule for rule in RULES if rule not in COLLECTIVE_RULES]
        )
        # An engine's hooks set these.
        self.thread = threading.get_ident()  # that makes the calls
        self.busy = True
        self.excuse = ""  # for keeping its peers waiting, where its stack would not tell
        self.engine = 0
        self.leads_replica = True
        self.may_miss_calls: Callable[[], bool] = lambda: False
        self.worker = PROCESS  # the source of its worker's events, if it has a scheduler to tell

        self._worlds: list[World] = []
        self._neighbours = Neighbours(
            recorder.settings.directory / recorder.run, socket.gethostname()
        )
        self._limit = recorder.settings.stall_seconds
        self._period = min(0.5, max(0.02, self._limit / 8))
        self._pose = Pose(socket.gethostname())
        self._topology: topology.Topology | None = None
        self._progress, self._work, self._waited, self._is_settled = 0, 0, 0.0, False
        self._counts, self._watched = writer.counts, None
        if "collective.stall" in self.rules.names:
            self._watched = writer.counter("checks/collective.stall")
        self._beat(0)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.journal.show(self._pose)
        threading.Thread(target=self._run, name="infersan-collectives", daemon=True).start()
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)  # a forked child's end

    def enter(self, store: Any, name: str, rank: int, size: int) -> World:
        """Joins the ranks that share `store`. Waits for none of them."""
        world = World(self.journal, self._neighbours, store, name, rank, size, self._period)
        self._worlds = [*self._worlds, world]
        return world

    def leave(self, world: World, life: Life = "exited") -> None:
        """Takes a last look. Once it has left every world, this rank is `life` to its peers."""
        with self._lock:
            if world not in self._worlds or os.getpid() != self._pid:
                return
            self._count_watched()
            self._worlds = [other for other in self._worlds if other is not world]
            failed = stacks.raised_in_collective(
                sys.exc_info()[2] or getattr(sys, "last_traceback", None)
            )
            if not self._worlds and self.journal.life == "running":
                self.journal.beat(life)
            try:
                if self.journal.life != "retired":
                    self._last_look(world, failed and life == "exited")
            finally:
                world.peers.close()
        self.recorder.flush()

    def on_device(self, uuid: str) -> None:
        self._pose.device = uuid

        def read() -> None:
            self._topology = topology.live()

        # Now, because nvidia-smi may itself hang once a GPU has.
        threading.Thread(target=read, name="infersan-topology", daemon=True).start()

    def declared(self, fact: Declared, world: World) -> None:
        """Judged at once, on the calling thread: the call that follows may crash."""
        for finding in self.rules.check(fact):
            finding.ranks, finding.step = [world.rank], self.context.step
            finding.identifier = f"{world.name}-declared-{world.rank}-{world.progress}"
            self.found(finding)

    def found(self, finding: Finding, *, may_repeat: bool = False) -> None:
        """For what no other process can come to."""
        finding.recorded = True
        self._tell(
            Found(finding, self.engine, "for new requests" if may_repeat else "always", True)
        )
        if self.recorder.settings.mode is Mode.STRICT:
            self.recorder.sync()

    def _tell(self, found: Found) -> None:
        self.recorder.channel.send(self.worker, found)

    def _beat(self, mark: int | None, busy: bool = False) -> None:
        self.recorder.channel.send(PROCESS, Beat(None, mark, busy))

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

    def _run(self) -> None:
        before = time.monotonic()
        while True:
            time.sleep(self._period)
            now = time.monotonic()
            # A process that was suspended, this thread with it, has not waited all that time.
            elapsed, before = min(now - before, 4 * self._period), now
            try:
                with self._lock:
                    self._poll(elapsed)
            except Exception as error:
                self.retire("the watchdog of collectives", error)
                self._beat(None)
                for world in self._worlds:  # or other hosts would take the silence for death
                    with contextlib.suppress(Exception):
                        world.exchange(self.journal.beat(), (), 1.0)
                return

    def _poll(self, elapsed: float) -> None:
        progress = sum(world.progress for world in self._worlds)
        work = sum(world.work for world in self._worlds)
        self._count_watched()
        if work != self._work or (progress != self._progress and not self._spins_in_vain()):
            self._waited, self._is_settled = 0.0, False
        else:
            self._waited += elapsed
        self._progress, self._work = progress, work
        self._show()
        is_held_up = self._waited > 0 and any(world.has_loop for world in self._worlds)
        self._beat(work, self.busy or is_held_up)
        beat = self.journal.beat()
        is_overdue = self._waited >= self._limit
        is_due = self._waited > 0 and not self._is_settled and self.journal.life == "running"
        # Other hosts are asked only in time to tell whether their hearts still beat.
        asks_all = is_due and self._waited >= self._limit - 3
        unsettled = False
        for world in self._worlds:
            wanted = range(world.size) if asks_all else self._needed(world)
            world.exchange(beat, wanted, self._period / 2, self._waited >= self._limit / 2)
            if world.peers.is_file and self._waited > 2 and len(world.peers.local) < world.size - 1:
                reason = "ranks that share neither a trace folder nor a TCP store, while they run"
                self.recorder.not_covered(["collective.sequence", "stage.sizes"], reason)
            if self.journal.life == "running":
                self._compare(world)
            if is_due:
                unsettled |= self._look(world, asks_all)
        self._is_settled |= is_due and is_overdue and not unsettled

    def _spins_in_vain(self) -> bool:
        """On a GPU the loop may go on while a step's call waits in the device's queue."""
        looping = (world for world in self._worlds if world.has_loop)
        return not self.may_miss_calls() and any(world.is_owed_a_call() for world in looping)

    def _count_watched(self) -> None:
        if self._watched is not None:
            work = sum(world.work for world in self._worlds)
            self._counts[self._watched] += max(0, work - self._work)

    def _show(self) -> None:
        pose = self._pose
        pose.step, pose.busy = self.context.step, self.busy
        seen = stacks.sample_stack(self.thread) if self._waited else ([], False, "")
        pose.stack, pose.inside, pose.excuse = seen
        pose.excuse = pose.excuse or self.excuse
        self.journal.show(pose)

    def _needed(self, world: World) -> set[int]:
        followed = world.judged(leads=False) if self.worker and self.leads_replica else ()
        led = (rank for group in world.judged(leads=True) for rank in group.members)
        return {*led, *(group.members[0] for group in followed)}

    def _compare(self, world: World) -> None:
        """A group's first rank announces. The first of each replica tells its own scheduler."""
        for leads in (True, False) if self.worker and self.leads_replica else (True,):
            if not (groups := world.judged(leads=leads)):
                continue
            ranks = {rank for group in groups for rank in group.members[: None if leads else 1]}
            survey = Survey(world.name, world.views(ranks, _FULL), groups, world.rank)
            world.compared(survey)
            for finding in self.rules.check(survey):
                finding.identifier += f"-{finding.invariant}" + ("" if leads else f"-{world.rank}")
                finding.recorded = leads and not finding.repeats
                if finding.invariant == "collective.sequence" and self.may_miss_calls():
                    finding.severity = "hazard"
                    finding.details.append("or one rank made a call in compiled code, unseen")
                self._tell(Found(finding, self.engine, "once" if finding.recorded else "", True))
        for fingerprints in world.fingerprints():
            for finding in self.rules.check(fingerprints):
                finding.identifier = f"{world.name}-{finding.identifier}"
                self._announce(finding)

    def _look(self, world: World, remote_too: bool) -> bool:
        """Returns whether this rank may still be waiting, and has not said so."""
        views = world.views(range(world.size), _GLANCE, only_local=not remote_too)
        waiting = [rank for rank in views if any(waits(rank, views)) or views[rank].pose.inside]
        own = views[world.rank].pose
        is_unsure = self.may_miss_calls() or (world.peers.is_cut_off and not own.busy)
        if world.rank not in waiting or (is_unsure and not own.inside):
            return False
        is_gone = any(view.life in ("dead", "exited") for view in views.values())
        is_first = not any(rank < world.rank and rank in world.peers.local for rank in waiting)
        waited = self._waited - (0 if is_first else _HEAD_START)
        if waited < (0 if is_gone else self._limit):
            return True
        views = world.views(range(world.size), _FULL, only_local=not remote_too)
        return not self.judge_standstill(world, views, world.rank, failed=False)

    def _last_look(self, world: World, failed: bool) -> None:
        everyone = range(world.size)
        world.exchange(self.journal.beat(), everyone, 1.0)
        if failed:  # the rank that would have compared may be the one that died
            world.judge_all()
        self._compare(world)
        for _ in range(_LAST_TRIES):  # its peers are leaving at the same moment
            if world.has_open_fingerprints() or (world.judged(leads=True) and not failed):
                time.sleep(0.1)
                world.exchange(self.journal.beat(), everyone, 1.0)
                self._compare(world)
        if failed:
            time.sleep(_SHUTDOWN if world.has_loop else 0)  # in a loop, any end is in a call
            remote = world.size - 1 - len(world.peers.local)
            for _ in range(_SILENT_TRIES if remote else 0):  # until a heartbeat can be missed
                world.views(everyone, _GLANCE)
                time.sleep(0.5)
                world.exchange(self.journal.beat(), everyone, 0.1)
            views = world.views(everyone, _FULL)
            views[world.rank].life = "running"
            self._waited = 0.0
            self.judge_standstill(world, views, world.rank, failed=True)

    def judge_standstill(
        self, world: World, views: dict[int, RankView], rank: int | None, *, failed: bool
    ) -> bool:
        views = loop.for_judging(views) if world.has_loop else views
        look = Standstill(world.name, views, rank, self._waited, self._limit, failed)
        look.links = self._links(views)
        findings = self.rules.check(look)
        for finding in findings:
            self._announce(finding)
        return bool(findings)

    def _links(self, views: dict[int, RankView]) -> dict[tuple[str, str], str]:
        known, host = self._topology, self._pose.host
        devices = {view.pose.device for view in views.values() if view.pose.host == host}
        return {(a, b): known.link(a, b) for a in devices for b in devices} if known else {}

    def _announce(self, finding: Finding) -> None:
        self._tell(Found(finding, self.engine, "once", False))
