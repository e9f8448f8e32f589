"""The first rank's auditor: has requests recorded, and orders each step of their replays."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from infersan.events.replay import Replay, Watched
from infersan.ids import shorten
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay.auditor import NO_ROOM, Audit, Auditor
from infersan.instrument.replay.budget import Budget
from infersan.instrument.replay.chunks import Chunks
from infersan.instrument.replay.orders import RULES, Answer, Recording
from infersan.instrument.sglang.replay import choice
from infersan.instrument.sglang.replay.description import describe
from infersan.instrument.sglang.replay.orders import Chunk, Subject
from infersan.instrument.sglang.replay.recordings import Tape
from infersan.instrument.sglang.replay.replayer import OTHER_LOGITS, Replayer
from infersan.instrument.sglang.replay.room import Room
from infersan.instrument.sglang.replay.updates import Updates

Ask = Callable[[Chunk], Answer]  # has every rank run it
_LEAST_TOKENS = 2
_ROOM_SECONDS = 3.0  # a request that is too long stays so
_CROWDED_OUT = 32  # audits in a row


class _Chunks(Chunks):
    def __init__(
        self, replay: Replay, subject: Subject, most: int, room: Room, ask: Ask, *, evicts: bool
    ) -> None:
        super().__init__(replay, subject, _LEAST_TOKENS, most)
        self._subject, self._room, self._ask, self._evicts = subject, room, ask, evicts

    def has_room(self) -> bool:
        return self._room.is_held

    def run(self, size: int) -> list[Answer]:
        end, news = self._next_end(size), None if self._answers else self._subject
        chunk = Chunk(self.replay, self.position, end, news, self._evicts)
        self._note(end, answers := [self._ask(chunk)])
        return answers


class SchedulerAuditor(Auditor[Subject]):
    def __init__(
        self, recorder: Recorder, scheduler: Any, link: SchedulerLink, replayer: Replayer, ask: Ask
    ) -> None:
        """`scheduler` is a weak proxy."""
        self._scheduler, self._replayer, self._ask = scheduler, replayer, ask
        self._runner = scheduler.tp_worker.model_runner
        self._vocabulary = scheduler.model_config.vocab_size
        self._has_drafts = not scheduler.spec_algorithm.is_none()
        self._most = min(scheduler.max_prefill_tokens, scheduler.chunked_prefill_size or 1 << 30)
        self.updates = Updates(scheduler)
        self.step = self._crowded_out = 0
        self._tapes: dict[int, Tape] = {}  # by audit
        self._unsent: dict[int, Watched] = {}
        budget = Budget(recorder.settings.audit, self._runner.device, self._most)
        traits = {"has_drafts": self._has_drafts, "is_lossy": scheduler.enable_lmcache}
        chooser = choice.RequestChooser(self.not_covered, **traits)
        super().__init__(recorder, link, describe(scheduler, link), budget, chooser)

    def not_covered(self, reason: str) -> None:
        self._recorder.not_covered([rule for rule in RULES if rule in self._link.rules], reason)

    def launch(self, batch: Any) -> None:
        """Ahead of a live step."""
        self.step, self.updates.is_cache_empty = self.step + 1, False
        new = [] if batch.forward_mode.is_decode() else choice.enter(batch.reqs, self.step)
        if self.updates.is_cache_stale:
            self.not_covered("from a weight update until the prefix cache is flushed")
            self._chooser.since = self.step
        elif self.is_choosing:
            for audit in self._choose(new, batch.reqs, self.step):
                self._tapes[audit.number] = Tape.of(audit.request)

    def record(self, iteration: int, path: str, batch: Any, output: Any) -> None:
        """After a live forward pass, and ahead of the sampler, which changes logits in place."""
        for tape in self._tapes.values():
            if tape.is_over or tape.request.rid not in batch.rids:
                continue
            logits, width, drafts = output.next_token_logits, 1, None
            if is_verify := batch.forward_mode.is_target_verify():
                width = len(batch.input_ids) // len(batch.rids)
            is_whole = logits is not None and logits.shape[1] >= self._vocabulary
            is_whole &= output.next_token_logits_layout is None
            is_regular = batch.ragged_verify_layout is None and self._replayer.verifies_alike
            if is_verify and not (is_whole and is_regular):
                self.not_covered("drafts whose logits are sharded, ragged or from another head")
            elif is_whole:
                lines = slice(first := batch.rids.index(tape.request.rid) * width, first + width)
                if is_verify:
                    drafts = torch.stack([batch.input_ids[lines], batch.positions[lines]])
                tape.record(iteration, path, logits[lines], drafts)

    def follow(self, iteration: int) -> None:
        """After SGLang has read a step's result."""
        for number, tape in self._tapes.items():
            if not tape.is_over:
                tape.follow(iteration, self._vocabulary)
            if number in self._unsent and any(step.gave for step in tape.steps):
                self._introduce(number)

    def ready(self, *, is_idle: bool = False) -> Audit[Subject] | None:
        """Not while it would only find that it must wait, since a turn stops every rank."""
        if not (audit := super().ready(is_idle=is_idle)):
            return None
        if not self._has_slot():
            self.due = 0.0  # one may be free for a single step
            return None
        if audit.replays and not (audit.chunks or self._fits(audit)):
            audit.since = audit.since or monotonic()
            self._audits[audit.number] = self._audits.pop(audit.number)  # a shorter one may fit
            if not audit.is_urgent and monotonic() > audit.since + _ROOM_SECONDS:
                self._abandon(audit, NO_ROOM)
            return None
        return audit

    def _send(self, event: object) -> None:
        """The checker hears of a step only with its result, and must know a request by then."""
        if isinstance(event, Watched):
            self._unsent[event.audit] = event
        else:
            self._introduce(getattr(event, "audit", 0))
            super()._send(event)

    def _introduce(self, number: int) -> None:
        if watched := self._unsent.pop(number, None):
            super()._send(watched)

    def _abandon(self, audit: Audit[Subject], reason: str) -> None:
        self._tapes.pop(audit.number, None)
        self._crowded_out += reason == NO_ROOM and not self._replayer.reserve.is_resting
        if reason == OTHER_LOGITS:
            self.not_covered(reason)
        elif self._crowded_out >= _CROWDED_OUT:
            self.not_covered("requests that find no room in the KV cache")
        super()._abandon(audit, reason)

    def _steps(self) -> tuple[int, int]:
        return self.step, self.step

    def _name_of(self, request: Any) -> str:
        return shorten(request.rid)

    def _has_ended(self, audit: Audit[Subject]) -> bool:
        req = audit.request
        is_gone = not req.kv.holds_kv and req.owner_list is None  # as after an abort in the queue
        return bool(self._tapes[audit.number].is_over or req.finished() or is_gone)

    def _subject_of(self, audit: Audit[Subject]) -> Subject:
        req, tape, folder = audit.request, self._tapes[audit.number], ""
        tape.is_over = True
        if req.lora_id:  # the reference declines one that it cannot find
            folder = getattr(self._runner.lora_manager.lora_refs.get(req.lora_id), "lora_path", "")
            folder = folder or "unknown"
        admitted = req._infersan_entry.step
        return Subject([*tape.tokens], tape.prompt_end, admitted, req.lora_id, folder)

    def _recording(self, audit: Audit[Subject], subject: Subject) -> Recording | None:
        with self._replayer.alone():
            return self._tapes.pop(audit.number).collect(subject.tokens)

    def _has_slot(self) -> bool:
        return bool(self._scheduler.req_to_token_pool.free_slots)

    def _obstacle(self, replay: Replay, subject: Subject) -> str:
        if not 0 <= min(subject.tokens) <= max(subject.tokens) < self._vocabulary:
            return "its tokens are not in the vocabulary"
        is_decoded = replay.way in ("decode", "graph")
        return "a model with drafts never decodes" if is_decoded and self._has_drafts else ""

    def _find_room(self, audit: Audit[Subject], subject: Subject) -> Chunks | None:
        if not self._fits(audit):
            return None
        self._crowded_out = 0
        parts = audit.replays[0], subject, self._most, self._replayer.room, self._ask
        return _Chunks(*parts, evicts=self._may_evict(audit))

    def _fits(self, audit: Audit[Subject]) -> bool:
        return self._replayer.room.fits(audit.replays[0].end) or self._may_evict(audit)

    def _may_evict(self, audit: Audit[Subject]) -> bool:
        return self._replayer.reserve.allows(audit.replays[0].end, is_urgent=audit.is_urgent)

    def _has_other_weights(self, subject: Subject, *, than_loaded: bool) -> bool:
        return than_loaded and self.updates.has_happened  # an update drops the open audits
