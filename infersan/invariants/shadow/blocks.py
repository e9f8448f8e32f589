"""The ledger's account of each block: who holds it, who wrote it, and for which positions."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby

from infersan.events import BlockId, CacheLayout, PoolJournal, Tables
from infersan.invariants.shadow import openings, recurrence
from infersan.invariants.shadow.facts import (
    Conflict,
    Content,
    Dispatched,
    Snapshot,
    Stretch,
    Withdrawal,
)
from infersan.invariants.shadow.incident import Incident
from infersan.invariants.shadow.sequence import Sequence

# A block's place is its index in its writer's table, combined with the group, or one of these.
_BLANK, _SPOILED, _LOADED, _LOST, _UNKNOWN = -1, -2, -3, -4, -5
_CONTENT: dict[int, Content] = {
    _BLANK: "blank",
    _SPOILED: "spoiled",
    _LOADED: "loaded",
    _LOST: "lost",
    _UNKNOWN: "unknown",
}
OVERWRITTEN = "overwritten"
_MOST_FLAWS = 8  # remembered of one block; a hit on an older one is then a new violation
_FEW_TOKENS = 64  # a sealed writer that keeps no more is not trimmed again
_LARGEST_CACHED = 1 << 24  # a larger block stands for a state that is never cached


class Blocks:
    """Holders are counted from the tables that workers were sent, not from the pool's counts."""

    def __init__(self, layout: CacheLayout, live: Mapping[str, Sequence], *, is_new: bool) -> None:
        self.groups = [
            (g, group) for g, group in enumerate(layout.groups) if group.kind != "unknown"
        ]
        self._sizes = [0 if g.kind == "unknown" else g.block_size for g in layout.groups]
        self._recurrent = [group.kind == "recurrent" for group in layout.groups]
        self._stride = len(layout.groups)
        self._windowed = [(g, group) for g, group in self.groups if group.kind != "full"]
        self._null = layout.null_block
        self._has_loads = layout.has_loads
        self._live = live
        self._holders = [0] * layout.num_blocks
        self._writer: list[Sequence | None] = [None] * layout.num_blocks
        self._place = [_BLANK if is_new else _UNKNOWN] * layout.num_blocks
        self._withdrawn: dict[BlockId, Withdrawal] = {}
        self._copies: dict[BlockId, Snapshot] = {}
        # For each block that a violation names: its incident, by what is wrong with the block.
        self.incidents: dict[BlockId, dict[object, Incident]] = {}
        # A loaded block has no writer, so its first reader says which place it holds.
        self._read_as = [_BLANK] * layout.num_blocks
        self._read_in = [0] * layout.num_blocks  # the step
        self.granted_in = array("q", [0]) * layout.num_blocks
        self._openings = openings.Openings(layout.num_blocks)

    def apply(
        self, journal: PoolJournal, withdrawal: Withdrawal | None, step: int
    ) -> Conflict | None:
        """Call after the step's releases and before its claims."""
        holders, place, writers = self._holders, self._place, self._writer
        granted = []
        for block in journal.granted:
            if self.granted_in[block] != step:
                self.granted_in[block] = step
                self._openings.keep(block, self._opening(block))
            place[block] = _BLANK
            if (writer := writers[block]) and writer.until_trim:
                self._count_down(writer)
            if holders[block]:
                granted.append(block)
        for block in journal.loaded:
            if place[block] == _BLANK:
                place[block], self._read_as[block] = _LOADED, _BLANK
        if self._withdrawn or self._copies or self.incidents:
            for block in journal.granted:
                self.incidents.pop(block, None)
                self._copies.pop(block, None)
                self._withdrawn.pop(block, None)
        if withdrawal is not None:
            for block in set(journal.granted).intersection(journal.freed):
                self._withdrawn[block] = withdrawal
        if granted and (granted := self.still_held(granted)):
            return Conflict("granted", granted, self.holders_of(granted, self._live.values()))
        if journal.freed and (freed := self.still_held([b for b in journal.freed if holders[b]])):
            return Conflict("freed", freed, self.holders_of(freed, self._live.values()))
        return None

    def must_differ(self, block: BlockId, *, from_blank: bool) -> bool:
        """Whether its writer cannot have left it with zeros, or else with its last use's bytes."""
        tokens = self._opening(block)
        if from_blank:
            return openings.cannot_be_blank(tokens)
        return self._openings.differ(block, tokens)

    def _opening(self, block: BlockId) -> "array[int]":
        writer, place = self._writer[block], self._place[block]
        if writer is None or place < 0:
            return array("i")
        column, g = divmod(place, self._stride)
        start = column * self._sizes[g]
        end = start + min(openings.WIDTH, self._sizes[g])
        if (copy := self._copies.get(block)) and copy.writer is writer:
            end = min(end, copy.written or 0)
        return writer.written_in(start, end)

    def is_condemned(self, block: BlockId) -> bool:
        """Whether an earlier finding has already given up what the block holds."""
        writer, place = self._writer[block], self._place[block]
        if writer is None or place < 0:
            return place in (_SPOILED, _LOST)
        column, g = divmod(place, self._stride)
        return writer.bad_from < (column + 1) * self._sizes[g]

    def suspects(self) -> list[BlockId]:
        """All that a finding has named or given up, and that have not been handed out since."""
        blocks = (block for block in range(len(self._place)) if block != self._null)
        return [block for block in blocks if block in self.incidents or self.is_condemned(block)]

    def snapshot(self, block: BlockId, step: Dispatched) -> Snapshot:
        """What a block holds before `step` runs."""
        writer, place = self._writer[block], self._place[block]
        written: int | None = 0
        if writer is not None and place >= 0:
            written = writer.written
            column, g = divmod(place, self._stride)
            if (copy := self._copies.get(block)) and copy.writer is writer:
                written = copy.written
            elif self._recurrent[g]:
                written = recurrence.length_before(step, writer, column, self._sizes[g])
        return Snapshot(block, writer, place, written)

    def copy(self, source: Snapshot, to: BlockId) -> None:
        """A copy may be made only to be cached, and then is in no request's table."""
        self._writer[to], self._place[to] = source.writer, source.place
        self._copies[to], self._read_as[to] = source, _BLANK
        if incidents := self.incidents.get(source.block):
            self.incidents[to] = {**incidents}
        if (writer := source.writer) and writer.blocks is not None:
            writer.blocks.append(to)
            if writer.until_trim:
                self._count_down(writer)

    def detach(self, sequence: Sequence, g: int, length: int, block: BlockId) -> Snapshot:
        """`block` is to hold the state of `sequence` after `length` tokens."""
        place = (length - 1) // self._sizes[g] * self._stride + g
        self.copy(state := Snapshot(block, sequence, place, length), block)
        return state

    def adopt(
        self, sequence: Sequence, copies: Mapping[BlockId, Snapshot], step: Dispatched
    ) -> list[Stretch]:
        """Take hold of the blocks of a prefix hit, and say what they contain.

        A block that the hit ends inside is read here, through its source if it is a copy, but
        is left for `claim`, since the sequence goes on writing it.
        """
        stretches: list[Stretch] = []
        holders, end = self._holders, sequence.cached
        for g, group in self.groups:
            size, table, earlier = group.block_size, sequence.tables[g], len(stretches)
            first, last = group.first_read(end) // size, -(-end // size)
            sequence.held_from[g] = first
            for block in table[first : end // size]:
                holders[block] += 1
            read = table[first:last]
            read += [self._null] * (last - first - len(read))
            if read and (self._recurrent[g] or read[-1] in copies):
                block = read.pop()
                source = copies.get(block) or self.snapshot(block, step)
                content = self._content(source.block, source.place, (last - 1) * self._stride + g)
                tail = Stretch((last - 1) * size, end, size, [source.block], content, source.writer)
                tail.frozen_at, tail.recurrent = source.written, self._recurrent[g]
                tail.withdrawal = self._withdrawn.get(source.block) if content == "blank" else None
                stretches.append(tail)
            stretches += self._stretches(g, size, first, read, end)
            for stretch in stretches[earlier:]:
                if stretch.content == "loaded" and not self._keeps_place(g, stretch, step.step):
                    stretch.content = "aliased"
        return stretches

    def _keeps_place(self, g: int, loaded: Stretch, step: int) -> bool:
        place, kept = loaded.start // loaded.block_size * self._stride + g, True
        for block in loaded.blocks:
            if self._read_as[block] == _BLANK:
                self._read_as[block], self._read_in[block] = place, step
            kept &= self._read_as[block] == place
            place += self._stride
        return kept

    def repoint(self, sequence: Sequence, tables: Tables) -> list[tuple[int, int]]:
        """Put other blocks in a running sequence's tables. Returns the group and entry of each."""
        entries = []
        for g, _ in self.groups:
            table = sequence.tables[g]
            for entry, (old, new) in enumerate(zip(table, tables[g], strict=False)):
                if old != new:
                    self._holders[old] -= 1
                    self._holders[new] += 1
                    table[entry] = new
                    entries.append((g, entry))
        return entries

    def contents(self, sequence: Sequence, entries: list[tuple[int, int]]) -> list[Stretch]:
        """What the blocks at these entries of its tables contain, as for a hit."""
        stretches: list[Stretch] = []
        for (g, _), run in groupby(enumerate(entries), lambda e: (e[1][0], e[1][1] - e[0])):
            columns = [entry for _, (_, entry) in run]
            read = sequence.tables[g][columns[0] : columns[-1] + 1]
            stretches += self._stretches(g, self._sizes[g], columns[0], read, sequence.cursor)
        return stretches

    def _stretches(
        self, g: int, size: int, first: int, read: list[BlockId], end: int
    ) -> Iterator[Stretch]:
        writer_of, place_of = self._writer, self._place
        writers, places = [writer_of[b] for b in read], [place_of[b] for b in read]
        wanted = range(first * self._stride + g, (first + len(read)) * self._stride, self._stride)
        contents: list[Content] = ["own"] * len(read)
        if places != list(wanted) or self._null in read:
            contents = list(map(self._content, read, places, wanted))
        elif read and writers.count(writers[0]) == len(read):  # the usual hit, in one piece
            stop = min(end, (first + len(read)) * size)
            yield Stretch(first * size, stop, size, read, "own", writers[0])
            return
        at = 0
        for (writer, content), run in groupby(zip(writers, contents, strict=True)):
            blocks = read[at : at + len(list(run))]
            start, at = (first + at) * size, at + len(blocks)
            withdrawal = self._withdrawn.get(blocks[0]) if content == "blank" else None
            stop = min(end, (first + at) * size)
            yield Stretch(start, stop, size, blocks, content, writer, withdrawal)

    def _content(self, block: BlockId, place: int, wanted: int) -> Content:
        if block == self._null:
            return "missing"
        return "own" if place == wanted else _CONTENT.get(place, "moved")

    def claim(self, sequence: Sequence) -> list[BlockId]:
        """Make a new sequence the writer of its blocks past its hit. Returns those in use."""
        rest: list[list[BlockId]] = [[] for _ in sequence.tables]
        for g, group in self.groups:
            table, first = sequence.tables[g], sequence.cached // group.block_size
            rest[g] = table[first:]
            del table[first:]
            if not self._recurrent[g]:  # whose table has gaps on purpose
                sequence.backed[g] = len(table) * group.block_size
        return self.append(sequence, tuple(rest))

    def append(self, sequence: Sequence, appended: Tables) -> list[BlockId]:
        """Extend its tables, and make it the writer of the new blocks. Returns those in use."""
        holders, writer, place, stride = self._holders, self._writer, self._place, self._stride
        null, taken = self._null, []
        for g, size in enumerate(self._sizes):
            table, blocks = sequence.tables[g], appended[g]
            at = len(table) * stride + g
            if size:
                if sequence.backed[g] == len(table) * size:  # else a gap came before
                    usable = blocks.index(null) if null in blocks else len(blocks)
                    sequence.backed[g] += usable * size
                for block in blocks:
                    if holders[block] and block != null and not self._is_load(block, at):
                        taken += self._contest(sequence, g, block)
                    holders[block] += 1
                    writer[block] = sequence
                    place[block] = at
                    at += stride
            table += blocks
        return taken

    def _is_load(self, block: BlockId, place: int) -> bool:
        """Whether it is a loaded block that nobody reads as another place than this."""
        if self._place[block] == _UNKNOWN:
            return self._has_loads
        return self._place[block] == _LOADED and self._read_as[block] in (_BLANK, place)

    def _contest(self, sequence: Sequence, g: int, block: BlockId) -> list[BlockId]:
        column, group = divmod(self._place[block], self._stride)
        table = sequence.tables[g]
        if self._recurrent[g] and self._writer[block] is sequence and group == g:
            spare = (sequence.cursor - sequence.drafts - 1) // self._sizes[g] < column < len(table)
            if spare and table[column] == block:  # a slot for drafts moves up with a long prefill
                table[column] = self._null
                self._holders[self._null] += 1
                self._holders[block] -= 1
        return self.still_held([block])

    def release(self, sequence: Sequence) -> None:
        holders = self._holders
        for g, _ in self.groups:
            for block in sequence.tables[g][sequence.held_from[g] :]:
                holders[block] -= 1

    def seal(self, sequence: Sequence) -> None:
        """Keep of a released sequence only what a later hit on its blocks needs."""
        blocks = [*chain(sequence.blocks or (), *sequence.tables)]
        sequence.seal()
        self._trim(sequence, [] if sequence.unknown else blocks)

    def _count_down(self, writer: Sequence) -> None:
        writer.until_trim -= 1
        if not writer.until_trim:
            self._trim(writer, writer.blocks or ())

    def _trim(self, writer: Sequence, blocks: Iterable[BlockId]) -> None:
        """It is done again when half of the blocks may be gone, so the cost a block is constant."""
        left, covered, columns = array("i"), [], set()
        for block in set(blocks) - {self._null}:
            if self._writer[block] is writer and self._place[block] >= 0:
                column, g = divmod(self._place[block], self._stride)
                size = self._sizes[g]
                if column * size < writer.cursor and size <= _LARGEST_CACHED:
                    left.append(block)
                    covered.append((column * size, column * size + size))
                    if self._recurrent[g]:
                        columns.add(column)
        spans: list[tuple[int, int]] = []
        for start, end in sorted(covered):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        writer.keep(spans, columns)
        if sum(end - start for start, end in spans) > _FEW_TOKENS:
            writer.blocks, writer.until_trim = left, len(left) // 2 + 1
        else:
            writer.blocks, writer.until_trim = None, 0

    def forget(self, blocks: Iterable[BlockId]) -> None:
        """A stranger writes these. It is not counted as their holder, since nothing says when
        they leave its window."""
        for block in blocks:
            self._writer[block], self._place[block] = None, _UNKNOWN

    def spoil(self, blocks: Iterable[BlockId]) -> None:
        for block in blocks:
            if 0 <= block < len(self._place):
                self._place[block] = _SPOILED

    def blame(self, blocks: Iterable[BlockId], flaw: object, incident: Incident) -> None:
        """It holds until a block is handed out again."""
        for block in blocks:
            if 0 <= block < len(self._place) and block != self._null:
                (flaws := self.incidents.setdefault(block, {})).setdefault(flaw, incident)
                if len(flaws) > _MOST_FLAWS:
                    del flaws[next(iter(flaws))]

    def damaged_by(self, block: BlockId) -> Incident | None:
        """The incident that overwrote the block, or whose victim wrote it."""
        writer, place = self._writer[block], self._place[block]
        if place == _SPOILED:
            return self.incidents.get(block, {}).get(OVERWRITTEN)
        if writer is None or place < 0 or block == self._null:
            return None
        column, g = divmod(place, self._stride)
        return writer.incident if writer.bad_from < (column + 1) * self._sizes[g] else None

    def lose(self, step: int) -> list[BlockId]:
        """Memory was discarded before `step`. Returns the blocks that had something by then."""
        lost = [
            block
            for block, (writer, place) in enumerate(zip(self._writer, self._place, strict=True))
            if (place >= 0 and writer and writer.admitted < step and block != self._null)
            or (place == _LOADED and self._read_as[block] != _BLANK and self._read_in[block] < step)
        ]
        for block in lost:
            self._place[block] = _LOST
        return lost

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

    def writers_of(self, blocks: Iterable[BlockId]) -> set[Sequence]:
        return {writer for block in blocks if (writer := self._writer[block])}

    def left_by(self, writers: set[Sequence]) -> list[BlockId]:
        return [block for block, writer in enumerate(self._writer) if writer in writers]

    def written_by(self, sequence: Sequence, position: int) -> list[BlockId]:
        """The blocks that still hold what `sequence` wrote from `position` on."""
        tabled = (
            block
            for g, group in self.groups
            for block in sequence.tables[g][position // group.block_size :]
        )
        return [block for block in (*tabled, *self._copies) if self._writer[block] is sequence]

    def still_held(self, blocks: list[BlockId]) -> list[BlockId]:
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
