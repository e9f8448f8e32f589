"""Where each rank of a standstill is, and for whom it waits.

On a GPU a call returns once it is queued. So a rank has come as far as its device has, and waits
for those who have not come to a call that it has, wherever its thread is.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from infersan.events.calls import Call
from infersan.events.collectives import Group, Pose, RankView
from infersan.invariants.collective.sequence import placed
from infersan.invariants.rule import ranks

LOST = "dead", "frozen", "silent"  # the lives of a rank that has not said that it leaves
_MOST_SHOWN = 16
Views = Mapping[int, RankView]
Place = tuple[Group, Call]


class Wait(NamedTuple):
    rank: int
    group: Group
    call: Call
    absent: list[int]
    for_work: bool  # in a program without steps, this is how an idle rank waits


def waits(rank: int, views: Views) -> Iterator[Wait]:
    view = views[rank]
    for group, trail in view.trails.items() if view.life == "running" else ():
        heads = {
            member: views[member].reached(group)
            for member in group.members
            if member in views and views[member].life != "retired"
        }
        own = view.reached(group)
        if (least := min(heads.values(), default=own)) >= own:
            continue
        call = trail[trail.find(least + 1)]
        # A send may be buffered, and a receive may be posted long before it is needed.
        blocks = group.kind != "pair" or group in (its for its, _ in held_in(view))
        if group.kind == "pair" and group.members[0] in views:  # it may take from any sender
            blocks = (
                blocks
                and Group(group.name, group.members[:1], "pair")
                not in views[group.members[0]].trails
            )
        if blocks and call.phase != "setup":
            absent = [member for member, head in heads.items() if head == least]
            if any(views[member].life == "silent" for member in absent):
                call = trail[trail.find(own)]  # what it last posted is older than where it stopped
            root = group.members[call.extra % len(group.members)]
            for_work = is_for_work(rank, group, call) and (group.kind == "pair" or root in absent)
            yield Wait(rank, group, call, absent, for_work)


def follow(rank: int, views: Views) -> tuple[list[Wait], list[int]]:
    """The waits that hold a rank up, and the ranks at their end, which wait for nobody."""
    chain, roots, seen = [], set(), [(rank, False)]
    for current, has_queued in seen:
        # What a rank's thread waits for does not hold up a call that it has queued.
        own = [w for w in waits(current, views) if not (has_queued and w.group.is_on_host)]
        chain += own
        if not own and (has_queued or current != rank):
            roots.add(current)
        awaited = (
            (other, views[other].reached(wait.group) < views[other].trail(wait.group).head)
            for wait in own
            for other in wait.absent
        )
        seen += [each for each in dict.fromkeys(awaited) if each not in seen]
    return chain, sorted(roots)


def latest(view: RankView) -> Place | None:
    """The last call that the rank's thread has made."""
    calls = ((group, trail[-1]) for group, trail in view.trails.items() if trail)
    return max(calls, key=_time, default=None)


def latest_on_device(view: RankView) -> Place | None:
    """The last call that the rank's device has come to. It is in that call, or beyond it."""
    calls = (
        (group, trail[trail.find(reached)])
        for group, trail in view.trails.items()
        if not group.is_on_host and trail and (reached := view.reached(group))
    )
    return max(calls, key=_time, default=None)


def held_in(view: RankView) -> list[Place]:
    """The calls that may be what holds up the rank's thread and its device."""
    own = latest(view) if view.pose.inside else None
    return [*filter(None, (own, latest_on_device(view) if view.pose.has_backlog else None))]


def may_wait(pose: Pose) -> bool:
    """In a step on a GPU, its thread may wait behind a collective that is not seen."""
    return pose.is_held or (pose.busy and pose.backlog is not None)


def is_for_work(rank: int, group: Group, call: Call) -> bool:
    is_root = group.members[call.extra % len(group.members)] == rank
    return not call.phase and (
        call.op == "recv" or (call.op in ("broadcast", "scatter") and not is_root)
    )


def positions(views: Views, first: list[int]) -> list[str]:
    """Where each rank is, and its Python stack. Ranks in the same place share their lines."""
    places: dict[tuple[str, str], list[int]] = {}
    for rank in sorted(views, key=lambda rank: (rank not in first, rank)):
        view = views[rank]
        place = "no collective call yet"
        if last := latest(view):
            group, call = last
            verb = "in" if view.pose.inside and view.life == "running" else "last called"
            place = f"{verb} collective {call.sequence} of {group.name}, {placed(call)}"
        state = view.pose.excuse if view.life == "running" else view.life
        place = f"({', '.join(filter(None, [view.pose.host, state]))}): {place}{_device(view)}"
        places.setdefault((place, " < ".join(view.pose.stack)), []).append(rank)
    lines = []
    for (place, stack), those in list(places.items())[:_MOST_SHOWN]:
        lines.append(f"{ranks(those)} {place}")
        lines += [f"stack of {ranks(those)}: {stack}"] * bool(stack)
    return lines


def _device(view: RankView) -> str:
    if view.pose.backlog is None or view.life != "running":
        return ""
    if not view.pose.has_backlog:
        return "; its device has come to all that is queued"
    if (last := latest_on_device(view)) is None:
        return "; its device has come to no collective"
    return f"; its device has come to collective {view.reached(last[0])} of {last[0].name}"


def _time(place: Place) -> int:
    return place[1].time
