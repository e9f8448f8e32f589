"""Sends some of the audits that passed to the reference, and names the module of a mismatch."""

import math
from collections.abc import Callable
from pathlib import Path
from time import monotonic, time
from typing import Any, NamedTuple

from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.events.replay import UPDATED, Recorded, Replay, Replayed, ServedCheckpoint, Verdict
from infersan.invariants.model.departure import compare_modules
from infersan.invariants.model.reference import Departure, Scored
from infersan.records import Audit
from infersan.reference import background, checkpoint, verdict
from infersan.reference.settings import Choices, NotCoveredError, Passage, Scores
from infersan.trace import audits as counters
from infersan.trace import health

RULES = ["model.reference"]
_MOST_PASSAGES, _MOST_TOKENS = 8, 4096  # in one pass
_MOST_FLOPS, _MOST_READ = 3e13, 1 << 36
_GATHERING_SECONDS = 5.0
# After a verdict, passes take a hundredth of a core.
_LEAST_REST_SECONDS, _REST_OVER_WORK = 600.0, 100
_TOO_LONG_TO_TELL = 32  # requests in a row
_VERIFY = "; run `infersan verify` instead"


class _Sample(NamedTuple):
    audit: int
    name: str
    passage: Passage
    logprobs: Any


class _Mismatch(NamedTuple):
    sample: _Sample
    judgement: verdict.Judgement
    scores: Scores
    widths: dict[str, int]


