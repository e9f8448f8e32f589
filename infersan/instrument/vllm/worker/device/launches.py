"""Checks each step's device tensors in one launch, whose answer is ready with the step's output.

The launch follows the step's sampling, or where that is not followed, its first logits: by then the
model has run, and no drafter has yet overwritten its positions, slots and top-k indices. A check
counts once its receipt has come.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from infersan.events import RequestId, StepHeader, WorkerSchedule
from infersan.events.device import Look, Sighting
from infersan.instrument.hooks import Guard
from infersan.instrument.kernels import step_check
from infersan.instrument.kernels.step_check_layout import (
    KINDS,
    UNSEEN,
    Choices,
    Kept,
    Page,
    Selection,
)
from infersan.instrument.recorder import Recorder
from infersan.instrument.values.choices import Judging
from infersan.instrument.values.logits import Breaches, of_choices, of_logits
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.device import coverage, evidence, zeroing
from infersan.instrument.vllm.worker.device.batches import V1Batches, V2Batches
from infersan.instrument.vllm.worker.device.coverage import CHOICE, FINITE, INPUTS, RULES, SLOTS
from infersan.instrument.vllm.worker.device.dummies import Dummies, Touched
from infersan.instrument.vllm.worker.device.expectations import Expectations, Expected
from infersan.instrument.vllm.worker.device.head import Head
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.instrument.vllm.worker.runner_v2 import V2Reader
from infersan.instrument.vllm.worker.sampling import Admitted
from infersan.patches import Call, around

_SPARE_PAGES = 6
_NO_BREACHES: Breaches = {}
Answer = Callable[[Any], Sequence[Sighting]]  # it is given the step's output, once that is ready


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
    has_choices: bool
    dummies: Touched | None  # copied out ahead of it, so the receipt stands for them too


class DeviceWatch:
    def __init__(self, recorder: Recorder, worker: Any, reader: RunnerReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._guard = Guard(recorder, "the hook on device tensors", RULES)
        self._zeroing_guard = Guard(recorder, "the zeroing of blocks", [FINITE])
        self._ready = False
        self._judging: Judging | None = None
        self._expectations: Expectations | None = None
        self.head = Head(self._guard, self._look)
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
        self._wants_logits = bool({FINITE, INPUTS, CHOICE} & {*rules})
        self._counts_slots = SLOTS in rules
        self._may_be_flat = str(config.load_config.load_format) == "dummy"
        kind = V2Batches if isinstance(self._reader, V2Reader) else V1Batches
        self._batches: V1Batches | V2Batches = kind(runner, self._guard)
        if isinstance(self._reader, V2Reader):
            self._reader.batches = self._batches
        if isinstance(self._batches, V2Batches) and {INPUTS, CHOICE} & {*rules}:
            layers = coverage.read_layers(runner, shape, recorder) if INPUTS in rules else []
            self._batches.follow_reads(self._reader, layers)
            if coverage.has_known_sampler(runner, recorder, rules):
                self.head.follow_sampling(runner)
        self._dummies = Dummies(self._reader, self._batches, shape, self._guard)
        self._follow_logits(runner)
        self._ready = True

    def _follow_logits(self, runner: Any) -> None:
        if getattr(runner, "batch_sharder", None) is not None:
            self.head.do_without_logits(runner)
        elif runner.is_pooling_model:
            self._recorder.not_covered([FINITE], "a pooling model has no logits")
        else:
            self.head.follow_logits(runner)

    def zero(self, blocks: Sequence[int]) -> None:
        self._zeroing_guard(zeroing.zero, self._reader.runner, blocks)

    def begin(
        self, step: Any, schedule: WorkerSchedule, admitted: Mapping[RequestId, Admitted]
    ) -> None:
        if not (self._ready and self._guard.on):
            return
        try:
            (self._expectations or self._open()).follow(step, schedule, admitted)
            self.header, self.head.is_due = schedule.header, bool(schedule.counts)
            self._batches.seen = None
        except Exception as error:
            self._guard.trip(error)

    def _open(self) -> Expectations:
        """At the first step, when the pool has its final size and the trace its final run."""
        runner, shape, rules = self._reader.runner, self._shape, self._reader.rank.rules
        self._kept = kept = Kept(shape, runner.kv_cache_config.num_blocks)
        judging = None
        if CHOICE in rules and runner.sampler is not None:
            gap = partial(self._recorder.not_covered, [CHOICE])
            judging = Judging(shape, kept, coverage.thinking(runner.vllm_config), gap)
            self._judging = judging
            for processor in compat.custom_processors(runner.sampler):
                table.V2_PROCESSOR.patch(processor, self._guard.after(self._processed))
        has_seats = bool({INPUTS, CHOICE} & {*rules})
        self._expectations = Expectations(shape, kept, self._ahead, judging, has_seats=has_seats)
        writer = self._recorder.open("worker")
        self._counts = writer.counts
        self._counters = [
            writer.counter(f"checks/{rule}") if rule in rules else None for rule in RULES
        ]
        return self._expectations

    def _processed(self, applies: Any, slot: int, *_: Any, **__: Any) -> None:
        if applies and self._expectations:
            self._recorder.not_covered([CHOICE], "requests that use a custom logits processor")
            self._expectations.excuse(self._reader.runner.req_states.index_to_req_id[slot])

    def _look(self, logits: Any, choices: Choices | None = None) -> None:
        self.head.is_due = False
        batches, expectations = self._batches, self._expectations
        if batches.seen is None or expectations is None:  # a step for an encoder alone
            return
        batch = batches.read()
        inputs, logit_edges = batch.inputs, batch.logit_edges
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
        lines = 0 if logits is None else self._lines(logits, rows, logit_edges)
        if not lines:
            logits = choices = None
        elif choices and not (batch.on_host and choices.sampled.shape[0] == rows):
            choices = None
        page = next(self._pages)
        if page.flag[0] != UNSEEN:  # of a step whose output nobody asked for
            page.take()
        spread = logit_edges.tobytes() if choices and lines != rows else b""
        expected = expectations.expect(page, batch.requests, batch.edges, spread)
        if expected is None:  # which `step.inputs` reports
            return
        ticket = page.fill(expected.job)
        dummies = self._dummies.take() if self._dummies.runs else None
        if self._judging:
            launched = page, (ticket, inputs.rows), expected.requests, logit_edges
            logits, choices = self._judging.launching(*launched, logits, choices)
        self._check.launch(page, self._kept, inputs, logits, choices, selection)
        tokens = min(inputs.tokens, selection.indices.shape[0]) if selection else 0
        examined = inputs.rows, lines, tokens, choices is not None
        self._launch = _Launch(page, ticket, self.header, expected, logit_edges, *examined, dummies)

    def _lines(self, logits: Any, rows: int, edges: Any) -> int:
        """0 if they are not to be read."""
        if not self._wants_logits:
            return 0
        if logits.dtype in KINDS and logits.stride()[1:] == (1,):
            height: int = logits.shape[0]
            if height == rows or (edges is not None and (not len(edges) or height == edges[rows])):
                return height
        self._recorder.not_covered([FINITE, CHOICE], "logits of an unknown type or layout")
        return 0

    def end(self) -> Answer | None:
        if self.head.is_due:
            self._guard(self._look_without_logits)
        launch, self._launch = self._launch, None
        if self._judging and not (launch and launch.has_choices) and self._expectations:
            self._guard(self._expectations.lose_tokens)
        if self._unanswered or self._unproven:
            return self._guard(self._with_earlier, launch)  # type: ignore[no-any-return]
        return None if launch is None else partial(self._answer, launch)

    def _look_without_logits(self) -> None:
        """Nothing makes such a step's output wait for the device, so the answer may come later."""
        self.head.is_due = False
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

    def _with_earlier(self, launch: _Launch | None) -> Answer:
        while self._unproven:
            self._await(self._unproven.popleft())
        earlier: list[Sighting] = []
        while self._unanswered and ((done := self._unanswered[0][0]) is None or done.query()):
            _, past = self._unanswered.popleft()
            if not past.page.proves(past.ticket, past.rows, past.lines, past.tokens):
                raise RuntimeError("the device has passed a step's check, which left no receipt")
            earlier += self._answer(past)
        for event in earlier:
            event.look.late = event.look.step != self.header.step
        return lambda output: [*earlier, *(self._answer(launch, output) if launch else ())]

    def _answer(self, launch: _Launch, output: Any = None) -> Sequence[Sighting]:
        """This may run on another thread."""
        page, expected = launch.page, launch.expected
        if not page.proves(launch.ticket, launch.rows, launch.lines, launch.tokens):
            self._unproven.append(launch)  # an event will tell whether it is late or lost
            for row in expected.special:
                if limits := expected.running[row].rules.limits:
                    limits.is_lost = True
            return ()
        judged, breaches, rows = 0, _NO_BREACHES, len(expected.running)
        if launch.has_choices:
            chosen = page.chosen[: launch.lines].tolist()
            followed = self._guard(evidence.of_tokens, expected, chosen, launch.logit_edges, output)
            judged, breaches = followed or (judged, breaches)
        made = launch.rows, launch.lines and rows, min(launch.tokens, rows), launch.rows, judged
        for counter, number in zip(self._counters, made):  # noqa: B905
            if counter is not None:
                self._counts[counter] += number
        if page.flag[0] == UNSEEN and launch.dummies is None and not breaches:
            return ()
        return self._guard(self._events, launch, breaches) or ()

    def _events(self, launch: _Launch, breaches: Breaches) -> list[Sighting]:
        page, shape, header, events = launch.page, self._shape, launch.header, []
        if (dummies := launch.dummies) and (slots := self._counters[0]) is not None:
            self._counts[slots] += dummies.runs
            events += evidence.of_dummies(dummies.writes(), header.step, shape)
        if page.flag[0] != UNSEEN or breaches:
            found, expected, edges = page.take(), launch.expected, launch.logit_edges
            look = Look(header.step, expected.rows(), False, header.excused or ())
            prompts = [each.prompt for each in expected.running]
            events += evidence.of_writes(found, look, shape)
            events += evidence.of_reads(found, look, shape, edges)
            events += of_logits(found, look, prompts, edges, may_be_flat=self._may_be_flat)
            events += evidence.of_indices(found, look, self._selection)
            events += of_choices(found, breaches, look, edges)
        return events
