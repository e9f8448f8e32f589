"""The ledger's account of each block: who holds it, who wrote it, and for which positions."""

from array import array
from collections.abc import Iterable, Iterator, Mapping

from infersan.events import BlockId, CacheLayout, PoolJournal
from infersan.invariants.facts import Conflict, Content, Stretch, Withdrawal
from infersan.invariants.sequence import Sequence

# A block's place is its index in its writer's table, combined with the group, or one of these.
_BLANK, _SPOILED, _LOADED = -1, -2, -3
_CONTENT: dict[int, Content] = {_BLANK: "blank", _SPOILED: "spoiled", _LOADED: "loaded"}


class Blocks:
    """Holders are counted from the tables that workers were sent, not from the pool's counts."""

    def __init__(self, layout: CacheLayout, live: Mapping[str, Sequence]) -> None:
        self.groups = [
            (g, group) for g, group in enumerate(layout.groups) if group.kind != "unknown"
        ]
        self._stride = len(layout.groups)
        self._windowed = [(g, group) for g, group in self.groups if group.kind != "full"]
        self._null = layout.null_block
        self._live = live
        self._holders = [0] * layout.num_blocks
        self._writer: list[Sequence | None] = [None] * layout.num_blocks
        self._place = array("i", [_BLANK]) * layout.num_blocks
        self._withdrawn: dict[BlockId, Withdrawal] = {}

    def apply(self, journal: PoolJournal, withdrawal: Withdrawal | None) -> list[Conflict]:
        """Call after the step's releases and before its claims."""
        holders, place = self._holders, self._place
        granted = self._still_held([block for block in journal.granted if holders[block]])
        freed = self._still_held([block for block in journal.freed if holders[block]])
        for block in journal.granted:
            place[block] = _BLANK
        for block in journal.loaded:
            if place[block] == _BLANK:
                place[block] = _LOADED
        if self._withdrawn:
            for block in journal.granted:
                self._withdrawn.pop(block, None)
        if withdrawal is not None:
            for block in set(journal.granted).intersection(journal.freed):
                self._withdrawn[block] = withdrawal
        if granted:
            return [Conflict("granted", granted, self.holders_of(granted, self._live.values()))]
        if freed:
            return [Conflict("freed", freed, self.holders_of(freed, self._live.values()))]
        return []

    def adopt(self, sequence: Sequence, copies: Mapping[BlockId, BlockId]) -> list[Stretch]:
        """Take hold of the blocks of a prefix hit, and say what they contain.

        A block that the hit ends inside is read here, through its source if it is a copy, but
        is left for `claim`, since the sequence goes on writing it.
        """
        stretches: list[Stretch] = []
        for g, group in self.groups:
            size, table = group.block_size, sequence.tables[g]
            first = group.first_read(sequence.cached) // size
            sequence.held_from[g] = first
            for block in table[first : sequence.cached // size]:
                self._holders[block] += 1
            last = -(-sequence.cached // size)
            read = table[first:last]
            read += [self._null] * (last - first - len(read))
            if read and copies:
                read[-1] = copies.get(read[-1], read[-1])
            stretches += self._stretches(g, size, first, read, sequence.cached)
        return stretches

    def _stretches(
        self, g: int, size: int, first: int, read: list[BlockId], end: int
    ) -> Iterator[Stretch]:
        stretch = None
        for index, block in enumerate(read, first):
            writer, place = self._writer[block], self._place[block]
            content: Content = "own"
            if place != index * self._stride + g:
                content = "missing" if block == self._null else _CONTENT.get(place, "moved")
            if stretch is not None and stretch.writer is writer and stretch.content == content:
                stretch.blocks.append(block)
                continue
            if stretch is not None:
                stretch.end = index * size
                yield stretch
            withdrawal = self._withdrawn.get(block) if content == "blank" else None
            stretch = Stretch(index * size, end, size, [block], content, writer, withdrawal)
        if stretch is not None:
            yield stretch

    def claim(self, sequence: Sequence, g: int, first: int) -> list[BlockId]:
        """Make `sequence` the writer of its table from index `first`. Returns blocks in use."""
        holders, writer, place, stride = self._holders, self._writer, self._place, self._stride
        taken = []
        at = first * stride + g
        for block in sequence.tables[g][first:]:
            if holders[block] and block != self._null and place[block] != _LOADED:
                taken += self._still_held([block])
            holders[block] += 1
            writer[block] = sequence
            place[block] = at
            at += stride
        writer[self._null], place[self._null] = None, _BLANK
        return taken

    def capacity(self, sequence: Sequence, first: int, limit: int) -> int:
        """How far from position `first` the sequence has real blocks in every group."""
        for g, group in self.groups:
            ahead = sequence.tables[g][first // group.block_size :]
            usable = ahead.index(self._null) if self._null in ahead else len(ahead)
            limit = min(limit, (first // group.block_size + usable) * group.block_size)
        return limit

    def release(self, sequence: Sequence) -> None:
        holders = self._holders
        for g, _ in self.groups:
            for block in sequence.tables[g][sequence.held_from[g] :]:
                holders[block] -= 1

    def spoil(self, blocks: Iterable[BlockId]) -> None:
        for block in blocks:
            if 0 <= block < len(self._place):
                self._place[block] = _SPOILED

    def holders_of(self, blocks: Iterable[BlockId], among: Iterable[Sequence]) -> list[Sequence]:
        wanted = set(blocks) - {self._null}
        return [
            sequence
            for sequence in among
            if any(
                not wanted.isdisjoint(sequence.tables[g][sequence.held_from[g] :])
                for g, _ in self.groups
            )
        ]

    def written_by(self, sequence: Sequence, position: int) -> list[BlockId]:
        """The blocks that still hold what `sequence` wrote from `position` on."""
        return [
            block
            for g, group in self.groups
            for block in sequence.tables[g][position // group.block_size :]
            if self._writer[block] is sequence
        ]

    def _still_held(self, blocks: list[BlockId]) -> list[BlockId]:
        """Blocks leave a window lazily, when the pool wants them: first ask their writers."""
        if not blocks:
            return blocks
        if self._windowed:
            for writer in {self._writer[block] for block in blocks}:
                if writer is not None and self._live.get(writer.request) is writer:
                    self._slide(writer)
            if any(self._holders[block] for block in blocks):
                for sequence in self._live.values():
                    self._slide(sequence)
        return [block for block in blocks if self._holders[block] and block != self._null]

    def _slide(self, sequence: Sequence) -> None:
        # A step in flight may still read what is let go here. Stream order protects it.
        for g, group in self._windowed:
            first = group.first_read(sequence.cursor - sequence.drafts) // group.block_size
            if first > sequence.held_from[g]:
                for block in sequence.tables[g][sequence.held_from[g] : first]:
                    self._holders[block] -= 1
                sequence.held_from[g] = min(first, len(sequence.tables[g]))
