"""Decides when blocks are summed, within a share of the device's time and of the host's.

A launch follows a step's own work on the same stream, and is read with the first output that finds
it done. Steps in between are only noted, and gone through together.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from infersan.events import BlockId, CacheLayout, CacheNews, WorkerSchedule
from infersan.events.content import ChangedLoad, Flaw, Mismatch
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.instrument.vllm.worker.content import sums
from infersan.instrument.vllm.worker.content.prefixes import Places, Prefixes
from infersan.instrument.vllm.worker.content.tables import BlockTables, Row

RULES = ["kv.content"]
# Half of the share is for the turns, and half for hits and for requests that end.
SHARE = 0.01
_BYTES_A_SECOND = {"cuda": 1e12}
_PLAIN_TORCH = 1e9
_SAVED_SECONDS = 10.0  # of a share that went unused, which a burst may spend
_PERIOD = 0.1  # between turns
# The least time, on average, between other launches. Decodes leave half of a burst to prefills.
_PREFILL_PAUSE, _DECODE_PAUSE = 0.02, 0.1
_LARGEST_CACHED = 1 << 24  # tokens; a larger block stands for a state that is never cached
_MOST_UNSENT = 64
_WARM_UP_BLOCKS = 2  # for each row and group
_NO_NEWS = CacheNews()


@dataclass
class _Job:
    step: int
    launches: dict[int, sums.Launch] = field(default_factory=dict)  # by group
    cleared: list[tuple[Row, int]] = field(default_factory=list)  # up to these positions
    # Copies to and from an offload: a slot, a group and a block.
    saves: list[tuple[int, int, BlockId]] = field(default_factory=list)
    loads: list[tuple[int, int, BlockId]] = field(default_factory=list)
    places: dict[int, Places] = field(default_factory=dict)  # of the filled blocks, by group
    done: Any = None  # an event, or None on a CPU

    def is_ready(self, step: int) -> bool:
        return self.step <= step and (self.done is None or self.done.query())


class CachePatrol:
    def __init__(self, recorder: Recorder, worker: Any, runner: Any, rank: WorkerLink) -> None:
        """`runner` is a weak proxy."""
        self._recorder, self._runner, self._rank = recorder, runner, rank
        self._guard = Guard(recorder, "the hook on the cache's content", RULES)
        self._guard.on_trip.append(self._drop)
        self._lock = threading.RLock()  # an output may be read on another thread
        self._layout: CacheLayout | None = None
        self._groups: dict[int, sums.GroupSums] = {}
        self._tables: BlockTables | None = None
        self._prefixes: Prefixes | None = None  # it outlives a reset, as a store does
        self._backlog: list[WorkerSchedule] = []
        self._jobs: deque[_Job] = deque()
        self._unsent: deque[Mismatch] = deque(maxlen=_MOST_UNSENT)
        self._slots: dict[int, int] = {}  # of an offload: the group of each whose sums are known
        self._stored: dict[int, bytes] = {}  # and those sums, once they have been read
        self._restored: set[BlockId] = set()
        self._live: list[BlockId] = []  # what is left of the two rounds
        self._cached: list[BlockId] = []
        self._positions: list[tuple[Row, int]] = []  # when the live blocks' round began
        self._width = 1 + runner.vllm_config.num_speculative_tokens  # of a decoding row
        self._step, self._is_open = 0, False
        self._turn_at = self._launch_at = self._credited = -math.inf
        self._rate = self._credit = 0.0  # bytes a second, and bytes

        self.forget = partial(self._guard, self._forget)
        forget = self._guard.before(self._forget)
        table.WARM_UP.patch(worker, self._guard.before(self._warm_up))
        table.CAPTURE.patch(worker.model_runner, forget)
        table.DUMMY_RUN.patch(worker.model_runner, self._guard.before(self._dummy_run))
        for row in table.SLEEP, table.DISCARD:
            row.patch(worker, forget)
        for row in table.NEW_CACHE, table.WORKER_END:
            row.patch(worker, self._guard.before(self._drop))

    def begin(self, schedule: WorkerSchedule) -> None:
        if self._guard.on:
            if self._is_open:  # a pipeline stage may give no output
                self.end()
            self._is_open = True
            self._backlog.append(schedule)
            if schedule.header.step == 1 and schedule.counts:
                self._guard(self._note_warm_up, schedule.header.cache or _NO_NEWS)

    def _note_warm_up(self, news: CacheNews) -> None:
        """It has written to the first blocks, so zeros cannot show that no step did."""
        if layout := news.layout:
            self._open(layout)
            rows = self._runner.vllm_config.scheduler_config.max_num_seqs
            used = 1 + _WARM_UP_BLOCKS * rows * len(layout.groups)
            affordable = int(self._rate * _SAVED_SECONDS / self._block_bytes)
            for group in self._groups.values():
                group.note_initial(min(used, affordable, layout.num_blocks))

    def end(self) -> Callable[[], list[Mismatch]] | None:
        """Call the result, on any thread, once this step's output has arrived."""
        if not (self._is_open and self._backlog):
            return None
        self._is_open, schedule, now = False, self._backlog[-1], monotonic()
        header, tables, awaited = schedule.header, self._tables, None
        has_news = header.cache or not (
            tables and schedule.counts and header.step < tables.next_end
        )
        if has_news or now >= self._turn_at:
            awaited = self._guard(self._work, schedule, now)
        if not (self._jobs or self._unsent):
            return None
        return lambda: self._guard(self._results, header.step, awaited) or []

    def changed_loads(self) -> list[ChangedLoad]:
        return self._prefixes.take() if self._prefixes else []

    def lend(self, blocks: Iterable[BlockId]) -> None:
        """These free blocks are about to be overwritten, between two steps."""
        self._guard(self._lend, {*blocks})

    def _lend(self, blocks: set[BlockId]) -> None:
        with self._lock:
            if tables := self._catch_up():
                if tables.has_unsummed(blocks):  # as of a request whose end no step has told yet
                    tables.advance_all()
                    self._sum_all_written(tables, _Job(self._step), set())
                tables.hand_out(blocks, self._step + 1)

    def complete(self) -> list[Mismatch]:
        """One full round, between steps. It waits for the device."""
        return self._guard(self._complete) or []

    def _complete(self) -> list[Mismatch]:
        with self._lock, gpu_sync_allowed():
            if tables := self._catch_up():
                tables.advance_all()
                job = _Job(self._step, cleared=_positions([*tables.ending, *tables.rows.values()]))
                blocks = self._in_reach(row for row, _ in job.cleared).union(self._idle())
                tables.ending.clear()
                self._sum_all_written(tables, job, blocks)
            self._read()
            found = [*self._unsent]
            self._unsent.clear()
        return found

    def _sum_all_written(self, tables: BlockTables, job: _Job, checked: set[BlockId]) -> None:
        """Between steps, once the rows have been advanced. It waits for the device."""
        unfinished = tables.unfinished()
        tables.filled.update(unfinished)
        with gpu_sync_allowed():
            self._launch(job, checked | tables.hits)
            for block in unfinished:  # they could only show that nothing was written
                del tables.summed[block]
            self._read()

    def _warm_up(self, *_: Any, **__: Any) -> None:
        self._forget()
        if self._runner.device.type == "cuda":
            sums.warm_up(self._runner.device)

    def _dummy_run(self, *_: Any, **options: Any) -> None:
        if options.get("valid_dummy_state_slots") or options.get("context_len"):  # real blocks
            self._forget()

    def _forget(self, *_: Any, **__: Any) -> None:
        """Any block may be rewritten or unmapped. Requests that run on are no longer followed."""
        with self._lock:
            self._catch_up()
            self._start_over()

    def _start_over(self) -> None:
        self._read()
        self._tables, self._live, self._cached, self._positions = None, [], [], []

    def _drop(self, *_: Any, **__: Any) -> None:
        """The sums hold the cache's memory."""
        with self._lock:
            self._tables, self._groups, self._backlog, self._prefixes = None, {}, [], None
            for known in self._jobs, self._slots, self._stored:
                known.clear()

    def _open(self, layout: CacheLayout) -> BlockTables:
        """At the first step, since the cache gets its final size after the warm-up."""
        runner, config = self._runner, self._runner.vllm_config
        for g, group in enumerate(() if self._groups else layout.groups):
            layers = (
                None if group.kind == "unknown" else sums.layers_of(runner, g, layout.num_blocks)
            )
            if layers is None:
                self._recorder.not_covered(RULES, "cache groups of an unknown kind or layout")
            elif layers and group.block_size <= _LARGEST_CACHED:
                with gpu_sync_allowed():
                    self._groups[g] = sums.GroupSums(runner, layers, group, layout.num_blocks)
        self._counter = self._recorder.counter(f"checks/{RULES[0]}")
        self._rate = SHARE / 2 * _BYTES_A_SECOND.get(runner.device.type, _PLAIN_TORCH)
        self._block_bytes = max((each.block_bytes for each in self._groups.values()), default=1)
        stages = config.parallel_config.pipeline_parallel_size
        self._may_wait = stages == 1
        self._keeps_blocks = config.cache_config.enable_prefix_caching
        depth = max(stages + 1, getattr(config, "max_concurrent_batches", None) or 0)
        groups = {g: layout.groups[g] for g in self._groups}
        return BlockTables(groups, layout.null_block, config.num_speculative_tokens, depth)

    def _catch_up(self) -> BlockTables | None:
        backlog, self._backlog = self._backlog, []
        for schedule in backlog:
            header = schedule.header
            news, self._sender = header.cache, header.sender
            self._layout = (news and news.layout) or self._layout
            if (news and news.is_void) or header.step != self._step + 1:
                self._start_over()
            self._step = header.step
            if self._tables is None and self._layout and (schedule.counts or self._groups):
                self._tables = self._open(self._layout)
            if self._tables:
                self._tables.follow(schedule, news)
                if news and (self._prefixes or news.prefixes):
                    self._follow_prefixes(news, self._tables)
            for slot in news.saved if news else ():
                self._slots.pop(slot, None)
        return self._tables

    def _follow_prefixes(self, news: CacheNews, tables: BlockTables) -> None:
        if not self._prefixes:
            assert self._layout is not None
            groups = {g: self._layout.groups[g] for g in self._groups}
            self._prefixes = Prefixes(groups, self._layout.num_blocks, news.hashed)
        self._prefixes.follow(news, tables.rows)

    def _work(self, schedule: WorkerSchedule, now: float) -> _Job | None:
        """Returns a job whose result the step's output is to wait for."""
        news, is_turn = schedule.header.cache or _NO_NEWS, now >= self._turn_at
        is_prefill = max(schedule.counts.values(), default=0) > self._width
        may_launch = now >= self._launch_at + (0 if is_prefill else _SAVED_SECONDS / 2)
        if not (is_turn or may_launch or news.is_urgent) and schedule.counts:
            return None
        with self._lock:
            if not (tables := self._catch_up()):
                return None
            is_idle = not (schedule.counts or tables.rows)
            is_awaited = is_idle or (self._may_wait and self._rank.waits and bool(tables.hits))
            if not (is_turn or is_awaited or may_launch or news.saved or news.loaded):
                return None
            is_ahead = not all(block in tables.summed for block in news.saved.values())
            if is_turn or is_ahead:
                tables.advance_all()
            elif self._step >= tables.next_end:
                tables.advance_ending(self._step)
            job = _Job(self._step)
            blocks = self._affordable(tables, job, now)
            if is_turn:
                self._turn_at = now + _PERIOD
                blocks |= self._turn(tables, job)
            self._launch(job, blocks, news)
            if job.launches and not is_turn:
                pause = _PREFILL_PAUSE if is_prefill else _DECODE_PAUSE
                self._launch_at = min(max(self._launch_at, now - _SAVED_SECONDS), now) + pause
            return job if is_awaited else None

    def _affordable(self, tables: BlockTables, job: _Job, now: float) -> set[BlockId]:
        """The hits and then the requests that end. A hit that is left out waits for its turn."""
        most = self._rate * _SAVED_SECONDS
        self._credit = min(most, self._credit + self._rate * min(now - self._credited, most))
        self._credited = now
        blocks: set[BlockId] = set()
        if self._credit > 0:
            blocks = tables.hits & tables.summed.keys()
            job.cleared += _positions(tables.admitted)
        while tables.ending and self._credit - len(blocks) * self._block_bytes > most / 2:
            row = tables.ending.popleft()
            blocks |= self._in_reach([row])
            job.cleared.append((row, row.end))
        self._credit -= len(blocks) * self._block_bytes
        return blocks

    def _turn(self, tables: BlockTables, job: _Job) -> set[BlockId]:
        count = math.ceil(self._rate * _PERIOD / self._block_bytes / 2)
        if not self._live:
            self._positions = _positions(tables.rows.values())
            self._live = [*self._in_reach(tables.rows.values())]
        self._cached = self._cached or self._idle()
        blocks = {*self._live[-count:], *self._cached[-count:]}
        del self._live[-count:], self._cached[-count:]
        if not self._live:
            job.cleared += self._positions
        return blocks

    def _in_reach(self, rows: Iterable[Row]) -> set[BlockId]:
        assert self._tables is not None
        return set().union(*map(self._tables.in_reach, rows)) & self._tables.summed.keys()

    def _idle(self) -> list[BlockId]:
        assert self._tables is not None
        return [*self._tables.summed.keys() - self._tables.tails] if self._keeps_blocks else []

    def _launch(self, job: _Job, blocks: set[BlockId], news: CacheNews = _NO_NEWS) -> None:
        assert self._tables is not None
        tables, summed = self._tables, self._tables.summed
        filled, loaded, hits = tables.filled, tables.loaded, tables.hits
        tables.filled, tables.loaded, tables.hits, tables.admitted = {}, set(), set(), []
        for g, group in self._groups.items():
            new = [block for block, its in filled.items() if its == g]
            old = [block for block in blocks if summed.get(block) == g]
            if new or old:
                written = [block not in loaded for block in new]
                reused = [tables.before.pop(block, None) == g for block in new]
                hit = [*hits.intersection(old)]
                job.launches[g] = sums.Launch(
                    new, written, reused, old, hit, group.start(new + old)
                )
                if self._prefixes and new:
                    job.places[g] = self._prefixes.of(new, tables.tails)
        summed.update(filled)
        for block, slot in news.loaded.items():
            if slot in self._slots:
                tables.before.pop(block, None)
                tables.coming[block] = g = self._slots[slot]
                job.loads.append((slot, g, block))
        for slot, block in news.saved.items():
            if block in summed and block not in tables.tails:
                self._slots[slot] = g = summed[block]
                job.saves.append((slot, g, block))
        if job.launches and self._runner.device.type != "cpu":
            job.done = torch.Event(self._runner.device)
            job.done.record()
        if job.launches or job.cleared or job.loads or job.saves:
            self._jobs.append(job)

    def _results(self, step: int, awaited: _Job | None) -> list[Mismatch]:
        """Not of a later step, whose own output may bring another rule's word on the cause."""
        if awaited and awaited.done is not None:
            awaited.done.synchronize()
        with self._lock:
            self._read(step)
            found = [*self._unsent]
            self._unsent.clear()
        if self._sender.relayed:
            return found
        for mismatch in found:
            self._rank.send(mismatch)
        return []

    def _read(self, until: int | None = None) -> None:
        """What is ready, up to a step. Without one it waits for all."""
        while self._jobs and (until is None or self._jobs[0].is_ready(until)):
            job = self._jobs.popleft()
            for slot, g, block in job.loads:
                self._groups[g].kept[block] = np.frombuffer(self._stored[slot], np.uint32)
                self._restored.add(block)
            self._compare(job)
            for g, places in job.places.items():
                assert self._prefixes is not None
                new, written = job.launches[g].filled, job.launches[g].written
                self._prefixes.compare(g, places, self._groups[g].kept[new], written)
            for slot, g, block in job.saves:
                self._stored[slot] = self._groups[g].kept[block].tobytes()
            for row, position in job.cleared:
                row.clean = max(row.clean, position)

    def _compare(self, job: _Job) -> None:
        assert self._tables is not None
        launches = [(self._groups[g], launch) for g, launch in job.launches.items()]
        found: dict[Flaw, dict[BlockId, list[str]]] = {}
        for group, launch in launches:
            self._restored.difference_update(launch.filled)
            for flaw, block, layers in group.read(launch):
                is_back = flaw == "changed" and block in self._restored
                found.setdefault("restored" if is_back else flaw, {})[block] = layers
            self._restored.difference_update(launch.checked)
            self._recorder.counts[self._counter] += len(launch.filled) + len(launch.checked)
        if not found:
            return
        readers = partial(self._tables.readers, later=self._backlog)
        seen = [
            Mismatch(job.step, flaw, by_block, readers(by_block, was_right=flaw == "changed"))
            for flaw, by_block in found.items()
        ]
        # A cache that was cleared after a reset, of which a worker learns only with a step.
        is_idle = any(each.flaw == "changed" and not each.readers for each in seen)
        if is_idle and all(group.is_blank(launch) for group, launch in launches):
            return
        self._unsent += seen
        for group, launch in launches:
            group.accept(launch)


def _positions(rows: Iterable[Row]) -> list[tuple[Row, int]]:
    return [(row, row.end) for row in rows]
