"""Checks each step's device tensors in one launch, whose answer is ready with the step's output.

The launch follows the step's first logits: by then the model has run, and no drafter has yet
overwritten its positions, slots and top-k indices. A check counts once its receipt has come.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from infersan.events import StepHeader, WorkerSchedule
from infersan.events.device import Look, Sighting
from infersan.instrument.hooks import Guard
from infersan.instrument.kernels import step_check
from infersan.instrument.kernels.step_check_layout import EXPONENTS, UNSEEN, Page, Selection
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.device import coverage, evidence, zeroing
from infersan.instrument.vllm.worker.device.batches import V1Batches, V2Batches
from infersan.instrument.vllm.worker.device.coverage import FINITE, INDICES, RULES, SLOTS
from infersan.instrument.vllm.worker.device.dummies import Dummies, Touched
from infersan.instrument.vllm.worker.device.expectations import Expectations, Expected
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.instrument.vllm.worker.runner_v2 import V2Reader
from infersan.patches import Call, around, unbound

_SPARE_PAGES = 6


class _Launch(Struct, gc=False):
    page: Page
    ticket: int
    header: StepHeader
    expected: Expected
    logit_edges: Any  # where each row's logits begin
    # What it is to examine.
    rows: int
    lines: int
    tokens: int
    dummies: Touched | None  # copied out ahead of it, so the receipt stands for them too


class DeviceWatch:
    def __init__(self, recorder: Recorder, worker: Any, reader: RunnerReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._guard = Guard(recorder, "the hook on device tensors", RULES)
        self._zeroing_guard = Guard(recorder, "the zeroing of blocks", [FINITE])
        self._ready = False
        self._expectations: Expectations | None = None
        self._due = False  # a live step has begun and has not been checked
        self._launch: _Launch | None = None
        self._unproven: deque[_Launch] = deque()  # their steps' outputs came without a receipt
        self._unanswered: deque[tuple[Any, _Launch]] = deque()
        if not set(RULES) & set(reader.rank.rules):
            return
        # Ahead of vLLM's warm-up, which ends by forbidding syncs and further compilation.
        table.WARM_UP.patch(worker, self._guard.before(self._prepare))
        for row in table.DUMMY_RUN, table.CAPTURE:
            row.patch(worker.model_runner, around(self._on_idle))

    def _on_idle(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """An idle data-parallel rank's batch, a health probe, or a capture on a live server."""
        if self._expectations is None or not (self._guard.on and self._counts_slots):
            return call(*args, **kwargs)
        if kwargs.get("valid_dummy_state_slots") or kwargs.get("context_len"):
            self._recorder.not_covered([SLOTS], "warm-ups that ask for real blocks")
            return call(*args, **kwargs)
        with self._dummies.watching():
            return call(*args, **kwargs)

    def _prepare(self, *_: Any, **__: Any) -> None:
        if self._ready:
            return
        runner: Any = self._reader.itself()
        recorder, config, rules = self._recorder, runner.vllm_config, self._reader.rank.rules
        self._shape = shape = coverage.shape(runner, recorder, rules)
        self._selection, self._may_skip_indexer = coverage.selection(runner, recorder, rules)
        self._least_sharded = coverage.least_sharded(config)
        way, self._check = step_check.choose(shape, partial(recorder.log.warning, "infersan: %s"))
        recorder.add(f"screens/{way}")
        depth = config.parallel_config.pipeline_parallel_size + 1
        depth = getattr(config, "max_concurrent_batches", depth)
        self._ahead = max(1, depth - 1) if config.scheduler_config.async_scheduling else 0
        self._pages = itertools.cycle([Page(shape) for _ in range(2 * depth + _SPARE_PAGES)])
        self._wants_logits, self._counts_slots = FINITE in rules, SLOTS in rules
        kind = V2Batches if isinstance(self._reader, V2Reader) else V1Batches
        self._batches: V1Batches | V2Batches = kind(runner, self._guard)
        if isinstance(self._reader, V2Reader):
            self._reader.batches = self._batches
        self._dummies = Dummies(self._reader, self._batches, shape, self._guard)
        self._follow_logits(runner)
        self._ready = True

    def _follow_logits(self, runner: Any) -> None:
        if getattr(runner, "batch_sharder", None) is not None:
            if self._wants_logits:
                self._recorder.not_covered([FINITE], "each rank has the logits of only some rows")
            look = self._guard.before(lambda *_, **__: self._look(None) if self._due else None)
            table.V2_TENSORS.patch(runner, sample=look)
        elif runner.is_pooling_model:
            self._recorder.not_covered([FINITE], "a pooling model has no logits")
        else:
            row, owner = table.V2_LOGITS, getattr(runner, "model_state", None)  # 0.35
            if not hasattr(owner, row.methods):
                row, owner = table.LOGITS, runner.get_model()
            row.patch(owner, partial(self._on_logits, row.methods))

    def _on_logits(self, name: str, call: Call) -> Call:
        cls, alive = unbound(call, name)

        def on_logits(*args: Any, **kwargs: Any) -> Any:
            logits = getattr(cls, name)(alive(), *args, **kwargs)
            if self._due:
                self._guard(self._look, logits)
            return logits

        return on_logits

    def zero(self, blocks: Sequence[int]) -> None:
        self._zeroing_guard(zeroing.zero, self._reader.runner, blocks)

    def begin(self, step: Any, schedule: WorkerSchedule) -> None:
        if not (self._ready and self._guard.on):
            return
        try:
            (self._expectations or self._open()).follow(schedule)
            self._header, self._due = schedule.header, bool(schedule.counts)
            self._batches.seen = None
        except Exception as error:
            self._guard.trip(error)

    def _open(self) -> Expectations:
        """At the first step, when the pool has its final size and the trace its final run."""
        blocks = self._reader.runner.kv_cache_config.num_blocks
        self._expectations = Expectations(self._shape, blocks, self._ahead)
        writer = self._recorder.open("worker")
        self._counts = writer.counts
        self._counters = [writer.counter(f"checks/{rule}") for rule in (SLOTS, FINITE, INDICES)]
        return self._expectations

    def _look(self, logits: Any) -> None:
        self._due = False
        batches, expectations = self._batches, self._expectations
        if batches.seen is None or expectations is None:  # a step for an encoder alone
            return
        batch = batches.read()
        inputs, logit_edges = batch.inputs, batch.logit_edges
        expected = expectations.expect(batch.requests, batch.edges)
        if expected is None:  # which `step.inputs` reports
            return
        rows, selection = inputs.rows, self._selection
        if selection and self._may_skip_indexer and not batches.leads_with_decode():
            selection = None
        if selection and inputs.tokens >= self._least_sharded:
            own = coverage.unsharded(self._reader.runner.vllm_config, batch.edges)
            selection = Selection(selection.indices[:own], selection.ratio) if own else None
        batches.seen = None  # or its tensors would be freed a step later, out of cold memory
        if not batch.on_host:
            inputs, selection = replace(inputs, rows=0, padded_rows=0, padded_tokens=0), None
            logit_edges = ()
        if logits is not None and not self._can_read(logits, rows, logit_edges):
            logits = None
        page = next(self._pages)
        if page.flag[0] != UNSEEN:  # of a step whose output nobody asked for
            page.take()
        ticket = page.fill(expected.job)
        dummies = self._dummies.take() if self._dummies.runs else None
        self._check.launch(page, expectations.owners, inputs, logits, selection)
        lines = 0 if logits is None else logits.shape[0]
        tokens = min(inputs.tokens, selection.indices.shape[0]) if selection else 0
        self._launch = _Launch(
            page, ticket, self._header, expected, logit_edges, inputs.rows, lines, tokens, dummies
        )

    def _can_read(self, logits: Any, rows: int, edges: Any) -> bool:
        if not self._wants_logits:
            return False
        if logits.dtype in EXPONENTS and logits.stride()[1:] == (1,):
            height = logits.shape[0]
            if height == rows or (edges is not None and (not len(edges) or height == edges[rows])):
                return True
        self._recorder.not_covered([FINITE], "logits of an unknown type or layout")
        return False

    def end(self) -> Callable[[], Sequence[Sighting]] | None:
        if self._due:
            self._guard(self._look_without_logits)
        launch, self._launch = self._launch, None
        if self._unanswered or self._unproven:
            return self._guard(self._with_earlier, launch)  # type: ignore[no-any-return]
        return None if launch is None else partial(self._answer, launch)

    def _look_without_logits(self) -> None:
        """Nothing makes such a step's output wait for the device, so the answer may come later."""
        self._due = False
        if self._batches.seen is None or hasattr(compat.drafter_of(self._reader.runner), "model"):
            return  # a draft model has by now overwritten the batch's tensors
        self._look(None)
        if self._launch and self._shape.device.type != "cpu":
            self._await(self._launch)
            self._launch = None

    def _await(self, launch: _Launch) -> None:
        done = None
        if self._shape.device.type != "cpu":
            done = torch.Event(self._shape.device)
            done.record()
        self._unanswered.append((done, launch))

    def _with_earlier(self, launch: _Launch | None) -> Callable[[], Sequence[Sighting]]:
        while self._unproven:
            self._await(self._unproven.popleft())
        earlier: list[Sighting] = []
        while self._unanswered and ((done := self._unanswered[0][0]) is None or done.query()):
            _, past = self._unanswered.popleft()
            if not past.page.proves(past.ticket, past.rows, past.lines, past.tokens):
                raise RuntimeError("the device has passed a step's check, which left no receipt")
            earlier += self._answer(past)
        for event in earlier:
            event.look.late = event.look.step != self._header.step
        return lambda: [*earlier, *(self._answer(launch) if launch else ())]

    def _answer(self, launch: _Launch) -> Sequence[Sighting]:
        """This may run on another thread."""
        page = launch.page
        if not page.proves(launch.ticket, launch.rows, launch.lines, launch.tokens):
            self._unproven.append(launch)  # an event will tell whether it is late or lost
            return ()
        counts, (slots, finite, indices) = self._counts, self._counters
        if self._counts_slots:
            counts[slots] += launch.rows
        if launch.lines:
            counts[finite] += len(launch.expected.running)
        if launch.tokens:
            counts[indices] += min(launch.tokens, len(launch.expected.running))
        if page.flag[0] == UNSEEN and launch.dummies is None:
            return ()
        return self._guard(self._events, launch) or ()

    def _events(self, launch: _Launch) -> list[Sighting]:
        page, shape, events = launch.page, self._shape, []
        if dummies := launch.dummies:
            self._counts[self._counters[0]] += dummies.runs
            events += evidence.of_dummies(dummies.writes(), launch.header.step, shape)
        if page.flag[0] != UNSEEN:
            look = Look(
                launch.header.step, launch.expected.rows(), False, launch.header.excused or ()
            )
            ratio = self._selection.ratio if self._selection else 1
            events += evidence.events(page.take(), look, shape, launch.logit_edges, ratio)
        return events
