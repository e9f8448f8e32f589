"""An engine core's side of audits: has requests recorded, and replays them as the checker orders.

The scheduler never hears of a replay, so that no client, metric, cache or connector does. Each of
its steps is one call of the workers, made between two of the engine's own.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from operator import add
from time import monotonic, sleep
from typing import Any

import numpy as np

from infersan.events import RequestId, Tables
from infersan.events.replay import (
    Abandoned,
    FirstNaN,
    NewAuditor,
    Readings,
    Recorded,
    Replay,
    Replayed,
    Verdict,
    Watched,
)
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.replay import orders
from infersan.instrument.vllm.replay.blocks import SpareBlocks
from infersan.instrument.vllm.replay.budget import Budget
from infersan.instrument.vllm.replay.choice import Chooser
from infersan.instrument.vllm.replay.orders import Answer, Chunk, Recording, Subject
from infersan.instrument.vllm.scheduler.requests import arrival_of
from infersan.trace import audits as counters

RULES = ["model.replay"]
_TURN_SECONDS = 0.02
_RECORDING_SECONDS = 0.005  # paid ahead for each request, and settled when it is known
_ADMISSION_SECONDS = 1.0  # after which a running request will do
_PATIENCE_SECONDS = 30.0  # for a verdict, or for room in the cache
_NAN_SECONDS = 60.0  # between two explanations
_NAN_DECODES = 4
_MOST_RESTARTS = 4
_FLOATS = "bfloat16", "float16", "float32"  # the coarsest first
Ask = Callable[..., list[Any]]


@dataclass
class _Audit:
    number: int
    request: Any  # the engine's, until its recording ends
    name: RequestId
    until: float = math.inf  # its tokens by then
    subject: Subject | None = None
    hashes: list[Any] = field(default_factory=list)  # of its blocks
    first: int = 0  # the first position that was recorded
    replays: deque[Replay] = field(default_factory=deque)
    is_recorded: bool = False
    is_urgent: bool = False
    restarts: int = 0
    since: float = 0.0  # when it began to wait for a verdict, or for room


@dataclass
class _Progress:
    audit: _Audit
    tables: Tables  # of spare blocks
    prefix: Tables | None  # of cached ones, ahead of those
    position: int
    answers: list[Answer] = field(default_factory=list)


class Auditor:
    def __init__(self, recorder: Recorder, scheduler: Any, watch: Any, ask: Ask) -> None:
        """`scheduler` and its `watch` are weak proxies. `ask` calls a method of each rank's
        `Replayer`."""
        config, link = scheduler.vllm_config, watch.link
        model, drafts = config.model_config, config.num_speculative_tokens
        self.due = 0.0  # when `turn` is next to be called
        self.is_choosing = True  # `choose` is to be called after each schedule
        self._scheduler, self._queues, self._link, self._ask = scheduler, watch.queues, link, ask
        self._recorder, self._busy = recorder, recorder.counter(counters.BUSY)
        self._least = drafts + 2
        self._most = min(config.scheduler_config.max_num_batched_tokens, model.max_model_len)
        self.budget = Budget(recorder.settings.audit, config.device_config.device_type, self._most)
        self.blocks = SpareBlocks(scheduler.kv_cache_manager.block_pool, link.layout, drafts)
        self._chooser = Chooser(has_drafts=bool(drafts))
        self._audits: dict[int, _Audit] = {}
        self._progress: _Progress | None = None
        self._is_completing = False
        self._numbered, self._chosen_at, self._explained_at = 0, monotonic(), -math.inf
        self._is_only_eager = model.enforce_eager
        self._source = recorder.declare(_describe(config, link))

    @property
    def has_work(self) -> bool:
        return bool(self._audits)

    def choose(self, step: Any) -> None:
        scheduler, now, header = self._scheduler, monotonic(), getattr(step, "infersan", None)
        has_waited = now > self._chosen_at + _ADMISSION_SECONDS
        if not (header and (step.scheduled_new_reqs or has_waited)):
            return
        new = [scheduler.requests[each.req_id] for each in step.scheduled_new_reqs]
        header.watch, self._chosen_at = {}, now
        while self._may_choose():
            watched = {audit.name for audit in self._audits.values()}
            if not (chosen := self._chooser.choose(new, scheduler.running, header.step, watched)):
                break
            audit = self._open(chosen.request, chosen.traits)
            audit.until = chosen.request.num_tokens + orders.RECORDED_TOKENS + self._least
            header.watch[audit.name] = audit.number
            self.budget.credit -= _RECORDING_SECONDS
        self.budget.credit -= monotonic() - now
        self.is_choosing = self._may_choose()

    def _may_choose(self) -> bool:
        return self.budget.credit > 0 and len(self._audits) < orders.MOST_AUDITS

    def _open(self, request: Any, traits: list[str], *, is_nan: bool = False) -> _Audit:
        self._numbered = number = self._numbered + 1
        audit = self._audits[number] = _Audit(number, request, request.request_id)
        self._send(Watched(number, audit.name, arrival_of(request).origin.name, traits, is_nan))
        return audit

    def explain(self, name: RequestId) -> None:
        """For a request whose logits are not finite in the step that is being read."""
        request = self._scheduler.requests.get(name)
        if request is None or monotonic() < self._explained_at + _NAN_SECONDS:
            return
        self._explained_at, audit = monotonic(), self._open(request, [], is_nan=True)
        subject, audit.is_recorded, audit.is_urgent = self._close_recording(audit), True, True
        end = len(subject.tokens)
        subject.tokens.append(0)  # in the place of the one that it is about to sample
        audit.replays += Replay("search", end - 1, end), Replay("prefill", end - 1, end)
        if (start := max(subject.prompt_end, end - _NAN_DECODES)) < end:
            audit.replays.append(Replay("decode", start, end))
            audit.replays += [] if self._is_only_eager else [Replay("graph", start, end)]

    def drop(self, reason: str, *, renews: bool = False) -> None:
        """What has been served so far may no longer be what the engine would compute."""
        for audit in [*self._audits.values()]:
            self._abandon(audit, reason)
        self._chooser.since = self._queues.dispatched
        if renews:
            self.budget.renew()
            self.is_choosing = True

    def turn(self, *, is_idle: bool = False) -> bool:
        """Call between two steps. Returns whether the model has run."""
        began, budget = monotonic(), self.budget
        self.due = began + _TURN_SECONDS
        budget.earn(self._queues.worked)
        audit = self._next() if self._audits else None
        has_run = False
        if audit and (is_idle or budget.allows(is_urgent=audit.is_urgent)):
            has_run = self._advance(audit)
            if not is_idle:
                budget.spend(seconds := monotonic() - began)
                self._recorder.channel.counts[self._busy] += round(seconds * 1e6)
        self.is_choosing = self._may_choose()
        return has_run

    def complete(self) -> None:
        """Every open audit, without regard to the budget. Those that lack a slot stay open."""
        for audit in self._audits.values():
            audit.until = 0
        self._is_completing = True
        try:
            while self._audits and self._has_slot() and self._recorder.sync():
                while self.turn(is_idle=True):
                    pass
                if seconds := self.blocks.wait():
                    sleep(seconds)
                elif (first := self._next()) and first.since:  # no step will come to make room
                    first.restarts += 1
        finally:
            self._is_completing = False

    def _next(self) -> _Audit | None:
        """Reads the checker's verdicts, and returns the audit whose turn it is."""
        verdict: Verdict
        for verdict in self._link.channel.take(self._source):
            if verdict.renews:
                self.drop("a fallback", renews=True)
            if (audit := self._audits.get(verdict.audit)) and verdict.replays:
                audit.replays += verdict.replays
                audit.is_urgent, audit.since = verdict.is_urgent, 0.0
            else:
                self._audits.pop(verdict.audit, None)
        ready, overdue = [], monotonic() - _PATIENCE_SECONDS
        for audit in [*self._audits.values()]:
            if (request := audit.request) and (
                request.is_finished() or request.num_tokens >= audit.until
            ):
                self._close_recording(audit)
            if audit.since and audit.since < overdue:
                self._abandon(audit, "no room in the cache" if audit.replays else "no verdict")
            elif audit.subject and (audit.replays or not audit.is_recorded):
                ready.append(audit)
        if self._progress:
            return self._progress.audit
        return min(ready, key=lambda each: (bool(each.since), not each.is_urgent), default=None)

    def _close_recording(self, audit: _Audit) -> Subject:
        entry = arrival_of(audit.request).entry
        audit.subject = subject = Subject.of(audit.request, entry.step if entry else 0)
        audit.hashes, audit.request = [*audit.request.block_hashes], None
        return subject

    def _abandon(self, audit: _Audit, reason: str) -> None:
        del self._audits[audit.number]
        if self._progress and self._progress.audit is audit:
            self._progress = None
        self._send(Abandoned(audit.number, reason))

    def _has_slot(self) -> bool:
        """A worker has one for each request that may run, and frees it with the next step."""
        scheduler = self._scheduler
        return bool(len(scheduler.running) < scheduler.vllm_config.scheduler_config.max_num_seqs)

    def _advance(self, audit: _Audit) -> bool:
        assert audit.subject
        if not self._has_slot():
            self.due = 0.0  # one may be free for a single step
            return False
        if not (audit.is_recorded or self._collect(audit, audit.subject)):
            return False
        if self._link.contains:
            self._link.pass_gate()  # the checker may want a freed block back
        if self._progress and not self._is_intact(self._progress):
            self._progress, audit.restarts = None, audit.restarts + 1
        if not (progress := self._progress or self._begin(audit, audit.subject)):
            return False
        replay, start, subject = audit.replays[0], progress.position, audit.subject
        end = orders.next_end(replay, subject, start, self.budget.tokens, self._least, self._most)
        finished = [*self._scheduler.finished_req_ids]
        own, prefix = progress.tables, progress.prefix
        tables = tuple(map(add, prefix, own)) if prefix else own
        news = None if progress.answers else subject
        chunk = Chunk(replay, start, end, tables, [*chain(*own)], news, finished)
        answers: list[Answer] = self._ask("run", chunk)
        if any(answer.is_broken for answer in answers):
            raise RuntimeError("a worker could not run a replay")
        if refusal := answers[0].refusal:
            if refusal != orders.NO_SLOT:
                self._abandon(audit, refusal)
            return False
        if replay.way == "prefill":
            self.budget.pace(end - start, max(answer.seconds for answer in answers))
        progress.position, progress.answers = end, progress.answers + answers
        if not (is_finite := all(answer.is_finite for answer in answers)):
            self._ask("scrub", chunk.blocks)  # a NaN would pass to their next user
        if end == replay.end or not is_finite:
            self._end(progress, is_finite=is_finite)
        return True

    def _collect(self, audit: _Audit, subject: Subject) -> bool:
        found: list[Recording | None] = self._ask("collect", audit.number, subject.tokens)
        recording = next(filter(None, found), None)
        self.budget.credit += _RECORDING_SECONDS - (recording.seconds if recording else 0)
        if not (recording and (readings := recording.readings)):
            self._abandon(audit, "no token was recorded")
            return False
        if any(item.data is None for item in subject.media):
            self._abandon(audit, "its media are gone")
            return False
        end = readings.start + len(recording.paths)
        del subject.tokens[end + 1 :]
        audit.is_recorded, audit.first = True, readings.start
        audit.replays.append(Replay("prefill", readings.start, end))
        self._send(Recorded(audit.number, readings, recording.paths, subject.prompt_end))
        return True

    def _begin(self, audit: _Audit, subject: Subject) -> _Progress | None:
        step, replay = self._queues.dispatched, audit.replays[0]
        if audit.restarts > _MOST_RESTARTS:
            self._abandon(audit, "no room in the cache")
            return None
        audit.since = audit.since or monotonic()
        is_still = self._is_completing or not self._scheduler.running
        prefix, start = None, 0
        if not self.blocks.take(replay.end, step):
            # Two tokens at least are left, or they would be run as a decode.
            prefix = self.blocks.cached(audit.hashes, audit.first - self._least)
            start = len(prefix[0]) * self._link.layout.groups[0].block_size if prefix else 0
            if not (prefix and self.blocks.take(replay.end - start, step)):
                return None
        if not (tables := self.blocks.tables(replay.end - start, None if is_still else step)):
            return None
        # A program that holds the model can write to it unseen.
        is_doubted = audit.is_urgent and replay.way == "rechunked"
        if is_doubted and any(self._ask("has_other_weights", subject.admitted)):
            self._abandon(audit, "the weights have changed")
            return None
        self._progress, audit.since = _Progress(audit, tables, prefix, start), 0.0
        return self._progress

    def _is_intact(self, progress: _Progress) -> bool:
        audit, prefix = progress.audit, progress.prefix
        if prefix and prefix != self.blocks.cached(audit.hashes[: len(prefix[0])], audit.first):
            return False
        return self.blocks.holds(progress.tables)

    def _end(self, progress: _Progress, *, is_finite: bool) -> None:
        audit, answers, self._progress = progress.audit, progress.answers, None
        replay, parts = audit.replays.popleft(), [a.readings for a in answers if a.readings]
        readings = None
        if is_finite:
            logprobs = [part.logprobs for part in parts if part.logprobs is not None]
            projections = np.concatenate([part.projections for part in parts])
            readings = Readings(replay.start, projections, None)
            readings.logprobs = np.concatenate(logprobs) if logprobs else None
        pieces: dict[str, list[Any]] = {}
        for answer in answers:
            for name, values in answer.modules.items():
                pieces.setdefault(name, []).append(values)
        modules = {
            name: np.concatenate(its)
            for name, its in pieces.items()
            if len({each.shape[1:] for each in its}) == 1
            and sum(map(len, its)) == replay.end - replay.start
        }
        nan: FirstNaN | None = next((a.nan for a in answers if a.nan and not is_finite), None)
        if not audit.replays:
            audit.since = monotonic()
        found = readings, modules, nan, progress.prefix is not None
        self._send(Replayed(audit.number, replay.way, *found, is_last=not audit.replays))

    def _send(self, event: object) -> None:
        """The checker may come to act on a replay, or on the end of one."""
        if self._link.waits and isinstance(event, Replayed | Abandoned):
            self._link.gate(event, self._source)
        else:
            self._link.channel.send(self._source, event)


def _describe(config: Any, link: Any) -> NewAuditor:
    model, cache = config.model_config, config.cache_config
    types = {str(model.dtype).removeprefix("torch."), str(cache.cache_dtype)} - {"auto"}
    if config.device_config.device_type != "cpu":
        types.add("float16")  # kernels multiply float32 as TF32, which has as few digits
    if has_states := any(group.kind == "recurrent" for group in link.layout.groups):
        types |= {str(cache.mamba_cache_dtype), str(cache.mamba_ssm_cache_dtype)} - {"auto"}
    dtype = next(name for name in _FLOATS if name in types)
    # A decode rounds a recurrent state at every token, and a prefill once a chunk.
    is_coarse = model.quantization or types - {*_FLOATS} or (has_states and dtype == "bfloat16")
    has_choices = model.is_moe or getattr(model.hf_text_config, "index_topk", None)
    return NewAuditor(
        link.source, dtype, bool(has_choices), bool(is_coarse), not model.enforce_eager
    )
