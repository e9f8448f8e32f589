"""A scheduler's side of audits: has requests recorded, and replays them as the checker orders.

The engine's scheduling never hears of a replay, so that no client, metric, cache or connector does.
Each of its steps is made between two of the engine's own.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, TypeVar

from infersan.events import RequestId
from infersan.events.replay import (
    UPDATED,
    Abandoned,
    NewAuditor,
    Recorded,
    Replay,
    Replayed,
    Verdict,
    Watched,
    Way,
)
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay import orders
from infersan.instrument.replay.budget import Budget
from infersan.instrument.replay.choice import Chooser
from infersan.instrument.replay.chunks import Chunks
from infersan.instrument.replay.orders import Recording, Subject
from infersan.trace import audits as counters

TURN_SECONDS = 0.02
_RECORDING_SECONDS = 0.005  # paid ahead for each request, and settled when it is known
_ADMISSION_SECONDS = 1.0  # after which a running request will do
_PATIENCE_SECONDS = 30.0  # for a verdict, or for room in the cache
_NAN_SECONDS = 60.0  # between two explanations
_NAN_DECODES = 4
MOST_RESTARTS = 4
_LONGEST_PASSAGE = 4096  # that the reference might take
NO_ROOM = "no room in the cache"
S = TypeVar("S", bound=Subject)


@dataclass
class Audit(Generic[S]):
    number: int
    request: Any  # the engine's, until its recording ends
    name: RequestId
    until: float = math.inf  # its tokens by then
    subject: S | None = None
    hashes: list[Any] = field(default_factory=list)  # by which the prefix cache knows it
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


class Auditor(ABC, Generic[S]):
    def __init__(
        self,
        recorder: Recorder,
        link: SchedulerLink,
        model: NewAuditor,
        budget: Budget,
        chooser: Chooser,
    ) -> None:
        self.due = 0.0  # when `turn` is next to be called
        self.is_choosing = True  # the engine is to offer its requests after each schedule
        self.budget, self._link, self._chooser = budget, link, chooser
        self._recorder, self._busy = recorder, recorder.counter(counters.BUSY)
        self._audits: dict[int, Audit[S]] = {}
        self._parked: dict[int, Audit[S]] = {}  # those that are with the reference
        self._numbered, self._chosen_at, self._explained_at = 0, monotonic(), -math.inf
        self._source = recorder.declare(model)

    @abstractmethod
    def _steps(self) -> tuple[int, int]:
        """The number of the engine's last step, and how many of its steps have had tokens."""

    @abstractmethod
    def _name_of(self, request: Any) -> str:
        """As the checker calls it."""

    @abstractmethod
    def _has_ended(self, audit: Audit[S]) -> bool:
        """Whether its request will give no more tokens to record."""

    @abstractmethod
    def _subject_of(self, audit: Audit[S]) -> S: ...

    @abstractmethod
    def _recording(self, audit: Audit[S], subject: S) -> Recording | None: ...

    @abstractmethod
    def _has_slot(self) -> bool:
        """Whether the model can take one more request."""

    @abstractmethod
    def _obstacle(self, replay: Replay, subject: S) -> str:
        """Why this replay can never run."""

    @abstractmethod
    def _find_room(self, audit: Audit[S], subject: S) -> Chunks | None:
        """For the first of its replays."""

    @abstractmethod
    def _has_other_weights(self, subject: S, *, than_loaded: bool) -> bool:
        """Than those with which it was admitted, or than those of start-up."""

    def _distrust(self, audit: Audit[S]) -> None:
        """Its `loaded` KV, of which the ledger knows no writer."""

    @property
    def has_work(self) -> bool:
        return bool(self._audits or self._parked)

    def _choose(self, new: list[Any], running: list[Any], step: int) -> list[Audit[S]]:
        """Opens audits for those of a step's requests that are to be recorded."""
        now, opened = monotonic(), list[Audit[S]]()
        if not (new or now > self._chosen_at + _ADMISSION_SECONDS):
            return opened
        self._chosen_at = now
        while self._may_choose():
            watched = {audit.name for audit in self._audits.values()}
            if not (chosen := self._chooser.choose(new, running, step, watched)):
                break
            opened.append(self._record(chosen.request, chosen.name, chosen.traits))
        self.budget.credit -= monotonic() - now
        self.is_choosing = self._may_choose()
        return opened

    def _record(self, request: Any, name: RequestId, traits: list[str]) -> Audit[S]:
        self.budget.credit -= _RECORDING_SECONDS
        return self._open(request, name, traits)

    def _may_choose(self) -> bool:
        return self.budget.credit > 0 and len(self._audits) < orders.MOST_AUDITS

    def _open(
        self, request: Any, name: RequestId, traits: list[str], *, is_nan: bool = False
    ) -> Audit[S]:
        self._numbered = number = self._numbered + 1
        audit = self._audits[number] = Audit(number, request, name)
        self._send(Watched(number, name, self._name_of(request), traits, is_nan))
        return audit

    def explain(self, request: Any, name: RequestId, ways: Sequence[Way]) -> None:
        """For a request whose logits are not finite in the step that is being read. `ways` are
        those in which this engine can decode it again."""
        if monotonic() < self._explained_at + _NAN_SECONDS:
            return
        self._explained_at, audit = monotonic(), self._open(request, name, [], is_nan=True)
        subject, audit.is_recorded, audit.is_urgent = self._close_recording(audit), True, True
        end = len(subject.tokens)
        subject.tokens.append(0)  # in the place of the one that it is about to sample
        audit.replays += Replay("search", end - 1, end), Replay("prefill", end - 1, end)
        if (start := max(subject.prompt_end, end - _NAN_DECODES)) < end:
            audit.replays += [Replay(way, start, end) for way in ways]

    def drop(self, reason: str, *, renews: bool = False) -> None:
        """What has been served so far may no longer be what the engine would compute."""
        for audit in [*self._audits.values(), *self._parked.values()]:
            self._abandon(audit, reason)
        self._chooser.since = self._steps()[0]
        if renews:
            self.budget.renew()
            self.is_choosing = True

    def ready(self, *, is_idle: bool = False) -> Audit[S] | None:
        """The audit that `turn` would go on with. It runs nothing."""
        self.due = monotonic() + TURN_SECONDS
        self.budget.earn(self._steps()[1])
        audit = self._next() if self.has_work else None
        self.is_choosing = self._may_choose()
        is_allowed = audit and (is_idle or self.budget.allows(is_urgent=audit.is_urgent))
        return audit if is_allowed else None

    def turn(self, *, is_idle: bool = False) -> bool:
        """Call between two steps. Returns whether the model has run."""
        began = monotonic()
        if not ((audit := self.ready(is_idle=is_idle)) and audit.subject):
            return False
        has_run = self._advance(audit, audit.subject)
        if not is_idle:
            self.budget.spend(seconds := monotonic() - began)
            self._recorder.channel.counts[self._busy] += round(seconds * 1e6)
        self.is_choosing = self._may_choose()
        return has_run

    def _next(self) -> Audit[S] | None:
        """Reads the checker's verdicts, and returns the audit whose turn it is."""
        verdict: Verdict
        for verdict in self._link.channel.take(self._source):
            if verdict.renews:
                self.drop("a fallback", renews=True)
            number = verdict.audit
            if not (audit := self._audits.get(number) or self._parked.pop(number, None)):
                continue
            if verdict.blames_cache and self._link.contains:
                self._distrust(audit)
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
            if audit.request and self._has_ended(audit):
                self._close_recording(audit)
            if audit.since and audit.since < overdue:
                self._abandon(audit, NO_ROOM if audit.replays else "no verdict")
            elif audit.subject and (audit.replays or not audit.is_recorded):
                ready.append(audit)
        ahead = [audit for audit in ready if audit.is_ahead]
        if ahead and len(ahead) == sum(audit.is_urgent for audit in ready):  # and no suspect
            for audit in ready:
                audit.chunks = audit.chunks if audit.is_ahead else None
            ready = ahead
        # All share the spare room, so one that has begun a replay goes on.
        return min(
            ready, key=lambda a: (not a.chunks, bool(a.since), not a.is_urgent), default=None
        )

    def _close_recording(self, audit: Audit[S]) -> S:
        audit.subject = subject = self._subject_of(audit)
        audit.request = None
        return subject

    def _abandon(self, audit: Audit[S], reason: str) -> None:
        del (self._audits if audit.number in self._audits else self._parked)[audit.number]
        self._send(Abandoned(audit.number, reason))

    def _advance(self, audit: Audit[S], subject: S) -> bool:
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
        start, answers = chunks.position, chunks.run(self.budget.tokens)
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

    def _collect(self, audit: Audit[S], subject: S) -> bool:
        recording = self._recording(audit, subject)
        self.budget.credit += _RECORDING_SECONDS - (recording.seconds if recording else 0)
        if not (recording and (readings := recording.readings)):
            self._abandon(audit, "no token was recorded")
            return False
        end = readings.start + len(recording.paths)
        del subject.tokens[end + 1 :]
        audit.is_recorded, audit.first = True, readings.start
        audit.replays.append(Replay("prefill", readings.start, end))
        is_text = subject.is_text and end < _LONGEST_PASSAGE
        text = subject.tokens if is_text else [], subject.adapter_folder
        self._send(Recorded(audit.number, readings, recording.paths, subject.prompt_end, *text))
        return True

    def _begin(self, audit: Audit[S], subject: S) -> Chunks | None:
        replay, audit.since = audit.replays[0], audit.since or monotonic()
        # A program that holds the model can write to it unseen.
        is_doubted = audit.is_urgent and replay.way in ("rechunked", "as loaded")
        if audit.restarts > MOST_RESTARTS:
            self._abandon(audit, NO_ROOM)
        elif reason := self._obstacle(replay, subject):
            self._abandon(audit, reason)
        elif chunks := self._find_room(audit, subject):
            than_loaded = replay.way == "as loaded"
            if is_doubted and self._has_other_weights(subject, than_loaded=than_loaded):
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
