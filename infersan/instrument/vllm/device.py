"""Screens each step's device tensors in one launch, whose answer is ready with the step's output.

The launch follows the step's first logits: by then the model has run, and no drafter has yet
overwritten its positions, slots and top-k indices.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from infersan.events import Orders
from infersan.events.device import Look
from infersan.instrument.device import screen
from infersan.instrument.device.screen_layout import EXPONENTS, UNSEEN, Page
from infersan.instrument.hooks import Guard, original
from infersan.instrument.vllm import (
    device_coverage,
    device_dummies,
    device_evidence,
    device_zeroing,
)
from infersan.instrument.vllm.device_batches import V1Batches, V2Batches
from infersan.instrument.vllm.device_books import Books, Expected
from infersan.instrument.vllm.device_coverage import FINITE, INDICES, RULES, SLOTS
from infersan.instrument.vllm.runner import RunnerReader
from infersan.instrument.vllm.runner_v2 import V2Reader
from infersan.monitor.process import Monitor

_SPARE_PAGES = 6
# A launch: its page, step and rows, and where each row's logits begin.
_Launch = tuple[Page, int, Expected, Any]


class DeviceWatch:
    def __init__(self, monitor: Monitor, worker: Any, reader: RunnerReader) -> None:
        self._monitor = monitor
        self._reader = reader
        self._guard = Guard(monitor, "the hook on device tensors", RULES)
        self._zeroing_guard = Guard(monitor, "the zeroing of blocks", [FINITE])
        self._ready = False
        self._books: Books | None = None
        self._step = 0
        self._due = False  # a live step has begun and has not been screened
        self._launch: _Launch | None = None
        self._unanswered: deque[tuple[Any, _Launch]] = deque()
        self._dummy_page: Page | None = None
        self._idle_page: Page | None = None  # the same, while it may hold something unread
        if set(RULES) <= set(monitor.settings.skip):
            return
        if reason := device_coverage.obstacle(worker.vllm_config):
            monitor.not_covered(RULES, reason)
            return
        warm_up = original(worker, "compile_or_warm_up_model")

        # Ahead of vLLM's warm-up, which ends by forbidding syncs and further compilation.
        def on_warm_up(*args: Any, **kwargs: Any) -> Any:
            if not self._ready:
                self._guard(self._prepare, reader.itself())
            return warm_up(*args, **kwargs)

        worker.compile_or_warm_up_model = on_warm_up
        if hasattr(worker, "execute_dummy_batch"):
            idle = original(worker, "execute_dummy_batch")

            def on_idle(*args: Any, **kwargs: Any) -> Any:
                if self._books is None:
                    return idle(*args, **kwargs)
                self._batches.seen = None
                with contextlib.ExitStack() as hooks:
                    building = device_dummies.building(reader.itself())
                    built = self._guard(hooks.enter_context, building)
                    result = idle(*args, **kwargs)
                self._guard(self._look_at_dummy, built)
                return result

            worker.execute_dummy_batch = on_idle

    def _prepare(self, runner: Any) -> None:
        monitor, config = self._monitor, runner.vllm_config
        self._shape = shape = device_coverage.shape(runner, monitor)
        self._selection, self._may_skip_indexer = device_coverage.selection(runner, monitor)
        way, self._screen = screen.choose(shape, partial(monitor.log.warning, "infersan: %s"))
        monitor.add(f"screens/{way}")
        depth = config.parallel_config.pipeline_parallel_size + 1
        depth = getattr(config, "max_concurrent_batches", depth)
        self._ahead = max(1, depth - 1) if config.scheduler_config.async_scheduling else 0
        self._pages = itertools.cycle([Page(shape) for _ in range(2 * depth + _SPARE_PAGES)])
        self._dummy_page, self._copies = Page(shape), device_dummies.Copies(runner, shape)
        self._wants_logits = FINITE not in monitor.settings.skip
        kind = V2Batches if isinstance(self._reader, V2Reader) else V1Batches
        self._batches: V1Batches | V2Batches = kind(runner)
        self._follow_logits(runner)
        self._ready = True

    def _follow_logits(self, runner: Any) -> None:
        owner, name = getattr(runner, "model_state", None), "compute_sample_logits"  # 0.35
        if not hasattr(owner, name):
            owner, name = runner.get_model(), "compute_logits"
        if getattr(runner, "batch_sharder", None) is not None:
            self._monitor.not_covered([FINITE], "sharded sampling splits the logits")
            sample = original(runner, "sample")

            def on_sample(*args: Any, **kwargs: Any) -> Any:
                if self._due:
                    self._guard(self._look, None)
                return sample(*args, **kwargs)

            runner.sample = on_sample
        elif runner.is_pooling_model:
            self._monitor.not_covered([FINITE], "a pooling model has no logits")
        elif hasattr(owner, name):
            compute = original(owner, name)

            def on_logits(*args: Any, **kwargs: Any) -> Any:
                logits = compute(*args, **kwargs)
                if self._due:
                    self._guard(self._look, logits)
                return logits

            setattr(owner, name, on_logits)

    def zero(self, blocks: Sequence[int]) -> None:
        self._zeroing_guard(device_zeroing.zero, self._reader.runner, blocks)

    def begin(self, step: Any, orders: Orders) -> None:
        if not (self._ready and self._guard.on):
            return
        try:
            (self._books or self._open()).follow(orders)
            self._step, self._due = orders.stamp.step, bool(orders.counts)
            self._batches.seen = None
        except Exception as error:
            self._guard.trip(error)

    def _open(self) -> Books:
        """At the first step, when the pool has its final size and the trace its final run."""
        blocks = self._reader.runner.kv_cache_config.num_blocks
        self._books = Books(self._shape, blocks, self._ahead)
        writer, skipped = self._monitor.open("worker"), self._monitor.settings.skip
        self._counts = writer.counts
        self._counters = [writer.counter(f"checks/{rule}") for rule in (SLOTS, FINITE, INDICES)]
        self._counts_slots = SLOTS not in skipped
        return self._books

    def _look(self, logits: Any) -> None:
        self._due = False
        batches, books = self._batches, self._books
        if batches.seen is None or books is None:  # a step for an encoder alone
            return
        batch = batches.read()
        inputs, logit_edges = batch.inputs, batch.logit_edges
        expected = books.expect(batch.requests, batch.edges)
        if expected is None:  # which `step.inputs` reports
            return
        rows, selection = inputs.rows, self._selection
        if selection and self._may_skip_indexer and not batches.leads_with_decode():
            selection = None
        batches.seen = None  # or its tensors would be freed a step later, out of cold memory
        if not batch.on_host:
            self._monitor.not_covered([SLOTS, INDICES], "steps whose drafts the device trims")
            inputs, selection = replace(inputs, rows=0, padded_rows=0, padded_tokens=0), None
            logit_edges = ()
        if logits is not None and not self._can_read(logits, rows, logit_edges):
            logits = None
        page = next(self._pages)
        if page.flag[0] != UNSEEN:  # of a step whose output nobody asked for
            page.take()
        page.fill(expected.job)
        self._screen.launch(page, books.owners, inputs, logits, selection)
        self._launch = page, self._step, expected, logit_edges
        counts, (slots, finite, indices) = self._counts, self._counters
        if self._counts_slots:
            counts[slots] += inputs.rows
        if logits is not None:
            counts[finite] += rows
        if selection:
            counts[indices] += rows

    def _can_read(self, logits: Any, rows: int, edges: Any) -> bool:
        if not self._wants_logits:
            return False
        if logits.dtype in EXPONENTS and logits.stride()[1:] == (1,):
            height = logits.shape[0]
            if height == rows or (edges is not None and (not len(edges) or height == edges[rows])):
                return True
        self._monitor.not_covered([FINITE], "logits of an unknown type or layout")
        return False

    def _look_at_dummy(self, metadata: dict[str, Any]) -> None:
        if self._books is None or self._batches.seen is None or self._drafts():
            return
        inputs = replace(self._batches.read().inputs, rows=0, padded_rows=0)
        inputs = self._copies.added_to(inputs, metadata)
        self._idle_page = page = self._dummy_page
        assert page is not None
        self._screen.launch(page, self._books.owners, inputs, None, None)
        self._counts[self._counters[0]] += self._counts_slots

    def end(self) -> Callable[[], Sequence[object]] | None:
        if self._due:
            self._guard(self._look_without_logits)
        launch, self._launch = self._launch, None
        if self._unanswered or (self._idle_page and launch):
            return self._guard(self._with_earlier, launch)  # type: ignore[no-any-return]
        return launch and partial(self._answer, *launch)

    def _look_without_logits(self) -> None:
        """Nothing makes such a step's output wait for the device, so the answer may come later."""
        self._due = False
        if self._batches.seen is None or self._drafts():
            return
        self._look(None)
        if self._launch and self._shape.device.type != "cpu":
            done = torch.Event(self._shape.device)
            done.record()
            self._unanswered.append((done, self._launch))
            self._launch = None

    def _drafts(self) -> bool:
        """Whether a draft model has by now overwritten the batch's tensors."""
        runner = self._reader.runner
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        if drafts := hasattr(drafter, "model"):
            self._monitor.not_covered([SLOTS], "dummy batches beside a draft model")
        return drafts

    def _with_earlier(self, launch: _Launch | None) -> Callable[[], Sequence[object]]:
        earlier: list[object] = []
        while self._unanswered and self._unanswered[0][0].query():
            earlier += self._answer(*self._unanswered.popleft()[1])
        step, idle = self._step, self._idle_page if launch else None
        if idle:  # this step's output waits for the dummy batches before it too
            self._idle_page = None

        def answer() -> Sequence[object]:
            dummies = self._answer(idle, step, Expected([], b""), None) if idle else ()
            return [*earlier, *dummies, *(self._answer(*launch) if launch else ())]

        for event in earlier:
            event.look.late = event.look.step != step  # type: ignore[attr-defined]
        return answer

    def _answer(self, page: Page, step: int, expected: Expected, edges: Any) -> Sequence[object]:
        if page.flag[0] == UNSEEN:
            return ()
        return self._guard(self._events, page, step, expected, edges) or ()

    def _events(self, page: Page, step: int, expected: Expected, edges: Any) -> list[object]:
        look, ratio = Look(step, expected.rows(), False), self._selection and self._selection.ratio
        return device_evidence.events(page.take(), look, self._shape, edges, ratio or 1)
