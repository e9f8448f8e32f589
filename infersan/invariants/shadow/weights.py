"""What one rank's weights held when they were last summed, and which of them are damaged."""

from array import array
from typing import NamedTuple

from infersan.events.weights import Sum, Summed

_WORD = 1 << 64
_Key = tuple[str, int]


class Change(NamedTuple):
    part: Sum
    since: int  # the first step after it was last seen sound
    is_one_bit: bool


class Damaged(NamedTuple):
    rank: int
    changes: list[Change]


class Unwritten(NamedTuple):
    rank: int
    tensors: list[str]
    are_read: bool  # or it is not known whether the model uses any


class _Seen(NamedTuple):
    part: Sum
    step: int
    chances: int
    loads: int


class _Suspect(NamedTuple):
    change: Change
    before: _Seen
    settled_at: int  # the count of sums at which every other part has been seen since


class WeightLedger:
    """A change is an update if the engine's user has had a chance to make it. The exception is a
    lone flipped bit: no update changes one bit of a model and nothing else."""

    def __init__(self, rank: int) -> None:
        self.damaged: dict[_Key, int | None] = {}  # with its sound digest, if it has had one
        self._rank = rank
        self._seen: dict[_Key, _Seen] = {}  # the least recent first
        self._suspect: _Suspect | None = None
        self._count = self._count_at_chance = self._chances = 0
        self._updated = 0  # the count of chances at the last update

    @property
    def oldest(self) -> int:
        """No change that is found from now on can go back further than this step."""
        oldest = min((seen.step for seen in self._seen.values()), default=0)
        return min(oldest, self._suspect.change.since) if self._suspect else oldest

    def read(self, summed: Summed) -> list[Damaged | Unwritten]:
        if summed.chances != self._chances:
            self._chances, self._count_at_chance = summed.chances, self._count
        named = {tensor for tensor, _ in self.damaged}
        changes = [change for part in summed.sums if (change := self._compare(part, summed))]
        if self._suspect and self._count >= self._suspect.settled_at:
            (change, before, _), self._suspect = self._suspect, None
            self.damaged[change.part.tensor, change.part.start] = before.part.digest
            changes.append(change)
        while len(self._seen) > summed.parts:  # an update has taken tensors away
            del self._seen[gone := next(iter(self._seen))]
            self.damaged.pop(gone, None)
        self.damaged |= {
            (tensor, 0): None for tensor, is_read in summed.unwritten.items() if is_read
        }
        changes = [change for change in changes if change.part.tensor not in named]
        facts: list[Damaged | Unwritten] = [Damaged(self._rank, changes)] if changes else []
        if unwritten := summed.unwritten:
            facts.append(Unwritten(self._rank, [*unwritten], any(unwritten.values())))
        return facts

    def _compare(self, part: Sum, summed: Summed) -> Change | None:
        key, self._count = (part.tensor, part.start), self._count + 1
        before = self._seen.pop(key, None)
        self._seen[key] = _Seen(part, summed.step, summed.chances, summed.loads)
        if before is None or before.part.digest == part.digest:
            return None
        had_chance, is_loaded = before.chances != summed.chances, before.loads != summed.loads
        change = Change(part, before.step, _is_one_bit(before.part, part))
        if key in self.damaged:
            is_rewritten = is_loaded or (had_chance and not change.is_one_bit)
            if is_rewritten or self.damaged[key] == part.digest:
                del self.damaged[key]
        elif not had_chance:
            self.damaged[key] = before.part.digest
            return change
        elif is_loaded or not change.is_one_bit or self._suspect or self._updated > before.chances:
            self._suspect, self._updated = None, summed.chances
        else:
            self._suspect = _Suspect(change, before, self._count_at_chance + summed.parts)
        return None


def _is_one_bit(old: Sum, new: Sum) -> bool:
    """One row's sum and one column's have moved, by the same power of two."""
    if old.end != new.end:
        return False
    pairs = zip(array("Q", old.folds), array("Q", new.folds), strict=False)
    moves = [(after - before) % _WORD for before, after in pairs if after != before]
    if len(moves) != 2 or moves[0] != moves[1]:
        return False
    return min(moves[0], _WORD - moves[0]).bit_count() == 1
