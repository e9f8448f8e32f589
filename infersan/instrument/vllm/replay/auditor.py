"""An engine core's side of audits: has requests recorded, and replays them as the checker orders.

The scheduler never hears of a replay, so that no client, metric, cache or connector does. Each of
its steps is one call of the workers, made between two of the engine's own.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any

from infersan.events import RequestId
from infersan.events.replay import (
    UPDATED,
    Abandoned,
    Hurry,
    Recorded,
    Replay,
    Replayed,
    Verdict,
    Watched,
)
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.replay import loads, orders
from infersan.instrument.vllm.replay.blocks import SpareBlocks
from infersan.instrument.vllm.replay.budget import Budget
from infersan.instrument.vllm.replay.choice import Chooser
from infersan.instrument.vllm.replay.chunks import Ask, Chunks
from infersan.instrument.vllm.replay.description import describe
from infersan.instrument.vllm.replay.orders import Recording, Subject
from infersan.instrument.vllm.scheduler.requests import arrival_of
from infersan.instrument.vllm.transfer import connectors
from infersan.trace import audits as counters

_TURN_SECONDS = 0.02
_RECORDING_SECONDS = 0.005  # paid ahead for each request, and settled when it is known
_ADMISSION_SECONDS = 1.0  # after which a running request will do
_PATIENCE_SECONDS = 30.0  # for a verdict, or for room in the cache
_COMPLETION_SECONDS = 1800.0  # the reference may be starved of processor time
_NAN_SECONDS = 60.0  # between two explanations
_NAN_DECODES = 4
_MOST_RESTARTS = 4
_MOST_FOR_LOADS = 4  # audits, beyond those of the sample
_LONGEST_PASSAGE = 4096  # that the reference might take


@dataclass
class _Audit:
    number: int
    request: Any  # the engine's, until its recording ends
    name: RequestId
    until: float = math.inf  # its tokens by then
    subject: Subject | None = None
    hashes: list[Any] = field(default_factory=list)  # of its blocks
    loaded: list[Any] = field(default_factory=list)  # those of them that a mismatch puts in doubt
    first: int = 0  # the first position that was recorded
    replays: deque[Replay] = field(default_factory=deque)
    chunks: Chunks | None = None  # of the first of those, once it has begun
    is_recorded: bool = False
    is_urgent: bool = False
    sound: int | None = None  # after a changed load: how many of its hashes come before that
    is_ahead: bool = False  # of the sample, until the first verdict on such a load
    restarts: int = 0
    since: float = 0.0  # when it began to wait for a verdict, or for room


class Auditor:
    def __init__(self, recorder: Recorder, scheduler: Any, watch: Any, ask: Ask) -> None:
        """`scheduler` and its `watch` are weak proxies."""
        config, link = scheduler.vllm_config, watch.link
        model, drafts = config.model_config, config.num_speculative_tokens
        self.due = 0.0  # when `turn` is next to be called
        self.is_choosing = True  # `choose` is to be called after each schedule
        self._scheduler, self._queues, self._link, self._ask = scheduler, watch.queues, link, ask
        self._distrust = watch.distrust
        self._recorder, self._busy = recorder, recorder.counter(counters.BUSY)
        self._least = drafts + 2
        self._most = min(config.scheduler_config.max_num_batched_tokens, model.max_model_len)
        self.budget = Budget(recorder.settings.audit, config.device_config.device_type, self._most)
        self.blocks = SpareBlocks(scheduler.kv_cache_manager.block_pool, link.layout, drafts)
        is_lossy = connectors.is_lossy(scheduler.connector)
        self._chooser = Chooser(has_drafts=bool(drafts), is_lossy=is_lossy)
        self.loads: loads.ChangedLoads | None = None
        if is_lossy:
            reason = "requests with cached KV, since the connector is set to load an approximation"
            recorder.not_covered([rule for rule in orders.RULES if rule in link.rules], reason)
        elif watch.connector and watch.connector.has_foreign_store and "kv.content" in link.rules:
            self.loads = loads.ChangedLoads(self.blocks.block_size)
        self._audits: dict[int, _Audit] = {}
        self._parked: dict[int, _Audit] = {}  # those that are with the reference
        self._is_completing = False
        self._numbered, self._chosen_at, self._explained_at = 0, monotonic(), -math.inf
        # The workers free what they are sent through shared memory.
        self._shares_media = (
            getattr(model.multimodal_config, "mm_processor_cache_type", "") == "shm"
        )
        self._is_only_eager = model.enforce_eager
        self._source = recorder.declare(describe(config, link))

    @property
    def has_work(self) -> bool:
        return bool(self._audits or self._parked)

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
            self._record(chosen.request, chosen.traits, header)
            if self.loads:
                self.loads.earn()
        self.budget.credit -= monotonic() - now
        self.is_choosing = self._may_choose()

    def follow_loads(self, step: Any) -> None:
        """Call after each schedule and its `choose`. These audits do not wait for credit."""
        scheduler, admitted = self._scheduler, step.scheduled_new_reqs
        assert self.loads is not None
        is_due = self.loads.is_due(admits=bool(admitted))
        if not (header := (admitted or is_due) and getattr(step, "infersan", None)):
            return
        new = [scheduler.requests[each.req_id] for each in admitted]
        if new and header.cache:
            self.loads.describe(header.cache, new)
        for request, sound in self.loads.readers(new, scheduler.running) if is_due else ():
            audit = next((a for a in self._audits.values() if a.request is request), None)
            if not audit and len(self._audits) < orders.MOST_AUDITS + _MOST_FOR_LOADS:
                for chosen in self._chooser.eligible([request], header.step, ()):
                    audit = self._record(request, [*chosen.traits, loads.TRAIT], header)
            if audit:
                audit.sound, audit.is_urgent, audit.is_ahead = sound, True, True

    def _record(self, request: Any, traits: list[str], header: Any) -> _Audit:
        audit = self._open(request, traits)
        audit.until = request.num_tokens + orders.RECORDED_TOKENS + self._least
        header.watch = {**(header.watch or {}), audit.name: audit.number}
        self.budget.credit -= _RECORDING_SECONDS
        return audit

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
        for audit in [*self._audits.values(), *self._parked.values()]:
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
        audit = self._next() if self.has_work else None
        if self.loads and all(each.sound is None for each in self._audits.values()):
            self.blocks.relent()
        has_run = False
        if audit and audit.subject and (is_idle or budget.allows(is_urgent=audit.is_urgent)):
            has_run = self._advance(audit, audit.subject)
            if not is_idle:
                budget.spend(seconds := monotonic() - began)
                self._recorder.channel.counts[self._busy] += round(seconds * 1e6)
        self.is_choosing = self._may_choose()
        return has_run

    def complete(self) -> None:
        """Every open audit, without regard to the budget. Those that lack a slot stay open."""
        for audit in self._audits.values():
            audit.until = 0
        self._is_completing, stuck, deadline = True, 0, monotonic() + _COMPLETION_SECONDS
        try:
            while self.has_work and stuck <= 2 * _MOST_RESTARTS * orders.MOST_AUDITS:
                is_scoring = self._recorder.ask(self._source, Hurry()) is True
                if monotonic() > deadline:
                    self.drop("no verdict")
                while self.turn(is_idle=True):
                    stuck = 0
                if seconds := self.blocks.wait() or _TURN_SECONDS * (
                    is_scoring and not self._audits
                ):
                    sleep(seconds)
                    continue
                stuck += 1
                if (first := self._next()) and first.since:  # no step will come to make room
                    first.restarts += 1
        finally:
            self._is_completing = False

    def _next(self) -> _Audit | None:
        """Reads the checker's verdicts, and returns the audit whose turn it is."""
        verdict: Verdict
        for verdict in self._link.channel.take(self._source):
            if verdict.renews:
                self.drop("a fallback", renews=True)
            number = verdict.audit
            if not (audit := self._audits.get(number) or self._parked.pop(number, None)):
                continue
            if verdict.blames_cache and self._link.contains:
                self._distrust(audit.loaded)  # the ledger knows no writer of these
            audit.replays += verdict.replays
            audit.is_urgent, audit.is_ahead, audit.since = verdict.is_urgent, False, 0.0
            self._audits[number] = audit
            if not verdict.replays:
                del self._audits[number]
            if verdict.parks:
                self._parked[number] = audit
        if len(self._parked) > 2 * orders.MOST_AUDITS:  # by a checker that has been replaced
            del self._parked[next(iter(self._parked))]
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
        ahead = [audit for audit in ready if audit.is_ahead]
        if ahead and len(ahead) == sum(audit.is_urgent for audit in ready):  # and no suspect
            for audit in ready:
                audit.chunks = audit.chunks if audit.is_ahead else None
            ready = ahead
        # All share the spare blocks, so one that has begun a replay goes on.
        return min(
            ready, key=lambda a: (not a.chunks, bool(a.since), not a.is_urgent), default=None
        )

    def _close_recording(self, audit: _Audit) -> Subject:
        entry = arrival_of(audit.request).entry
        audit.subject = subject = Subject.of(audit.request, entry.step if entry else 0)
        if entry:
            size = self.blocks.block_size
            first = (entry.cached - entry.loaded) // size if audit.sound is None else audit.sound
            if entry.loaded or audit.sound is not None:
                audit.loaded = audit.request.block_hashes[first : -(-entry.cached // size)]
        audit.hashes, audit.request = audit.request.block_hashes[: audit.sound], None
        return subject

    def _abandon(self, audit: _Audit, reason: str) -> None:
        del (self._audits if audit.number in self._audits else self._parked)[audit.number]
        self._send(Abandoned(audit.number, reason))

    def _has_slot(self) -> bool:
        """A worker has one for each request that may run, and frees it with the next step."""
        scheduler = self._scheduler
        return bool(len(scheduler.running) < scheduler.vllm_config.scheduler_config.max_num_seqs)

    def _advance(self, audit: _Audit, subject: Subject) -> bool:
        if not self._has_slot():
            self.due = 0.0  # one may be free for a single step
            return False
        if not (audit.is_recorded or self._collect(audit, subject)):
            return False
        if self._link.contains:
            self._link.pass_gate()  # the checker may want a freed block back
        if audit.chunks and not audit.chunks.has_room():
            audit.chunks, audit.restarts = None, audit.restarts + 1
        if not (chunks := audit.chunks or self._begin(audit, subject)):
            return False
        start, finished = chunks.position, [*self._scheduler.finished_req_ids]
        answers = chunks.run(self._ask, self.budget.tokens, finished)
        if refusal := answers[0].refusal:
            if refusal != orders.NO_SLOT:
                self._abandon(audit, refusal)
            return False
        if chunks.replay.way == "prefill":
            self.budget.pace(chunks.position - start, max(answer.seconds for answer in answers))
        if chunks.is_over:
            audit.replays.popleft()
            audit.chunks, audit.since = None, 0.0 if audit.replays else monotonic()
            self._send(chunks.result(audit.number, is_last=not audit.replays))
        return True

    def _collect(self, audit: _Audit, subject: Subject) -> bool:
        found: list[Recording | None] = self._ask("collect", audit.number, subject.tokens)
        recording = next(filter(None, found), None)
        self.budget.credit += _RECORDING_SECONDS - (recording.seconds if recording else 0)
        if not (recording and (readings := recording.readings)):
            self._abandon(audit, "no token was recorded")
            return False
        end = readings.start + len(recording.paths)
        del subject.tokens[end + 1 :]
        audit.is_recorded, audit.first = True, readings.start
        audit.replays.append(Replay("prefill", readings.start, end))
        is_text = not (subject.media or subject.embeddings) and end < _LONGEST_PASSAGE
        text = subject.tokens if is_text else [], subject.adapter.path if subject.adapter else ""
        self._send(Recorded(audit.number, readings, recording.paths, subject.prompt_end, *text))
        return True

    def _begin(self, audit: _Audit, subject: Subject) -> Chunks | None:
        replay, audit.since = audit.replays[0], audit.since or monotonic()
        chunks = Chunks(replay, subject, self.blocks, self._least, self._most)
        is_still = self._is_completing or not self._scheduler.running
        # A program that holds the model can write to it unseen.
        is_doubted = audit.is_urgent and replay.way in ("rechunked", "as loaded")
        doubt = "has_other_weights", subject.admitted, replay.way == "as loaded"
        if audit.sound is not None and audit.is_urgent:
            self.blocks.insist(replay.end)
        if audit.restarts > _MOST_RESTARTS:
            self._abandon(audit, "no room in the cache")
        elif any(item.data is None or self._shares_media for item in subject.media):
            self._abandon(audit, "its media are gone")
        elif chunks.find_room(
            audit.hashes, audit.first, self._queues.dispatched, is_still=is_still
        ):
            if is_doubted and any(self._ask(*doubt)):
                self._abandon(audit, UPDATED)
            else:
                audit.chunks, audit.since = chunks, 0.0
        return audit.chunks

    def _send(self, event: object) -> None:
        """The checker may come to act on a replay, or on the end of one."""
        if self._link.waits and isinstance(event, Replayed | Abandoned):
            self._link.gate(event, self._source)
        else:
            self._link.channel.send(self._source, event)
