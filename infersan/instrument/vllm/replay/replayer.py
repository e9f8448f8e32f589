"""A worker's side of audits: records the requests that it is told to, and runs a replay's steps.

A step goes through the V2 runner's own `execute_model`, as a request that comes, runs one chunk
and leaves. Nothing is sampled, so no generator moves and no drafter runs.
"""

import contextlib
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from infersan.events import BlockId, WorkerSchedule
from infersan.events.replay import FirstNaN, Readings
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay.modules import unsound_weight
from infersan.instrument.replay.orders import LOOKING, NO_SLOT, RULES, Answer, Recording
from infersan.instrument.vllm import table
from infersan.instrument.vllm.replay import recordings
from infersan.instrument.vllm.replay.modules import ModuleLook
from infersan.instrument.vllm.replay.orders import Chunk, Subject
from infersan.instrument.vllm.worker.device import zeroing
from infersan.patches import undo
from infersan.reference.projections import project

_NAME = "\0infersan replay"  # no client's request has this id


class Replayer:
    def __init__(self, recorder: Recorder, worker: Any, watch: Any) -> None:
        """`watch` is the `WorkerWatch`."""
        self._worker, self._watch = weakref.ref(worker), weakref.proxy(watch)
        self._reader, self._runner = watch.reader, watch.reader.runner
        self.guard = Guard(recorder, "the replay of requests", RULES)
        self.recordings = recordings.Recordings()
        self.adapter_loads: dict[int, int] = {}  # the first step that had each as it now is
        self._subject: Subject | None = None
        self._as_loaded: list[Any] | None = None  # a sample of the weights
        parallel = worker.vllm_config.parallel_config
        self._speaks = worker.rank % parallel.tensor_parallel_size == 0  # for its stage
        worker._infersan_replayer = self

    def prepare(self) -> str:
        """Once the engine has started. Returns why this rank cannot replay, if it cannot."""
        runner, device = self._runner, self._watch.device
        try:
            table.V2_REQUESTS.require(runner)
        except AttributeError as error:
            return str(error)
        if runner.is_last_pp_rank and not (device and device.head.follows_sampling):
            return "what is sampled is not followed"
        self._as_loaded = self.guard(self._watch.memory.now)
        if self._speaks and runner.is_last_pp_rank:
            device.head.replayer = self
        return ""

    def follow(self, schedule: WorkerSchedule) -> None:
        if self._speaks and self._runner.is_last_pp_rank:
            self.recordings.follow(schedule.header.watch or {}, schedule.finished)

    def record(self, batch: Any, picked: Any, logits: Any, result: Any) -> None:
        self.guard(self.recordings.record, batch, picked, logits, result, self._reader.path)

    def collect(self, audit: int, tokens: list[int]) -> Recording | None:
        try:
            with torch.inference_mode():
                return self.recordings.collect(audit, tokens) if self.guard.on else None
        except Exception as error:
            self.guard.trip(error)
            return None

    def scrub(self, blocks: list[BlockId]) -> None:
        with contextlib.suppress(Exception):  # the same call has worked before the replay
            zeroing.zero(self._runner, blocks)
            self._drain()

    def run(self, chunk: Chunk) -> Answer:
        """Runs even if this rank's guard is off, and never raises: ranks must stay in step."""
        try:
            with torch.inference_mode():
                answer = self._run(chunk)
        except Exception as error:
            self.guard.trip(error)
            answer = Answer()
        answer.is_broken = not self.guard.on
        return answer

    def _run(self, chunk: Chunk) -> Answer:
        runner = self._runner
        self._subject = subject = chunk.subject or self._subject
        assert subject
        if refusal := self._refusal(chunk, subject):
            return Answer(refusal)
        # The runner stages a step's inputs in a few buffers, which the steps in flight still read.
        self._drain()
        began, answer, replay = perf_counter(), Answer(), chunk.replay
        if not runner.req_states.free_indices:
            runner._remove_request(next(filter(self._is_here, sorted(chunk.finished))))
        if self._watch.content:
            self._watch.content.lend(chunk.blocks)
        if chunk.subject:
            zeroing.zero(runner, chunk.blocks)
        tokens = chunk.end - chunk.start
        rows = slice(min(max(0, replay.start - chunk.start), tokens), tokens)
        look = ModuleLook(runner.get_model(), self.guard, rows, tokens)
        is_looking = replay.way in LOOKING
        reads = is_looking and self._speaks and (rows.start < tokens or replay.way == "search")
        with self._unnoticed(is_eager=is_looking), contextlib.ExitStack() as hooks:
            if is_looking:
                hooks.enter_context(look.hooked(reads=reads, jitters=replay.way == "jittered"))
            hidden = self._forward(chunk, subject)
            hooks.close()
            if hidden is not None:
                self._read(hidden[:tokens], rows, chunk, subject, answer)
        if reads:
            answer.modules = self.guard(look.projections) or {}
            answer.widths = look.widths
            answer.nan = self.guard(look.first_nan, chunk.start) or answer.nan
        self._drain()  # a load into these blocks would not wait for the device
        if chunk.end == replay.end:
            self._subject = None
        answer.seconds = perf_counter() - began
        return answer

    def _refusal(self, chunk: Chunk, subject: Subject) -> str:
        """Goes only by what every rank has been told alike."""
        runner = self._runner
        if not (runner.req_states.free_indices or any(map(self._is_here, chunk.finished))):
            return NO_SLOT
        if (adapter := subject.adapter) and (
            adapter.lora_int_id not in runner.lora_manager.list_adapters()
            or self.adapter_loads.get(adapter.lora_int_id, 0) > subject.admitted
        ):
            return "its adapter has changed"
        return ""

    def has_other_weights(self, admitted: int, than_loaded: bool) -> bool:
        memory = self._watch.memory
        if than_loaded and self.guard(memory.now) != self._as_loaded:
            return True
        return self.guard(memory.has_changed_since, admitted) is not False

    def _is_here(self, request: str) -> bool:
        return request in self._runner.req_states.req_id_to_index

    def _drain(self) -> None:
        if self._runner.device.type != "cpu":
            torch.accelerator.current_stream(self._runner.device).synchronize()

    @contextlib.contextmanager
    def _unnoticed(self, *, is_eager: bool) -> Iterator[None]:
        """By the parts of a worker that count on each step being the scheduler's."""
        runner, reader, worker = self._reader.itself(), self._reader, self._worker()
        with contextlib.ExitStack() as stack:
            for owner, name, value in (
                (worker, "iteration_timer", None),
                (runner, "aux_output_connector", None),
                (reader, "is_ordered_eager", is_eager or reader.is_ordered_eager),
                (reader, "path", reader.path),
            ):
                if hasattr(owner, name):
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)
            # A pipeline's first stages get each sampled token a fixed number of steps later.
            skip = table.V2_REQUESTS.patch(runner, update_pp_decode_requests=lambda _: _nothing)
            stack.callback(undo, skip)
            runner.kv_connector.set_disabled(True)
            stack.callback(runner.kv_connector.set_disabled, False)
            stack.enter_context(self._watch.labelled("replay"))
            yield

    def _forward(self, chunk: Chunk, subject: Subject) -> Any:
        """Returns the last hidden states, or None on an earlier stage."""
        runner, start, tokens = self._runner, chunk.start, subject.tokens
        arrival, step = SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
        new = NewRequestData(
            req_id=_NAME,
            prompt_token_ids=subject.prompt,
            mm_features=subject.media,
            sampling_params=None,
            pooling_params=None,
            block_ids=chunk.tables,
            num_computed_tokens=start,
            lora_request=subject.adapter,
            prefill_token_ids=tokens[:start] if chunk.is_decode else tokens,
            **subject.embeddings,
        )
        arrival.scheduled_new_reqs = [new]
        step.total_num_scheduled_tokens = chunk.end - start
        step.num_scheduled_tokens = {_NAME: chunk.end - start}
        spans = enumerate(subject.spans())
        if media := [n for n, span in spans if span.start < chunk.end and start < span.stop]:
            step.scheduled_encoder_inputs = {_NAME: media}
        try:
            runner.add_requests(arrival)
            if chunk.is_decode:
                states = runner.req_states
                states.last_sampled_tokens[states.req_id_to_index[_NAME]].fill_(tokens[start])
            # Not through our hook on the instance, which follows the scheduler's steps.
            worker: Any = self._worker()
            type(worker).execute_model(worker, step)
            return runner.execute_model_state.hidden_states
        finally:
            runner.execute_model_state = None
            runner._remove_request(_NAME)
            step.free_encoder_mm_hashes = [subject.media[n].identifier for n in media]
            runner.free_states(step)

    def _read(
        self, hidden: Any, rows: slice, chunk: Chunk, subject: Subject, answer: Answer
    ) -> None:
        """Every rank of the last stage computes the logits, which takes a collective."""
        runner, first, scores = self._runner, chunk.start + rows.start, None
        served = torch.tensor(subject.tokens[first + 1 : chunk.end + 1]).to(hidden.device)
        # An adapter's part of the head is laid out for one line of logits a request.
        if len(served) and not subject.adapter:
            most = runner.max_num_reqs  # lines, for which the engine has left memory
            pairs = zip(hidden[rows].split(most), served.split(most), strict=True)
            scores = torch.cat([recordings.logprobs(self._logits(h), t) for h, t in pairs])
        answer.is_finite = bool(hidden.isfinite().all())
        if answer.is_finite and scores is not None and scores.isnan().any():
            head = getattr(runner.get_model(), "lm_head", None)
            weight = unsound_weight(head, "lm_head") if head else ""
            answer.is_finite, answer.nan = False, FirstNaN("the output head", first, weight)
        if self._speaks and len(served):
            projections = project(hidden[rows]).cpu().numpy()
            answer.readings = Readings(first, projections, None)
            answer.readings.logprobs = None if scores is None else scores.cpu().numpy()

    def _logits(self, hidden: Any) -> Any:
        runner = self._runner
        own = getattr(runner.model_state, "compute_sample_logits", None)  # 0.35
        logits = (own or runner.model.compute_logits)(hidden)
        if (banned := getattr(runner, "masked_token_ids", None)) is not None:
            logits.index_fill_(-1, banned, -torch.inf)
        return logits


def _nothing(*_: Any, **__: Any) -> None:
    pass