class References:
    """The engine keeps each request that is with us, until we mail its end or a replay."""

    def __init__(
        self,
        monitor: Monitor,
        served: ServedCheckpoint,
        scheduler: Scheduler,
        mail: Callable[[list[Verdict]], None],
    ) -> None:
        self._monitor, self._scheduler, self._mail = monitor, scheduler, mail
        self._choices, self._began = Choices(**served.choices), time()
        self._samples: list[_Sample] = []
        self._scored: list[tuple[Any, Scores]] = []  # too few for a verdict
        self._pass: background.Pass | None = None
        self._mismatch: _Mismatch | None = None
        self._dropped: set[int] = set()
        self._rested, self._due, self._too_long = 0.0, math.inf, 0
        try:
            self._open(served)
        except (NotCoveredError, OSError) as error:
            is_named = monitor.settings.reference != "auto"
            self._stop(str(error), missed=is_named)

    def _open(self, served: ServedCheckpoint) -> None:
        if served.obstacle:
            raise NotCoveredError(served.obstacle)
        if (name := self._monitor.settings.reference) == "auto":
            self._folder = checkpoint.locate(served.name, served.revision)
        else:
            self._folder = checkpoint.locate(name)
        self._files, self._room = _stamps(self._folder), _MOST_TOKENS
        while (cost := checkpoint.cost(self._folder, self._room)).flops > _MOST_FLOPS:
            self._room = self._room * 7 // 8
        if self._room < 4 * verdict.MIN_TOKENS or cost.read_bytes > _MOST_READ:
            raise NotCoveredError(f"a pass over this model would cost too much{_VERIFY}")

    def _stop(self, reason: str, *, missed: bool = False) -> None:
        self._monitor.note(RULES, reason, missed=missed)
        self._rested = math.inf

    def offer(self, name: str, recorded: Recorded) -> bool:
        """Returns whether it is taken."""
        is_busy = self._pass or self._mismatch or len(self._samples) >= _MOST_PASSAGES
        if is_busy or monotonic() < self._rested or not (tokens := recorded.tokens):
            return False
        if recorded.adapter and not self._is_as_loaded(Path(recorded.adapter)):
            self._monitor.not_covered(RULES, "adapters whose files are newer than the server")
            return False
        if len(tokens) + self._tokens() > self._room:
            self._too_long += not self._samples
            if self._too_long == _TOO_LONG_TO_TELL:
                reason = f"requests of over {self._room} tokens would cost too much{_VERIFY}"
                self._monitor.not_covered(RULES, reason)
            return False
        passage = Passage(tokens, recorded.readings.start, recorded.adapter)
        self._samples.append(_Sample(recorded.audit, name, passage, recorded.readings.logprobs))
        self._due, self._too_long = min(self._due, monotonic() + _GATHERING_SECONDS), 0
        return True

    def _is_as_loaded(self, adapter: Path) -> bool:
        return max(_stamps(adapter).values(), default=math.inf) < self._began

    def _tokens(self) -> int:
        return sum(len(sample.passage.tokens) for sample in self._samples)

    def hurry(self, *, more_may_come: bool) -> bool:
        """Returns whether a verdict is still to come."""
        # A pass turns away the requests that come after its start, and may have too few without.
        if self._samples and not more_may_come:
            self._due = 0.0
        self.tick()
        return bool(self._samples or self._mismatch)

    def tick(self) -> None:
        if self._pass and (outcome := self._pass.outcome):
            samples, self._samples, self._pass = self._samples, [], None
            self._judge(samples, outcome)
            kept = self._mismatch.sample.audit if self._mismatch else 0
            self._mail([Verdict(sample.audit) for sample in samples if sample.audit != kept])
            self._dropped.clear()
        elif not self._pass and self._samples and monotonic() >= self._due:
            passages, self._due = [sample.passage for sample in self._samples], math.inf
            peak = checkpoint.cost(self._folder, self._tokens()).peak_bytes
            self._pass = background.Pass(
                background.Job(self._folder, passages, self._choices, peak)
            )

    def _judge(self, samples: list[_Sample], outcome: background.Outcome) -> None:
        earlier, self._scored = self._scored, []
        rested = monotonic() + max(_LEAST_REST_SECONDS, _REST_OVER_WORK * outcome.seconds)
        adapters = {Path(sample.passage.adapter) for sample in samples if sample.passage.adapter}
        if _stamps(self._folder) != self._files:
            self._stop("the checkpoint's files have changed since the server loaded them")
        elif outcome.reason:
            self._stop(outcome.reason + _VERIFY * outcome.may_pass)
            self._rested = rested if outcome.may_pass or adapters else math.inf
        elif all(map(self._is_as_loaded, adapters)):
            pairs = [*zip((s.logprobs for s in samples), outcome.scores, strict=True), *earlier]
            judgement = verdict.judge(*zip(*pairs, strict=True))
            if judgement.outcome == "unsure":
                self._scored = pairs
            elif judgement.outcome == "agrees":
                self._count(judgement)
                self._rested = rested
                for sample in samples:
                    self._record(sample, judgement, [])
            else:
                self._suspect(samples, judgement, outcome)

    def _count(self, judgement: verdict.Judgement) -> None:
        self._scheduler.replica.rules.check(Scored(judgement.tokens))
        self._monitor.set(counters.REFERENCE, round(judgement.ratio * counters.WHOLE))

    def _record(
        self, sample: _Sample, judgement: verdict.Judgement, modules: list[tuple[str, float]]
    ) -> None:
        """Its error is that of the whole pass, as a multiple of rounding."""
        replica = self._scheduler.replica
        who = replica.engine, replica.ledger.step, self._monitor.now, sample.name, RULES[0]
        record = Audit(*who, "clean" if judgement.outcome == "agrees" else "mismatched")
        record.tokens, record.errors = len(sample.logprobs), {"all": min(judgement.ratio, 1e9)}
        record.noise, record.limit, record.modules = 1.0, judgement.limit, modules
        self._monitor.writer.write(record)

    def _suspect(
        self, samples: list[_Sample], judgement: verdict.Judgement, outcome: background.Outcome
    ) -> None:
        """It takes a replay to name the module, and to learn that there has been no update."""
        index = judgement.worst if judgement.worst < len(samples) else 0
        if (sample := samples[index]).audit in self._dropped:
            self._rested = monotonic() + _REST_OVER_WORK / 10 * outcome.seconds
            return
        self._mismatch = _Mismatch(sample, judgement, outcome.scores[index], outcome.widths)
        end = len(sample.passage.tokens) - 1
        start = max(sample.passage.start, end - background.MODULE_ROWS)
        self._mail([Verdict(sample.audit, [Replay("as loaded", start, end)], is_urgent=True)])

    def replayed(self, replayed: Replayed) -> None:
        if not (mismatch := self._mismatch) or mismatch.sample.audit != replayed.audit:
            return
        (sample, judgement, scores, widths), replica = mismatch, self._scheduler.replica
        self._mismatch, self._rested = None, math.inf
        exact, rounded = scores.exact.modules, scores.rounded.modules
        module, errors = compare_modules(replayed, exact, rounded, widths)
        self._count(judgement)
        self._record(sample, judgement, errors)
        seen = Departure(sample.name, judgement.ratio, judgement.limit, judgement.tokens, module)
        for finding in replica.rules.check(seen):
            violation = replica.response.violation(finding, replica.ledger.step, [sample.name])
            violation.tokens_escaped = len(sample.logprobs)  # and all the others, uncounted
            if replica.response.contains:
                violation.action_detail = "fails the health route"
            replica.judge_health(health.DEPARTS, is_unfit=True)
            self._monitor.announce(violation)

    def abandoned(self, audit: int, reason: str) -> None:
        if self._mismatch and self._mismatch.sample.audit == audit:
            self._mismatch = None
            if reason == UPDATED:
                self._stop("the weights have been updated since they were loaded")
        elif self._pass:
            self._dropped |= {audit} & {sample.audit for sample in self._samples}
        else:
            self._samples = [sample for sample in self._samples if sample.audit != audit]

    def end(self) -> None:
        if self._pass:
            self._pass.stop()


def _stamps(folder: Path) -> dict[str, float]:
    """When each file that says what the model computes was written."""
    files = (path for kind in ("*config.json", "*.safetensors") for path in folder.glob(kind))
    return {path.name: path.stat().st_mtime for path in files if path.exists()}
