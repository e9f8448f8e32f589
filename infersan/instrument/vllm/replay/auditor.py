"""An engine core's auditor. Each step of a replay is one call of the workers."""

from time import monotonic, sleep
from typing import Any

from infersan.events import RequestId
from infersan.events.replay import Hurry, Replay, Way
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay import orders
from infersan.instrument.replay.auditor import MOST_RESTARTS, TURN_SECONDS, Audit, Auditor
from infersan.instrument.replay.budget import Budget
from infersan.instrument.replay.chunks import Chunks
from infersan.instrument.replay.orders import Recording
from infersan.instrument.vllm.replay import loads
from infersan.instrument.vllm.replay.blocks import SpareBlocks
from infersan.instrument.vllm.replay.choice import RequestChooser
from infersan.instrument.vllm.replay.chunks import Ask, BlockChunks
from infersan.instrument.vllm.replay.description import describe
from infersan.instrument.vllm.replay.orders import Subject
from infersan.instrument.vllm.scheduler.requests import arrival_of
from infersan.instrument.vllm.transfer import connectors

_COMPLETION_SECONDS = 1800.0  # the reference may be starved of processor time
_MOST_FOR_LOADS = 4  # audits, beyond those of the sample


class CoreAuditor(Auditor[Subject]):
    def __init__(self, recorder: Recorder, scheduler: Any, watch: Any, ask: Ask) -> None:
        """`scheduler` and its `watch` are weak proxies."""
        config, link = scheduler.vllm_config, watch.link
        model, drafts = config.model_config, config.num_speculative_tokens
        self._scheduler, self._queues, self._ask = scheduler, watch.queues, ask
        self._distrust_hashes = watch.distrust
        self._least = drafts + 2
        self._most = min(config.scheduler_config.max_num_batched_tokens, model.max_model_len)
        self.blocks = SpareBlocks(scheduler.kv_cache_manager.block_pool, link.layout, drafts)
        self._is_completing = False
        # The workers free what they are sent through shared memory.
        self._shares_media = (
            getattr(model.multimodal_config, "mm_processor_cache_type", "") == "shm"
        )
        self._decodes: list[Way] = ["decode"] if model.enforce_eager else ["decode", "graph"]
        budget = Budget(recorder.settings.audit, config.device_config.device_type, self._most)
        is_lossy = connectors.is_lossy(scheduler.connector)
        chooser = RequestChooser(has_drafts=bool(drafts), is_lossy=is_lossy)
        self.loads: loads.ChangedLoads | None = None
        if is_lossy:
            reason = "requests with cached KV, since the connector is set to load an approximation"
            recorder.not_covered([rule for rule in orders.RULES if rule in link.rules], reason)
        elif watch.connector and watch.connector.has_foreign_store and "kv.content" in link.rules:
            self.loads = loads.ChangedLoads(self.blocks.block_size)
        super().__init__(recorder, link, describe(config, link), budget, chooser)

    def choose(self, step: Any) -> None:
        if not (header := getattr(step, "infersan", None)):
            return
        scheduler = self._scheduler
        new = [scheduler.requests[each.req_id] for each in step.scheduled_new_reqs]
        for audit in self._choose(new, scheduler.running, header.step):
            self._watch(audit, header)
            if self.loads:
                self.loads.earn()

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
                audit = self._record_load(request, header)
            if audit:
                audit.sound, audit.is_urgent, audit.is_ahead = sound, True, True

    def _record_load(self, request: Any, header: Any) -> Audit[Subject] | None:
        if not (chosen := self._chooser.candidate(request, header.step)):
            return None
        audit = self._record(request, chosen.name, [*chosen.traits, loads.TRAIT])
        self._watch(audit, header)
        return audit

    def _watch(self, audit: Audit[Subject], header: Any) -> None:
        audit.until = audit.request.num_tokens + orders.RECORDED_TOKENS + self._least
        header.watch = {**(header.watch or {}), audit.name: audit.number}

    def ready(self, *, is_idle: bool = False) -> Audit[Subject] | None:
        audit = super().ready(is_idle=is_idle)
        if self.loads and all(each.sound is None for each in self._audits.values()):
            self.blocks.relent()
        return audit

    def explain_nan(self, name: RequestId) -> None:
        if (request := self._scheduler.requests.get(name)) is not None:
            self.explain(request, name, self._decodes)

    def complete(self) -> None:
        """Every open audit, without regard to the budget. Those that lack a slot stay open."""
        for audit in self._audits.values():
            audit.until = 0
        self._is_completing, stuck, deadline = True, 0, monotonic() + _COMPLETION_SECONDS
        try:
            while self.has_work and stuck <= 2 * MOST_RESTARTS * orders.MOST_AUDITS:
                is_scoring = self._recorder.ask(self._source, Hurry()) is True
                if monotonic() > deadline:
                    self.drop("no verdict")
                while self.turn(is_idle=True):
                    stuck = 0
                if seconds := self.blocks.wait() or TURN_SECONDS * (
                    is_scoring and not self._audits
                ):
                    sleep(seconds)
                    continue
                stuck += 1
                if (first := self._next()) and first.since:  # no step will come to make room
                    first.restarts += 1
        finally:
            self._is_completing = False

    def _steps(self) -> tuple[int, int]:
        return self._queues.dispatched, self._queues.worked

    def _name_of(self, request: Any) -> str:
        return arrival_of(request).origin.name

    def _has_ended(self, audit: Audit[Subject]) -> bool:
        return bool(audit.request.is_finished() or audit.request.num_tokens >= audit.until)

    def _subject_of(self, audit: Audit[Subject]) -> Subject:
        if entry := arrival_of(audit.request).entry:
            size = self.blocks.block_size
            first = (entry.cached - entry.loaded) // size if audit.sound is None else audit.sound
            if entry.loaded or audit.sound is not None:
                audit.loaded = audit.request.block_hashes[first : -(-entry.cached // size)]
        audit.hashes = audit.request.block_hashes[: audit.sound]
        return Subject.of(audit.request, entry.step if entry else 0)

    def _recording(self, audit: Audit[Subject], subject: Subject) -> Recording | None:
        found: list[Recording | None] = self._ask("collect", audit.number, subject.tokens)
        return next(filter(None, found), None)

    def _has_slot(self) -> bool:
        """A worker has one for each request that may run, and frees it with the next step."""
        scheduler = self._scheduler
        return bool(len(scheduler.running) < scheduler.vllm_config.scheduler_config.max_num_seqs)

    def _obstacle(self, replay: Replay, subject: Subject) -> str:
        is_gone = any(item.data is None or self._shares_media for item in subject.media)
        return "its media are gone" if is_gone else ""

    def _find_room(self, audit: Audit[Subject], subject: Subject) -> Chunks | None:
        if audit.sound is not None and audit.is_urgent:
            self.blocks.insist(audit.replays[0].end)
        scheduler, sizes = self._scheduler, (self._least, self._most)
        chunks = BlockChunks(audit.replays[0], subject, sizes, self.blocks, scheduler, self._ask)
        is_still, step = self._is_completing or not scheduler.running, self._queues.dispatched
        has_room = chunks.find_room(audit.hashes, audit.first, step, is_still=is_still)
        return chunks if has_room else None

    def _distrust(self, audit: Audit[Subject]) -> None:
        self._distrust_hashes(audit.loaded)

    def _has_other_weights(self, subject: Subject, *, than_loaded: bool) -> bool:
        return any(self._ask("has_other_weights", subject.admitted, than_loaded))
