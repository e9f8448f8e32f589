"""For an engine whose ranks also meet between steps, without pause while they are idle.

Those calls have lanes of their own, and give way to a step's when a standstill is judged.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from infersan.events.collectives import Group, RankView
from infersan.invariants.collective.waits import waits

Views = Mapping[int, RankView]


def owed(views: Views) -> list[tuple[int, int]]:
    """Each rank that has made a step's call, with each that has not."""
    every = (wait for rank in views for wait in waits(rank, views) if wait.group.is_of_steps)
    return [(wait.rank, absent) for wait in every for absent in wait.absent]


def for_judging(views: Views) -> dict[int, RankView]:
    """A rank that leaves a step too early goes on to wait for those that it left behind, which
    is no fault of theirs. While nobody waits in a step, the loop itself is the work."""
    debts = owed(views)

    def matters(group: Group) -> bool:
        return group.is_of_steps or not any({*debt} <= {*group.members} for debt in debts)

    return {
        rank: replace(
            view,
            pose=view.pose if debts else replace(view.pose, busy=True),
            trails={group: trail for group, trail in view.trails.items() if matters(group)},
        )
        for rank, view in views.items()
    }
