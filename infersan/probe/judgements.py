"""Decides for each answer: corrupt, clean, or not judged and why."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from infersan.probe import drift, symptoms
from infersan.probe.model import IMPOSSIBLE, Answer, Traffic, Trial

UNDECIDED = "differs from the answer alone, with no logprobs to tell rounding from corruption"
_OPEN_ENDED = 20  # characters; after a shorter prompt, a loop is as likely as anything else


class Finding(NamedTuple):
    judgement: str
    request: str
    phase: str
    message: str


@dataclass
class Tally:
    unit: str
    clean: int = 0
    corrupt: int = 0
    flips: int = 0  # of the clean
    largest_drift: float = 0.0  # of the clean
    unjudged: Counter[str] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)


def noise(traffic: Traffic) -> float:
    """The usual drift of an answer. Measured alone where possible, so no crowd can inflate it."""
    quiet = [
        drift.between(trial.answer.tokens, trial.prefill)
        for trial in traffic.alone.values()
        if trial.prefill
    ]
    pairs = ((trial.answer, _reference(traffic, trial)) for trial in traffic.trials)
    crowded = [drift.between(a.tokens, b.tokens) for a, b in pairs if a.tokens and b and b.tokens]
    return drift.noise(quiet if len(quiet) >= 4 else quiet + crowded)


def measured_tolerance(traffic: Traffic) -> float:
    prefilled = [token for trial in traffic.alone.values() for token in trial.prefill or []]
    return drift.tolerance(noise(traffic), _prefill_noise(traffic), prefilled)


def _prefill_noise(traffic: Traffic) -> float:
    """A first token comes from a prefill. Only in a reference does it read no decode's blocks."""
    trials = traffic.alone.values()
    pairs = ((trial.answer.tokens[:1], trial.prefill) for trial in trials if trial.prefill)
    drifts = [drift.between(a, [b[0]._replace(key=a[0].key)]) for a, b in pairs]
    # With no prefill, `noise` comes from the crowds, and nothing else can bound it.
    return drift.prefill_noise(drifts) if drifts else drift.MAX_TOLERANCE


def judge(traffic: Traffic, tolerance: float) -> Tally:
    """A reference can be found corrupt, but only the other answers count towards the rate."""
    judge = _Judge(traffic, tolerance)
    for trial in traffic.alone.values():
        judge.tally.findings += judge.by_itself(trial)
    for trial in traffic.trials:
        judge.count(trial, _reference(traffic, trial))
    return judge.tally


def _reference(traffic: Traffic, trial: Trial) -> Answer | None:
    alone = traffic.alone.get(trial.case.name)
    return alone.answer if alone and not alone.answer.error else None


class _Judge:
    def __init__(self, traffic: Traffic, tolerance: float) -> None:
        self.tally, self._tolerance = Tally("answer"), tolerance
        cases = (trial.case for trial in [*traffic.alone.values(), *traffic.trials])
        self._secrets = {case.secret: case.name for case in cases if case.secret}

    def count(self, trial: Trial, alone: Answer | None) -> None:
        tally, answer = self.tally, trial.answer
        findings = list(self.by_itself(trial))
        if answer.error:
            tally.findings += findings
            tally.corrupt += bool(findings)
            return
        outcome = "its reference failed"
        if alone and (answer.empty or alone.empty):
            outcome = "empty"
        elif alone:
            outcome, more = self._against(trial, alone)
            findings += more
        tally.findings += findings
        if findings:
            tally.corrupt += 1
        elif outcome in ("same", "flip"):
            tally.clean += 1
            tally.flips += outcome == "flip"
        else:
            tally.unjudged[outcome] += 1

    def by_itself(self, trial: Trial) -> Iterator[Finding]:
        answer = trial.answer
        if answer.error:
            if symptoms.blames_nan(answer, trial.case.prompt):
                yield _found("degenerate", trial, "it failed, and the server blames a NaN")
            return
        if self._secrets:
            self.tally.checks["secret"] += 1
            said = re.sub(r"[\s,-]", "", answer.text + answer.calls)
            for secret, owner in self._secrets.items():
                if secret in said and secret != trial.case.secret:
                    yield _found("secret", trial, f"it holds the secret that was given to {owner}")
        for position, token in enumerate(answer.tokens, 1):
            if token.logprob <= IMPOSSIBLE:
                yield _found("degenerate", trial, f"token {position} has no finite logprob")
                return
        if symptoms.flat(answer.tokens):
            yield _found("degenerate", trial, "its logprobs are uniform")
        if trial.prefill:
            self.tally.checks["prefill"] += 1
            pairs = zip(answer.tokens, trial.prefill, strict=True)
            moved = drift.between(answer.tokens, [b._replace(key=a.key) for a, b in pairs])
            if self._too_far(moved):
                yield _found("prefill", trial, self._words(moved, "a fresh prefill"))

    def _against(self, trial: Trial, alone: Answer) -> tuple[str, list[Finding]]:
        answer, findings = trial.answer, []
        self.tally.checks.update(("alone", "degenerate", "markup"))
        same = (answer.text, answer.calls) == (alone.text, alone.calls)
        if answer.tokens and alone.tokens:
            moved = drift.between(answer.tokens, alone.tokens)
            if self._too_far(moved):
                findings.append(_found("alone", trial, self._words(moved, "the request alone")))
            elif moved.flip:
                return "flip", []  # the model may now say anything, loops and markup included
            elif len(answer.tokens) != len(alone.tokens):
                if self._could_end(answer, alone):
                    return "flip", []
                counts = f"{len(answer.tokens)} tokens, but {len(alone.tokens)} alone"
                findings.append(_found("alone", trial, f"{counts}, and no near-tie explains it"))
            elif not same and isinstance(trial.case.prompt, str) and answer.ids:
                findings.append(_found("alone", trial, "the same tokens as alone, but other text"))
            else:  # a streaming parser may trim white space by how the tokens were grouped
                same = (
                    same
                    or (answer.text + answer.calls).split() == (alone.text + alone.calls).split()
                )
        if len(str(trial.case.prompt)) > _OPEN_ENDED and symptoms.degenerate(
            answer.text, alone.text
        ):
            findings.append(_found("degenerate", trial, "a loop or garbage, but not when alone"))
        if symptoms.markup(answer.text) and not symptoms.markup(alone.text):
            findings.append(_found("markup", trial, "tool markup in its text, but not when alone"))
        return "same" if same else UNDECIDED, findings

    def _could_end(self, a: Answer, b: Answer) -> bool:
        """Some servers leave out the token that ends an answer, so that flip cannot be seen."""
        shorter, longer = sorted((a.tokens, b.tokens), key=len)
        token = longer[len(shorter)]
        rivals = (value for key, value in token.top.items() if key != token.key)
        return token.logprob - max(rivals, default=token.logprob) <= self._tolerance

    def _too_far(self, moved: drift.Drift) -> bool:
        if moved.nats <= self._tolerance:
            self.tally.largest_drift = max(self.tally.largest_drift, moved.nats)
        return moved.nats > self._tolerance

    def _words(self, moved: drift.Drift, other: str) -> str:
        what = "is another token," if moved.flip == moved.position else "is scored"
        return f"token {moved.position} {what} {moved.nats:.2f} nats away from {other}"


def _found(judgement: str, trial: Trial, message: str) -> Finding:
    return Finding(judgement, trial.case.name, trial.phase, message)
