"""What one rank's weights held when they were last summed, and which of them are damaged."""

from array import array
from typing import Literal, NamedTuple

from infersan.events.weights import Sum, Summed

_WORD = 1 << 64
_LEAST_BLANK = 256  # bytes: a few numbers may come to be zero in training
_Key = tuple[str, int]
Sign = Literal["", "bit", "blank", "wild"]  # what no training leaves behind


class Change(NamedTuple):
    part: Sum
    since: int  # the first step after it was last seen sound
    sign: Sign


class Damaged(NamedTuple):
    rank: int
    changes: list[Change]


class Blanked(Damaged):
    """At a time when the engine's user may have meant it."""


class Unwritten(NamedTuple):
    rank: int
    tensors: list[str]
    are_read: bool  # or it is not known whether the model uses any


class _Seen(NamedTuple):
    part: Sum
    step: int
    chances: int
    loads: int
    spell: int


class _Suspect(NamedTuple):
    change: Change
    sound: Sum
    settled_at: int  # the count of sums at which every other part has been seen since


class WeightLedger:
    """A change is an update if a load or torch's count of writes vouches for it, and damage if the
    engine's user cannot have made it. Between the two, only a sign of damage decides: a write
    through `.data` leaves no more trace than a stray one."""

    def __init__(self, rank: int) -> None:
        self.damaged: dict[_Key, Sum | None] = {}  # with its sound sum, if it has had one
        self.has_doubt = False  # a change could be told neither for an update nor for damage
        self._rank = rank
        self._seen: dict[_Key, _Seen] = {}  # the least recent first
        self._suspect: _Suspect | None = None  # one flipped bit, unless more has changed
        # A spell is a time in which the engine's user writes nothing.
        self._spell = self._count = self._count_at_spell = 0
        self._moment = 0, 0
        self._updated = 0  # the last spell that showed what may be an update

    @property
    def oldest(self) -> int:
        """No change that is found from now on can go back further than this step."""
        oldest = min((seen.step for seen in self._seen.values()), default=0)
        return min(oldest, self._suspect.change.since) if self._suspect else oldest

    def read(self, summed: Summed) -> list[Damaged | Unwritten]:
        if (moment := (summed.chances, summed.step * summed.is_shared)) != self._moment:
            self._moment, self._spell, self._count_at_spell = moment, self._spell + 1, self._count
        named = {tensor for tensor, _ in self.damaged}
        changes = [change for part in summed.sums if (change := self._compare(part, summed))]
        if self._suspect and self._count >= self._suspect.settled_at:
            (change, sound, _), self._suspect = self._suspect, None
            self.damaged[_key(sound)] = sound
            changes.append(change)
        while len(self._seen) > summed.parts:  # an update has taken tensors away
            del self._seen[gone := next(iter(self._seen))]
            self.damaged.pop(gone, None)
        self.damaged |= {
            (tensor, 0): None for tensor, is_read in summed.unwritten.items() if is_read
        }
        changes = [change for change in changes if change.part.tensor not in named]
        facts: list[Damaged | Unwritten] = []
        for kind in Damaged, Blanked:
            if its := [c for c in changes if (_key(c.part) in self.damaged) == (kind is Damaged)]:
                facts.append(kind(self._rank, its))
        if unwritten := summed.unwritten:
            facts.append(Unwritten(self._rank, [*unwritten], any(unwritten.values())))
        return facts

    def _compare(self, part: Sum, summed: Summed) -> Change | None:
        key, self._count = _key(part), self._count + 1
        before = self._seen.pop(key, None)
        self._seen[key] = _Seen(part, summed.step, summed.chances, summed.loads, self._spell)
        if before is None or before.part.digest == part.digest:
            return None
        had_chance = before.chances != summed.chances
        was_in_reach = had_chance or summed.is_shared
        is_wild = part.is_wild > before.part.is_wild
        change = Change(part, before.step, sign := _sign(before.part, part))
        if before.loads != summed.loads or before.part.version != part.version:
            self.damaged.pop(key, None)
            self._note_update()
        elif key in self.damaged:
            sound = self.damaged[key]
            looks_sound = not (sign or part.is_wild or (sound and _sign(sound, part)))
            if (was_in_reach and looks_sound) or (sound and sound.digest == part.digest):
                del self.damaged[key]
        elif not was_in_reach or is_wild or (sign == "blank" and not had_chance):
            self.damaged[key] = before.part
            return change
        elif sign == "blank":  # which is also how a model is pruned
            self._note_update()
            return change
        elif sign == "bit" and not self._suspect and self._updated <= before.spell:
            self._suspect = _Suspect(change, before.part, self._count_at_spell + summed.parts)
        else:
            self.has_doubt = True
            self._note_update()
        return None

    def _note_update(self) -> None:
        """An update may change as little as one bit of some tensor."""
        self.has_doubt |= self._suspect is not None
        self._suspect, self._updated = None, self._spell


def _key(part: Sum) -> _Key:
    return part.tensor, part.start


def _sign(old: Sum, new: Sum) -> Sign:
    if _is_one_bit(old, new):
        return "bit"
    if new.is_wild > old.is_wild:
        return "wild"
    return "blank" if new.blank - old.blank >= _LEAST_BLANK else ""


def _is_one_bit(old: Sum, new: Sum) -> bool:
    """One row's sum and one column's have moved, by the same power of two."""
    if old.end != new.end:
        return False
    pairs = zip(array("Q", old.folds), array("Q", new.folds), strict=False)
    moves = [(after - before) % _WORD for before, after in pairs if after != before]
    if len(moves) != 2 or moves[0] != moves[1]:
        return False
    return min(moves[0], _WORD - moves[0]).bit_count() == 1
