"""Compares the collectives of this process's rank with its peers', at each of the rank's pulses."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.checker import workers
from infersan.checker.channel import Channel
from infersan.checker.monitor import Monitor
from infersan.checker.rules import Rules
from infersan.checker.world import World
from infersan.events import Finding
from infersan.events.channel import CALM, CHECKED, WRITTEN
from infersan.events.collectives import (
    Errand,
    Gathered,
    Group,
    Leaving,
    Links,
    Membership,
    Misdeclared,
    Pulse,
    RankView,
    Role,
    Standstill,
    Survey,
)
from infersan.events.process import PROCESS, Found
from infersan.invariants.collective import loop
from infersan.invariants.collective.waits import LOST, may_wait, waits
from infersan.trace import journal
from infersan.trace.neighbours import Neighbours

_FULL, _GLANCE = 1024, 4  # calls read from each lane
_HEAD_START = 1.0  # seconds that a host's first waiting rank has to report before the others do
_NOTICE = 3.0  # seconds before the limit at which other hosts are asked whether they still live
_OTHER_RULES = [rule for rule in RULES if rule not in COLLECTIVE_RULES]


class Collectives:
    urgency = CALM
    rules = COLLECTIVE_RULES

    def __init__(
        self, monitor: Monitor, channel: Channel, source: int, tell: Callable[[int, Found], object]
    ) -> None:
        """`tell` hands a finding to the part that follows a source."""
        self._monitor, self._channel, self._source, self._tell = monitor, channel, source, tell
        self._read = journal.reader(channel.journal)
        self._limit = monitor.settings.stall_seconds
        self._open()
        self._role = Role(0, PROCESS, True)
        self._links: dict[tuple[str, str], str] = {}
        self._neighbours = Neighbours()
        self._worlds: dict[str, World] = {}
        self._errands: dict[str, Errand] = {}
        self._held: deque[tuple[int, Found]] = deque()  # each until a position in the channel
        self._has_loop = self._may_miss_calls = self._is_settled = False
        self._pulses, self._waited = 0, 0.0
        self._work: int | None = None if monitor.restarts else 0
        # Ranks that have diverged stay apart, so this checker comes to those findings again.
        told = workers.announced(monitor, 0) if monitor.restarts else ()
        self._told, self._met = [*told], set[str]()

    def _open(self) -> None:
        self._writer = self._monitor.writer
        self._rules = Rules(self._monitor, self._writer, _OTHER_RULES)

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        return {
            Pulse: self._pulse,
            Leaving: self._leaving,
            Misdeclared: self._misdeclared,
            Gathered: self._gathered,
            Role: lambda role: setattr(self, "_role", role),
            Links: lambda links: self._links.update({(a, b): its for a, b, its in links.phrases}),
        }

    def otherwise(self, event: object) -> None:
        raise TypeError

    def tick(self) -> None:
        while self._held and self._held[0][0] <= self._channel.words[CHECKED]:
            self._tell(self._role.worker, self._held.popleft()[1])

    def end(self) -> None:
        while self._held:
            self._tell(self._role.worker, self._held.popleft()[1])

    def _check(self, event: object) -> list[Finding]:
        if self._writer is not self._monitor.writer:  # its worker has joined another run
            self._open()
        return self._rules.check(event)

    def _misdeclared(self, event: Misdeclared) -> None:
        for finding in self._check(event.fact):
            finding.ranks, finding.step = [event.rank], event.step
            finding.identifier, finding.recorded = event.identifier, True
            self._tell(self._role.worker, Found(finding, self._role.engine, "always", True))

    def _gathered(self, event: Gathered) -> None:
        for finding in self._check(event.fingerprints):
            if event.step:
                finding.step, finding.recorded = event.step, True
                found = Found(finding, self._role.engine, "for new requests", True)
            else:
                finding.identifier = f"{event.world}-{finding.identifier}"
                found = Found(finding, self._role.engine, "once", False)
            self._tell(self._role.worker, found)

    def _hold(self, found: Found) -> None:
        """The journals are read as they are now, so the step may not have been heard of yet."""
        self._held.append((self._channel.words[WRITTEN], found))

    def _world(self, membership: Membership, *, searches: bool) -> World:
        if (world := self._worlds.get(membership.world)) is None:
            world = self._worlds[membership.world] = World(self._read, membership)
        world.hear(membership)
        if world.remote and searches:
            world.meet(self._neighbours.scan(self._monitor.settings.directory / self._monitor.run))
        return world

    def _count(self, work: int) -> None:
        if self._work is not None and work > self._work and "collective.stall" in self._rules.names:
            self._monitor.add("checks/collective.stall", work - self._work)
        self._work = max(work, self._work or 0)

    def _pulse(self, pulse: Pulse) -> None:
        self._has_loop, self._may_miss_calls = pulse.has_loop, pulse.may_miss_calls
        self._pulses += 1
        searches = self._pulses < 20 or self._pulses % 8 == 0
        worlds = [self._world(membership, searches=searches) for membership in pulse.worlds]
        self._worlds = {world.name: world for world in worlds}
        if pulse.still or (pulse.work == self._work and self._spins_in_vain()):
            # Only the rank knows how long it had waited when this checker began.
            known = min(pulse.still, self._limit - _NOTICE)
            self._waited = max(self._waited + pulse.elapsed, known)
        else:
            self._waited, self._is_settled = 0.0, False
        self._count(pulse.work)
        is_running = journal.status(self._read)[1] == "running"
        is_due = is_running and self._waited > 0 and not self._is_settled
        asks_all = is_due and self._waited >= self._limit - _NOTICE
        for world in worlds:
            self._order(world, asks_all=asks_all)
            if is_running:
                self._compare(world)
        if is_due and not self._has_moved_since(pulse):
            unsettled = [world for world in worlds if self._look(world, remote_too=asks_all)]
            self._is_settled = self._waited >= self._limit and not unsettled

    def _spins_in_vain(self) -> bool:
        """On a GPU the loop may go on while a step's call waits in the device's queue."""
        return (
            self._has_loop
            and not self._may_miss_calls
            and any(
                rank == world.rank
                for world in self._worlds.values()
                for rank, _ in loop.owed(world.views(world.local, 1))
            )
        )

    def _has_moved_since(self, pulse: Pulse) -> bool:
        """A checker that is behind must not take what the ranks do now for that standstill."""
        now = journal.tally(self._read, pulse.has_loop)
        return now.work != pulse.work or (pulse.still > 0 and now.progress != pulse.progress)

    def _order(self, world: World, *, asks_all: bool) -> None:
        partners = {rank for group in self._judged(world) for rank in world.partners(group)}
        wanted = [rank for rank in world.remote if asks_all or rank in partners]
        errand = Errand(world.name, world.remote, wanted, self._waited >= self._limit / 2)
        if errand != self._errands.get(world.name):
            self._errands[world.name] = errand
            self._channel.mail(self._source, [errand])
        if world.is_file and world.remote and self._waited > 2:
            reason = "ranks that share neither a trace folder nor a TCP store, while they run"
            self._monitor.not_covered(["collective.sequence", "stage.sizes"], reason)

    def _judged(self, world: World) -> list[Group]:
        """A group's first rank announces. The first of each replica tells its own scheduler."""
        has_scheduler = self._role.worker and self._role.leads_replica
        return [g for g in world.uncompared() if has_scheduler or g.members[0] == world.rank]

    def _compare(self, world: World, *, leads_all: bool = False) -> None:
        led = [
            group
            for group in world.uncompared()
            if group.members[0] == world.rank or (leads_all and group.kind == "collective")
        ]
        followed = [group for group in self._judged(world) if group not in led]
        for groups, leads in (led, True), (followed, False):
            if not (groups := [g for g in groups if world.is_ready(g, may_wait=not leads_all)]):
                continue
            ranks = {rank for group in groups for rank in group.members[: None if leads else 1]}
            survey = Survey(world.name, world.views(ranks, _FULL), groups, world.rank)
            world.compared(survey)
            for finding in filter(self._is_news, self._check(survey)):
                finding.identifier += f"-{finding.invariant}" + ("" if leads else f"-{world.rank}")
                finding.recorded = leads and not finding.repeats
                if finding.invariant == "collective.sequence" and self._may_miss_calls:
                    finding.severity = "hazard"
                    finding.details.append("or one rank made a call in compiled code, unseen")
                engine = self._role.engine
                self._hold(Found(finding, engine, "once" if finding.recorded else "", True))

    def _is_news(self, finding: Finding) -> bool:
        group = finding.identifier.rpartition("-")[0] + "-"  # the rest is the call's number
        is_first = group not in self._met
        self._met.add(group)
        return not (is_first and any(known.startswith(group) for known in self._told))

    def _look(self, world: World, *, remote_too: bool) -> bool:
        """Returns whether this rank may still be waiting, and has not said so."""
        views = world.views(range(world.size), _GLANCE, only_local=not remote_too)
        waiting = [rank for rank in views if any(waits(rank, views)) or may_wait(views[rank].pose)]
        lost = {rank for rank, view in views.items() if view.life in LOST}
        if lost and lost.issuperset(waiting) and self._role.worker:
            return self._look_at_lost(world, views, lost)
        own = views[world.rank].pose
        is_unsure = self._may_miss_calls or (world.is_cut_off and not own.busy)
        if world.rank not in waiting or (is_unsure and not own.is_held):
            return False
        is_gone = any(view.life in ("dead", "exited") for view in views.values())
        is_first = not any(rank < world.rank and rank in world.local for rank in waiting)
        waited = self._waited - (0 if is_first else _HEAD_START)
        if waited < (0 if is_gone else self._limit):
            return True
        views = world.views(range(world.size), _FULL, only_local=not remote_too)
        return not self._judge_standstill(world, views, self._waited, failed=False)

    def _look_at_lost(self, world: World, views: dict[int, RankView], lost: set[int]) -> bool:
        """No call waits for them, but the engine may, for a last stage's output. Another host is
        asked only shortly before the limit, and its silence may be the store's."""
        has_listened = self._waited >= 2 * self._limit and not world.is_cut_off
        is_overdue = any(
            views[rank].life == "dead"
            or (views[rank].quiet >= self._limit and (rank in world.local or has_listened))
            for rank in lost
        )
        return not (is_overdue and self._judge_standstill(world, views, self._waited, failed=False))

    def _leaving(self, leaving: Leaving) -> bool:
        """Answers whether a peer has yet to show a call that this rank is to compare."""
        self._has_loop, self._may_miss_calls = leaving.has_loop, leaving.may_miss_calls
        world = self._world(leaving.world, searches=True)
        self._count(journal.tally(self._read, leaving.has_loop).work)
        self._order(world, asks_all=True)
        # After a failure, the rank that would have compared may be the one that died.
        self._compare(world, leads_all=leaving.failed)
        if leaving.failed:
            views = world.views(range(world.size), _FULL)  # which also listens for heartbeats
            views[world.rank].life = "running"
            if leaving.is_final:
                self._judge_standstill(world, views, 0.0, failed=True)
        self.end()
        return not leaving.failed and any(g.members[0] == world.rank for g in world.uncompared())

    def _judge_standstill(
        self, world: World, views: dict[int, RankView], waited: float, *, failed: bool
    ) -> bool:
        views = loop.for_judging(views) if self._has_loop else views
        look = Standstill(world.name, views, world.rank, waited, self._limit, failed, self._links)
        findings = self._check(look)
        for finding in findings:
            self._hold(Found(finding, self._role.engine, "once", False))
        return bool(findings)
