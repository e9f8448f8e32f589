"""An engine's worker processes on this host, as its scheduler's process sees them."""

import socket
from collections.abc import Collection

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.checker.distributed.collectives import announce_once, describe_link
from infersan.checker.distributed.peers import neighbour_view
from infersan.checker.monitor import Monitor
from infersan.checker.rules import Rules
from infersan.events.collectives import RankView, Standstill, Survey
from infersan.invariants.collective.stall import positions
from infersan.trace.neighbours import Neighbours

_CALLS = 1024
_MOST_LINES = 8


def _worlds(monitor: Monitor, pids: Collection[int]) -> dict[str, dict[int, RankView]]:
    """Every world that one of these processes is in."""
    neighbours = Neighbours(monitor.settings.directory / monitor.run, socket.gethostname())
    try:
        places = [(n, each) for n in neighbours.scan() for each in n.listings if not each.group]
        worlds: dict[str, dict[int, RankView]] = {p.world: {} for n, p in places if n.pid in pids}
        for neighbour, place in places:
            if place.world in worlds:
                view = neighbour_view(neighbour, place.world, _CALLS, None)
                worlds[place.world][place.rank] = view
        return worlds
    finally:
        neighbours.close()


def look(monitor: Monitor, pids: Collection[int]) -> tuple[bool, list[str]]:
    """Whether some worker is compiling or loading, and where they all are."""
    worlds = _worlds(monitor, pids).values() if pids else []
    running = (view for views in worlds for view in views.values() if view.life == "running")
    lines = [line for views in worlds for line in positions(views, [])]
    return any(view.pose.excuse for view in running), lines[:_MOST_LINES]


def post_mortem(monitor: Monitor, pids: Collection[int], engine: int, names: list[str]) -> None:
    """Call before the engine ends its workers: one that is dead by then died by itself."""
    for world, views in _worlds(monitor, pids).items():
        if not any(view.life == "dead" for view in views.values()):
            continue
        others = [rule for rule in RULES if rule not in COLLECTIVE_RULES]
        rules = Rules(monitor, monitor.open("engine core"), others)
        groups = [*{group for view in views.values() for group in view.trails}]
        findings = rules.check(Survey(world, views, groups))
        for finding in findings:
            finding.identifier += f"-{finding.invariant}"
        limit = monitor.settings.stall_seconds
        end = Standstill(world, views, None, 0, limit, True, lambda a, b: describe_link(a, b, None))
        for finding in findings + rules.check(end):
            announce_once(monitor, finding, engine, names)
        monitor.flush()
