"""An engine's worker processes on this host, as a checker sees them."""

import time
from collections.abc import Callable, Collection

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.checker.monitor import Monitor
from infersan.checker.rules import Rules
from infersan.events.collectives import RankView, Standstill, Survey
from infersan.events.process import Found, WorkersEnding
from infersan.invariants.collective.waits import positions
from infersan.trace import reader
from infersan.trace.neighbours import Neighbours

_CALLS = 1024
_MOST_LINES = 8
_PATIENCE_SECONDS = 2.0
_SHUTDOWN_SECONDS = 0.2


def _worlds(monitor: Monitor, pids: Collection[int]) -> dict[str, dict[int, RankView]]:
    """Every world that one of these processes is in."""
    neighbours = Neighbours()
    try:
        found = neighbours.scan(monitor.settings.directory / monitor.run)
        places = [(n, each) for n in found for each in n.listings if not each.group]
        worlds: dict[str, dict[int, RankView]] = {p.world: {} for n, p in places if n.pid in pids}
        for neighbour, place in places:
            if place.world in worlds:
                worlds[place.world][place.rank] = neighbour.view(place.world, _CALLS)
        return worlds
    finally:
        neighbours.close()


def look(monitor: Monitor, pids: Collection[int]) -> tuple[bool, list[str]]:
    """Whether some worker is compiling or loading, and where they all are."""
    worlds = _worlds(monitor, pids).values() if pids else []
    running = (view for views in worlds for view in views.values() if view.life == "running")
    lines = [line for views in worlds for line in positions(views, [])]
    return any(view.pose.excuse for view in running), lines[:_MOST_LINES]


def post_mortem(monitor: Monitor, ending: WorkersEnding, has_ended: Callable[[], bool]) -> None:
    """A server that is told to stop kills its workers, and a moment later its scheduler."""
    announced(monitor)  # which waits for a dead worker's checker to write its last calls down
    time.sleep(_SHUTDOWN_SECONDS)
    if has_ended():
        return
    for world, views in _worlds(monitor, ending.pids).items():
        if not any(view.life == "dead" for view in views.values()):
            continue
        others = [rule for rule in RULES if rule not in COLLECTIVE_RULES]
        rules = Rules(monitor, monitor.writer, others)
        groups = [*{group for view in views.values() for group in view.trails}]
        findings = rules.check(Survey(world, views, groups))
        for finding in findings:
            finding.identifier += f"-{finding.invariant}"
        end = Standstill(world, views, None, 0, monitor.settings.stall_seconds, True)
        for finding in findings + rules.check(end):
            announce(monitor, Found(finding, ending.engine, "once", False), ending.names)
        monitor.flush()


def announce(monitor: Monitor, found: Found, names: list[str]) -> None:
    """Several processes of a host may come to the same finding."""
    finding, is_shared = found.finding, found.announce == "once"
    if found.announce and not (is_shared and finding.identifier in announced(monitor, 0)):
        violation = monitor.violation(finding.identifier, found.engine, 0, finding, names)
        monitor.announce(violation, shared=is_shared)


def announced(monitor: Monitor, patience: float = _PATIENCE_SECONDS) -> set[str]:
    try:
        runs = reader.read(monitor.settings.directory / monitor.run, patience=patience)
    except reader.TraceError:
        return set()
    return {known.id for run in runs for known in run.violations}
