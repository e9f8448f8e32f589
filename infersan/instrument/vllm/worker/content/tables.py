"""A worker's account, kept from its schedules, of which blocks no step may write any more."""

import itertools
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Reversible
from dataclasses import dataclass

from infersan.events import BlockId, CacheGroup, CacheNews, RequestId, Tables, WorkerSchedule
from infersan.events.content import Reader
from infersan.ids import LONGEST, shorten

_MOST_PARTED = 512
_RECENT_STEPS = 8
_COLUMNS = 1 << 32


@dataclass(slots=True, eq=False)
class Row:
    """A request, from its admission to its finish or preemption."""

    request: RequestId
    name: str
    admitted: int  # the step
    cached: int
    prompt_end: int
    limit: int  # it computes no position from here on
    base: int  # its columns are numbered from here, apart from every other row's
    tables: dict[int, list[BlockId]]  # by group
    full: dict[int, int]  # by group, the columns that it has finished with
    clean: int  # it has read no damaged block before this position
    end: int  # of its last step that is known
    sources: Collection[BlockId] = ()  # its hit is a copy of these


class BlockTables:
    def __init__(
        self, groups: Mapping[int, CacheGroup], null: BlockId, drafts: int, depth: int
    ) -> None:
        """A step has up to `drafts` for a row, and `depth` steps may be in flight."""
        self._groups, self._null = groups, null
        self._drafts, self._slack = drafts, drafts * depth
        self._bases = itertools.count(_COLUMNS, _COLUMNS)
        self._granted: dict[BlockId, int] = {}  # the step
        self._writers: dict[BlockId, int] = {}  # the number of a row's column
        self._parted: deque[Row] = deque(maxlen=_MOST_PARTED)
        self.recent: deque[WorkerSchedule] = deque(maxlen=_RECENT_STEPS)
        self.rows: dict[RequestId, Row] = {}
        self._ends: dict[RequestId, int] = {}  # the first step in which each may reach its limit
        self.next_end = sys.maxsize  # the least of those
        # These map blocks to their groups.
        self.summed: dict[BlockId, int] = {}
        self.before: dict[BlockId, int] = {}  # handed out again, with the sum of their last use
        self.coming: dict[BlockId, int] = {}  # from an offload, with a known sum
        self.filled: dict[BlockId, int] = {}  # to be summed
        self.loaded: set[BlockId] = set()  # those of them that a connector wrote
        self.tails: set[BlockId] = set()  # left unfinished, so only a partial hit reads them
        # To be checked.
        self.hits: set[BlockId] = set()
        self.admitted: list[Row] = []  # whose hits those are
        self.ending: deque[Row] = deque(maxlen=_MOST_PARTED)

    def follow(self, schedule: WorkerSchedule, news: CacheNews | None) -> None:
        """Call for each step in turn, once it has been queued on the device."""
        header = schedule.header
        if news or schedule.finished:
            for request in (*schedule.finished, *(news.preempted if news else ())):
                self._release(request)
        if news:
            self.hand_out({*news.granted}, header.step)
        for block in header.scrub or ():
            self._forget(block)
        self.recent.append(schedule)
        if schedule.finished and max(map(len, schedule.finished)) > LONGEST:
            for running in self.rows.values():
                _locate(running, self.recent)
            self.recent.clear()  # so as not to keep the id
        if any(schedule.appended):
            rows = zip(schedule.running, schedule.starts, schedule.appended, strict=True)
            for request, start, tables in itertools.compress(rows, schedule.appended):
                if tables and (row := self.rows.get(request)):
                    self._append(row, tables)
                    self._advance(row, start, schedule)
        if news:
            for each in schedule.new_requests:
                row = self._admit(each.request, each.start, each.tables, schedule, news)
                self._advance(row, each.start, schedule)
            for g, blocks in news.detached.items():
                if g in self._groups:
                    self.filled.update((b, g) for b in blocks if b not in self._writers)

    def advance_all(self) -> None:
        """Otherwise a row is looked at only when it gets a block."""
        self._ends = {}
        self._advance_these(self.rows)

    def advance_ending(self, step: int) -> None:
        """In a large batch some row may end in every step."""
        due = {request for request, end in self._ends.items() if end <= step}
        for request in due:
            del self._ends[request]
        self._advance_these(due)

    def _advance_these(self, requests: Collection[RequestId]) -> None:
        self.next_end = min(self._ends.values(), default=sys.maxsize)
        for schedule in [*self.recent][-1:]:
            starts = dict(zip(schedule.running, schedule.starts, strict=True))
            starts.update((each.request, each.start) for each in schedule.new_requests)
            for request in filter(starts.__contains__, requests):
                self._advance(self.rows[request], starts[request], schedule)

    def unfinished(self) -> dict[BlockId, int]:
        """The attention blocks that rows have begun to write, and their groups."""
        return {
            block: g
            for row in self.rows.values()
            for g, group in self._groups.items()
            for block in row.tables[g][row.full[g] : -(-row.end // group.block_size)]
            if group.kind != "recurrent" and block in self._writers
        }

    def has_unsummed(self, blocks: set[BlockId]) -> bool:
        """Whether a row that still counts as running was given one of these, and it has no sum."""
        open_ = {b for b in blocks if b in self._writers and b not in self.summed}
        tables = (table for row in self.rows.values() for table in row.tables.values())
        return bool(open_) and not all(map(open_.isdisjoint, tables))

    def in_reach(self, row: Row) -> Iterator[BlockId]:
        """What it may have read since it was last known to be clean."""
        read = (its[self._columns(row, g, row.clean)] for g, its in row.tables.items())
        return itertools.chain.from_iterable(read)

    def readers(
        self, blocks: Collection[BlockId], later: list[WorkerSchedule], *, was_right: bool
    ) -> list[Reader]:
        """`later` has the steps that have yet to be followed."""
        readers, steps, wanted = [], [*self.recent, *later], {*blocks}
        for row in (*self._parted, *self.rows.values()):
            if wanted.isdisjoint(itertools.chain(row.sources, *row.tables.values())):
                continue
            if is_live := self.rows.get(row.request) is row:
                _locate(row, steps)
            is_running = is_live and row.end < row.limit
            copied = row.sources if row.clean == row.cached else ()
            starts = {block: row.clean for block in copied if block in blocks}
            for g, table in row.tables.items():
                size = self._groups[g].block_size
                read = self._columns(row, g, row.clean if was_right else row.cached)
                for column, block in enumerate(table[read], read.start):
                    if block in blocks and self._holds(row, block, column):
                        read_from = max(row.clean, min((column + 1) * size, row.end - 1))
                        starts[block] = read_from if was_right else column * size
            starts = {b: max(at, row.cached) for b, at in starts.items()}
            if starts and (is_running or min(starts.values()) < row.end):
                extent = row.prompt_end, row.end, is_running
                readers.append(Reader(row.request, row.name, row.admitted, starts, *extent))
        return readers

    def _holds(self, row: Row, block: BlockId, column: int) -> bool:
        is_own = self._writers.get(block) == row.base + column
        return is_own or self._granted.get(block, 0) <= row.admitted

    def _columns(self, row: Row, g: int, position: int) -> slice:
        """Of the states that a row leaves behind it reads none, only the one that it hit."""
        group = self._groups[g]
        last = row.cached // group.block_size if group.kind == "recurrent" else None
        return slice(self._first(g, position), last)

    def _first(self, g: int, position: int) -> int:
        group = self._groups[g]
        return group.first_read(position) // group.block_size

    def hand_out(self, blocks: set[BlockId], step: int) -> None:
        self._granted.update(dict.fromkeys(blocks, step))
        for block in blocks:
            group = self.summed.get(block, -1)
            self._forget(block)
            self.before[block] = group

    def _forget(self, block: BlockId) -> None:
        for known in self.summed, self.before, self.coming, self.filled, self._writers:
            known.pop(block, None)
        self.tails.discard(block)

    def _admit(
        self,
        request: RequestId,
        start: int,
        tables: Tables,
        schedule: WorkerSchedule,
        news: CacheNews,
    ) -> Row:
        self._release(request)  # a streaming session returns without leaving
        header, (known, longest) = schedule.header, news.lengths[request]
        full = {g: start // group.block_size for g, group in self._groups.items()}
        held = {g: [*tables[g][:column]] for g, column in full.items()}
        identity = request, (header.names or {}).get(request, request), header.step
        extent = start, known - 1, longest - 1, next(self._bases)
        self.rows[request] = row = Row(*identity, *extent, held, full, start, start)
        for g, column in full.items():
            self._hit(g, held[g][self._first(g, start) :])
            own = tables[g][column:]
            if own and own[0] in news.copies:
                row.sources = [*row.sources, news.copies[own[0]]]
            # It goes on writing a block that was copied or loaded for it, or that it had before.
            begun = own[:1] if start % self._groups[g].block_size else []
            for block in begun + [b for b in own if b in self.summed or b in self.filled]:
                self._forget(block)
        self.hits.update(row.sources)
        self.admitted.append(row)
        self._append(row, tuple(its[full.get(g, 0) :] for g, its in enumerate(tables)))
        return row

    def _hit(self, g: int, blocks: list[BlockId]) -> None:
        self.hits.update(blocks)
        unknown = {*blocks}.difference(self.summed).difference(self._writers)
        for block in unknown.difference(self.filled) - {self._null}:
            if self.coming.pop(block, None) == g:
                self.summed[block] = g
            else:
                self.filled[block] = g
                self.loaded.add(block)

    def _append(self, row: Row, tables: Tables) -> None:
        for g, table in row.tables.items():
            self._writers.update(zip(tables[g], itertools.count(row.base + len(table))))
            table += tables[g]

    def _advance(self, row: Row, start: int, schedule: WorkerSchedule) -> None:
        request, step = row.request, schedule.header.step
        count = schedule.counts[request]
        own = count - len(schedule.drafts.get(request, ()))
        # A scheduler that speculates counts the drafts in flight as accepted.
        is_exact = not self._drafts or start + own <= row.prompt_end + 1
        settled = start + own if is_exact else start - self._slack
        row.end = start + own
        for g, group in self._groups.items():
            # A state stays in use until a step has run in a later block.
            self._finish(row, g, (settled - (group.kind == "recurrent")) // group.block_size)
        if start + count >= row.limit:
            self.ending.append(row)
        else:
            left = 0 if row.end <= row.prompt_end else row.limit - start - count
            self._ends[request] = end = step + max(1, left // (1 + self._drafts))
            self.next_end = min(self.next_end, end)

    def _finish(self, row: Row, g: int, columns: int) -> list[BlockId]:
        """Returns the blocks before that column that were still open."""
        if columns <= (first := row.full[g]):
            return []
        row.full[g], writers = columns, self._writers
        entries = enumerate(row.tables[g][first:columns], row.base + first)
        blocks = [b for number, b in entries if writers.get(b) == number and b != self._null]
        self.filled.update(dict.fromkeys(blocks, g))
        return blocks

    def _release(self, request: RequestId) -> None:
        if row := self.rows.pop(request, None):
            self._ends.pop(request, None)
            _locate(row, self.recent)
            for g, table in row.tables.items():
                self._finish(row, g, row.end // self._groups[g].block_size)
                self.tails.update(self._finish(row, g, len(table)))
            row.request = shorten(request)  # a client can make an id long
            self._parted.append(row)
            if row.clean < row.end:
                self.ending.append(row)


def _locate(row: Row, steps: Reversible[WorkerSchedule]) -> None:
    request = row.request
    last = next((step for step in reversed(steps) if request in step.counts), None)
    if last and last.header.step > row.admitted and request in last.running:
        start = last.starts[last.running.index(request)]
        row.end = start + last.counts[request] - len(last.drafts.get(request, ()))
