"""Takes each audit from a suspicion to a verdict, and orders the replays that this needs."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from infersan.checker.fallbacks import Fallbacks
from infersan.checker.monitor import Monitor
from infersan.checker.references import References
from infersan.checker.scheduler import Scheduler
from infersan.events.channel import CALM
from infersan.events.replay import (
    Abandoned,
    Hurry,
    NewAuditor,
    Recorded,
    Replay,
    Replayed,
    Verdict,
    Watched,
    Way,
)
from infersan.invariants.model import causes, tolerance
from infersan.invariants.model.departure import worst_by_layer
from infersan.invariants.model.replay import Audited, Disagreement
from infersan.invariants.model.tolerance import DRIFT, LIMIT, Suspicion, Tolerance, errors
from infersan.invariants.shadow.sequence import SOUND, Sequence
from infersan.records import Audit, AuditOutcome, Violation
from infersan.trace import audits as counters

_RECENT, _DRIFTING = 8, 6  # a path is suspect when so many of its last requests are off
_LEAST_REQUESTS, _LEAST_TOKENS = 3, 24  # that must bear a drift out
_DECODED = 8  # tokens that are run one at a time


@dataclass
class _Audit:
    watched: Watched
    sequences: list[Sequence]  # one for each admission that was seen
    served: Recorded = field(init=False)
    replays: dict[Way, Replayed] = field(default_factory=dict)
    apart: Any = None  # from the first replay
    errors: dict[str, float] = field(default_factory=dict)  # by path
    suspicion: Suspicion | None = None
    confirmed: Disagreement | None = None
    is_named: bool = False  # by another rule

    def error(self, way: Way, other: Way | None = None) -> float:
        """Of the suspect tokens, from what was served or from the `other` replay."""
        assert self.suspicion
        ours = self.replays[other].readings if other else self.served.readings
        theirs = self.replays[way].readings
        if not (ours and theirs):
            return np.inf
        return float(np.median(errors(ours, theirs)[self.suspicion.tokens]))

    def first_off(self, noise: float) -> int:
        """The token at which the mismatch begins, by either replay: one whose chunk ends where the
        served prefill's did repeats that prefill's fault, and so agrees on the first token."""
        assert self.suspicion
        (tokens, limit, _), apart = self.suspicion, self.apart
        if second := self.replays["rechunked"].readings:
            apart = np.maximum(apart, errors(self.served.readings, second))
        first = next((i for i in tokens if apart[i] > limit * noise), tokens[0])
        while first and apart[first - 1] > DRIFT * noise:  # it may precede its worst window
            first -= 1
        return first


class Audits:
    rules, urgency = ("model.replay", "model.reference"), CALM

    def __init__(
        self,
        monitor: Monitor,
        model: NewAuditor,
        scheduler: Scheduler,
        mail: Callable[[list[Verdict]], None],
    ) -> None:
        self._monitor, self._model, self._scheduler, self._mail = monitor, model, scheduler, mail
        self._tolerance = Tolerance(model)
        has_graphs = model.has_graphs and model.can_avoid_graphs
        self._fallbacks = Fallbacks(monitor, scheduler, has_graphs=has_graphs)
        self._references = model.checkpoint and References(
            monitor, model.checkpoint, scheduler, mail
        )
        self._audits: dict[int, _Audit] = {}
        self._recent: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
        # By path: the error, the noise and the tokens of each request that bears out its drift.
        self._borne_out: defaultdict[str, list[tuple[float, float, int]]] = defaultdict(list)
        self._confirmed: list[_Audit] = []  # and not yet announced
        self._worst = 0.0
        monitor.listeners.append(self._hear)

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        return {
            Watched: self._watched,
            Recorded: self._recorded,
            Replayed: self._replayed,
            Abandoned: self._abandoned,
            Hurry: self._hurry,
        }

    def otherwise(self, event: object) -> None:
        raise TypeError

    def tick(self) -> None:
        if self._references:
            self._references.tick()

    def end(self) -> None:
        if self._references:
            self._references.end()
        for audit in [*self._audits.values()]:
            self._abandoned(Abandoned(audit.watched.audit, "shutdown"))

    def _hurry(self, _: Hurry) -> bool:
        return bool(self._references and self._references.hurry(more_may_come=bool(self._audits)))

    def _hear(self, violation: Violation) -> None:
        if violation.severity == "corruption" and violation.invariant not in self.rules:
            for audit in [*self._audits.values()]:
                audit.is_named |= audit.watched.name in violation.requests

    def _watched(self, watched: Watched) -> None:
        sequence = self._scheduler.replica.ledger.live.get(watched.request)
        self._audits[watched.audit] = _Audit(watched, [sequence] if sequence else [])

    def _recorded(self, recorded: Recorded) -> None:
        if audit := self._audits.get(recorded.audit):
            audit.served = recorded

    def _abandoned(self, abandoned: Abandoned) -> None:
        if self._references:
            self._references.abandoned(abandoned.audit, abandoned.reason)
        if (audit := self._audits.pop(abandoned.audit, None)) is None:
            return
        if audit.confirmed:
            self._confirmed.append(audit)
            self._announce()
        elif audit.suspicion:
            self._conclude(audit, "inconclusive")
        elif audit.apart is None:
            self._conclude(audit, "dropped", abandoned.reason)

    def _conclude(self, audit: _Audit, outcome: AuditOutcome, reason: str = "") -> None:
        self._monitor.add(counters.DROPPED + reason if reason else counters.COMPARED + outcome)
        replica, noise = self._scheduler.replica, float(self._tolerance.noise)
        who = replica.engine, replica.ledger.step, self._monitor.now, audit.watched.name
        tokens = 0 if audit.apart is None else len(audit.apart)
        record = Audit(*who, self.rules[0], outcome, tokens, audit.errors, noise, LIMIT * noise)
        record.modules, record.detail = worst_by_layer(causes.by_module(audit.replays)), reason
        self._monitor.writer.write(record)

    def _replayed(self, replayed: Replayed) -> None:
        verdict = Verdict(replayed.audit)
        if self._references and replayed.way == "as loaded":
            self._references.replayed(replayed)
        elif audit := self._audits.get(replayed.audit):  # or it was an earlier checker's
            audit.replays[replayed.way] = replayed
            if replayed.is_warm:  # it shares the KV that was hit or loaded, and so cannot test it
                others = {*audit.watched.traits} - {"prefix-hit", "transfer"}
                audit.watched.traits = sorted({*others, "warm-replay"})
            if not replayed.is_last:
                return
            verdict.replays = self._judge(audit, replayed.way)
            verdict.is_urgent = audit.suspicion is not None
            if audit.confirmed:
                verdict.blames_cache = audit.confirmed.position == audit.served.readings.start
            has_passed = audit.apart is not None and not (audit.suspicion or verdict.replays)
            if has_passed and self._references and not self._is_explained(audit):
                verdict.parks = self._references.offer(audit.watched.name, audit.served)
        if not verdict.replays:
            self._audits.pop(replayed.audit, None)
        self._announce()
        self._mail([verdict])

    def _judge(self, audit: _Audit, way: Way) -> list[Replay]:
        """Returns what must be run next."""
        if audit.watched.is_nan:
            cause = f"cause: {causes.of_nan(audit.replays)}"
            self._scheduler.replica.response.explain("device.finite", audit.watched.name, cause)
            return []
        if self._is_explained(audit):
            if audit.apart is None or audit.suspicion:
                self._conclude(audit, "dropped", "named by another rule")
            return []
        start = audit.served.readings.start
        end = start + len(audit.served.paths)
        if way == "prefill":
            self._compare(audit)
            if not audit.suspicion:
                self._conclude(audit, "clean")
                self._fallbacks.passed()
            is_sample = sum(each.apart is not None for each in self._audits.values()) == 1
            if audit.suspicion or (is_sample and self._tolerance.wants_sample):
                return [Replay("rechunked", start, end)]
        elif way == "rechunked":
            if self._stands(audit):
                return [Replay("eager", start, end), Replay("jittered", start, end)]
        elif way == "jittered":
            audit.confirmed = self._confirm(audit)
            if audit.confirmed and (decodes := self._decodes(audit, end)):
                return decodes
        if audit.confirmed:
            self._confirmed.append(audit)
        return []

    def _is_explained(self, audit: _Audit) -> bool:
        replica = self._scheduler.replica
        latest = replica.ledger.live.get(audit.watched.request)
        if latest and latest not in audit.sequences and latest.name == audit.watched.name:
            audit.sequences.append(latest)
        causes = {s.cause for s in audit.sequences if s.bad_from != SOUND or s.action}
        return audit.is_named or replica.has_damaged_weights or bool(causes - {*self.rules})

    def _compare(self, audit: _Audit) -> None:
        served, replayed = audit.served, audit.replays["prefill"].readings
        count, noise = len(served.paths), self._tolerance.noise
        apart = errors(served.readings, replayed) if replayed else np.full(count, np.inf)
        audit.apart, audit.suspicion = apart, self._tolerance.suspect(apart)
        self._scheduler.replica.rules.check(Audited(count))
        tokens = {trait: [*range(count)] for trait in audit.watched.traits}
        for index, path in enumerate(served.paths):
            tokens.setdefault(path, []).append(index)
        # A step's path comes first: of the two it is the likelier cause.
        for path, its in sorted(tokens.items(), key=lambda item: item[0] in audit.watched.traits):
            error, recent = min(float(np.median(apart[its])), 2.0), self._recent[path]
            recent.append(error)
            audit.errors[path] = error
            self._monitor.add(counters.TOKENS + path, len(its))
            self._monitor.add(counters.ERROR + path, round(error * len(its) * counters.WHOLE))
            is_off = error > DRIFT * noise and sum(e > DRIFT * noise for e in recent) >= _DRIFTING
            if is_off and not audit.suspicion:
                audit.suspicion = Suspicion(its, DRIFT, path)
        if count >= tolerance.LEAST_TOKENS:
            score = min(np.median(apart[tolerance.worst_window(apart)]), 2.0) / (LIMIT * noise)
            self._worst = max(self._worst, score)
            self._monitor.set(counters.WORST, round(self._worst * counters.WHOLE))

    def _stands(self, audit: _Audit) -> bool:
        """Whether the second replay bears a suspicion out."""
        first, second = (audit.replays[way].readings for way in ("prefill", "rechunked"))
        if first and second:
            self._tolerance.calibrate("rechunked", errors(first, second))
        if not (suspicion := audit.suspicion):
            return False
        if audit.error("rechunked") > suspicion.limit * self._tolerance.noise:
            return True
        self._conclude(audit, "inconclusive")
        return False

    def _confirm(self, audit: _Audit) -> Disagreement | None:
        assert audit.suspicion
        (tokens, limit, path), yardstick = audit.suspicion, self._tolerance
        eager, jittered = (audit.replays[way].readings for way in ("eager", "jittered"))
        own = 0.0
        if eager and jittered:
            yardstick.calibrate("jittered", errors(eager, jittered))
            own = audit.error("jittered", "eager")
        evidence = [(min(audit.error("prefill"), audit.error("rechunked"), 2.0), own, len(tokens))]
        if path:
            evidence = self._borne_out[path] = self._borne_out[path] + evidence
        error, own = (median(each[column] for each in evidence) for column in (0, 1))
        count = sum(each[2] for each in evidence)
        is_enough = not path or (len(evidence) >= _LEAST_REQUESTS and count >= _LEAST_TOKENS)
        if path and is_enough:
            del self._borne_out[path], self._recent[path]
        if not (is_enough and yardstick.exceeds(error, limit, own)):
            self._conclude(audit, "inconclusive")
            return None
        noise, served = max(yardstick.noise, min(own, yardstick.cap)), audit.served
        first = audit.first_off(noise)
        commonest = Counter(served.paths[index] for index in tokens).most_common(1)[0][0]
        watched, position = audit.watched, served.readings.start + first
        paths = [commonest, *watched.traits]
        figures = error, limit * noise, count, len(evidence)
        return Disagreement(watched.request, watched.name, position, paths, *figures, "")

    def _decodes(self, audit: _Audit, end: int) -> list[Replay]:
        """A fault that has been explained once is only counted."""
        assert audit.confirmed
        start = max(audit.confirmed.position, audit.served.prompt_end)
        others = (each for each in self._audits.values() if each is not audit)
        if start >= end or self._fallbacks.is_open or any(each.confirmed for each in others):
            return []
        ways: list[Way] = ["decode", "graph"] if self._model.has_graphs else ["decode"]
        return [Replay(way, start, min(end, start + _DECODED)) for way in ways]

    def _announce(self) -> None:
        """One that is still being explained goes first, so that the alert has the cause."""
        if not self._confirmed or any(each.confirmed for each in self._audits.values()):
            return
        audits, self._confirmed = self._confirmed, []
        audits.sort(key=lambda each: "decode" not in each.replays)
        if [audit for audit in audits if self._fail(audit)]:
            self._mail([Verdict(0, renews=True)])

    def _fail(self, audit: _Audit) -> bool:
        """Returns whether the engine has been made to change its ways."""
        assert audit.confirmed
        served = audit.served.readings
        cause = causes.of_mismatch(served, audit.replays, self._tolerance.noise)
        seen = audit.confirmed._replace(cause=cause.text if cause else "")
        self._conclude(audit, "mismatched")
        # If its first recorded token is off, so may be all that it computed before.
        start = 0 if seen.position == served.start else seen.position
        is_in_graphs = bool(cause and cause.is_in_graphs)
        with self._scheduler.at_gate():
            return any(
                self._fallbacks.failed(finding, seen, audit.sequences, start, is_in_graphs)
                for finding in self._scheduler.replica.rules.check(seen)
            )
