"""Finds where the ranks of a group stopped making the same calls, and who left the pattern."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from infersan.events.calls import MASK, Call, Trail

_HISTORY = 1024
_LONGEST_CONTEXT = 400


class Divergence(NamedTuple):
    sequence: int
    calls: dict[int, Call]  # by rank
    exact: bool  # False if the first difference is older than what some rank still holds
    history: list[Call]  # what they all did before


class Agreement:
    """How far the ranks of one group have been compared."""

    def __init__(self) -> None:
        self.checked = 0
        self._diverged = False
        self._offsets: dict[int, int] = {}  # of each rank's digest, from earlier divergences

    def advance(self, trails: Mapping[int, Trail]) -> Divergence | None:
        """The first divergence since the last call, among the calls that all of them have made."""
        if len(trails) < 2 or not all(trails.values()):
            return None
        if trails.keys() - self._offsets.keys() and not self._diverged:
            self.checked, self._offsets = 0, {}  # a rank that was heard late is compared in full
        slowest = min(trails.values(), key=lambda trail: trail.head)
        # Ranks may cut the same calls into graphs differently, so not every number is common.
        numbers = range(slowest.find(self.checked + 1), len(slowest))
        points = (_at(trails, slowest.mark(index)[0]) for index in reversed(numbers))
        last = next(filter(None, points), None)
        if last is None:
            return None
        found = None
        if self._differ(last):
            points = (_at(trails, slowest.mark(index)[0]) for index in numbers)
            first = next(point for point in points if point and self._differ(point))
            number = next(iter(first.values())).sequence
            exact = all(
                trail.find(number) or number == self.checked + 1 for trail in trails.values()
            )
            end = slowest.find(number)
            history = [slowest[index] for index in range(max(0, end - _HISTORY), end)]
            found, self._diverged = Divergence(number, first, exact, history), True
        self.checked = next(iter(last.values())).sequence
        self._offsets = {rank: call.digest for rank, call in last.items()}
        return found

    def _differ(self, calls: Mapping[int, Call]) -> bool:
        offsets = self._offsets
        known = [rank for rank in calls if rank in offsets or not offsets]
        return len({(calls[rank].digest - offsets.get(rank, 0)) & MASK for rank in known}) > 1


def _at(trails: Mapping[int, Trail], sequence: int) -> dict[int, Call] | None:
    calls = {}
    for rank, trail in trails.items():
        index = trail.find(sequence)
        if index == len(trail) or trail.mark(index)[0] != sequence:
            return None
        calls[rank] = trail[index]
    return calls


def camps(divergence: Divergence, *, lockstep: bool) -> list[list[int]]:
    """The ranks by the call that they made, those most likely to be right first."""
    return [ranks for _, ranks in _ranked(divergence, lockstep)]


def culprits(divergence: Divergence, *, lockstep: bool) -> list[int]:
    """Those outside the majority, or else those whose call the group's history does not predict.
    All of them if neither tells."""
    ranked = _ranked(divergence, lockstep)
    is_clear = len(ranked) > 1 and ranked[0][0] > ranked[1][0]
    return sorted(rank for _, ranks in ranked[is_clear:] for rank in ranks)


def _ranked(divergence: Divergence, lockstep: bool) -> list[tuple[tuple[int, ...], list[int]]]:
    by_call: dict[object, list[int]] = defaultdict(list)
    for rank, call in divergence.calls.items():
        by_call[call.op, call.dtype, call.shape, call.extra, lockstep and call.step].append(rank)
    scored = [
        ((len(ranks), *_likelihood(divergence.calls[ranks[0]], divergence.history)), ranks)
        for ranks in by_call.values()
    ]
    return sorted(scored, reverse=True)


def _likelihood(call: Call, history: list[Call]) -> tuple[int, ...]:
    """How long a run of calls that ends in one like this has been seen before; and whether its
    rows are the step's, or those of the call before."""
    calls = [*history, call]
    steps = [0, *(each.step for each in calls)]
    kinds = [
        (each.op, each.dtype, each.shape[-1:], each.step != before)
        for each, before in zip(calls, steps, strict=False)
    ]
    longest, last = 0, len(kinds) - 1
    has_pattern = not call.step or len(set(steps[1:-1])) > 1  # one whole step, at least
    for end in range(last if has_pattern else 0):
        length = 0
        while length <= min(end, _LONGEST_CONTEXT) and kinds[end - length] == kinds[last - length]:
            length += 1
        longest = max(longest, length)
    rows = prod(call.shape[:-1])
    same_rows = bool(history) and prod(history[-1].shape[:-1]) == rows
    # With no history to go by, a rank that is further on has left something out.
    return longest, rows == call.tokens, same_rows, -call.step
