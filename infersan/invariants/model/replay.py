from typing import NamedTuple

from infersan.events import Finding, RequestId
from infersan.invariants.rule import Rule, Runbook, quoted


class Audited(NamedTuple):
    tokens: int


class Disagreement(NamedTuple):
    """Confirmed: two replays, in different chunks, are further from what was served than rounding
    can put them."""

    request: RequestId
    name: str
    position: int  # the first
    paths: list[str]
    error: float
    limit: float
    tokens: int  # over which the error is the median
    requests: int  # that those came from
    cause: str


class ModelReplay(Rule):
    """Either side may be the wrong one, and a fault that both share is not seen."""

    name = "model.replay"
    holds_when = "Served logprobs and hidden states agree with a fresh prefill of the same tokens"
    order = 260
    reach = "a sample"
    runbook = Runbook(
        means="A request was run again as a cold prefill, and the model gave other values than "
        "when it was served, by more than rounding explains. One of the two is wrong. Only a "
        "sample is audited, so other answers on the same path are suspect too.",
        now="Run `infersan control mode contain`: further mismatches then switch graphs off or "
        "empty the prefix cache, and `infersan watch` fails its health route if neither helps. "
        "Take the replica out of service if the mismatched audits go on growing. "
        "`infersan affected` lists only the sample.",
        cause="The violation gives the path, and where it can, the first module that differs. "
        "Suspect that kernel or graph. If it does not recur from an empty cache, suspect the "
        "prefix cache or a KV transfer.",
        fix="Try `--enforce-eager` or another `--attention-backend`.",
    )

    def on_audited(self, audited: Audited) -> list[Finding]:
        self.count(audited.tokens)
        return []

    def on_disagreement(self, seen: Disagreement) -> list[Finding]:
        over = f"{seen.tokens} token{'s' * (seen.tokens > 1)}"
        over += f" of {seen.requests} requests" if seen.requests > 1 else ""
        finding = Finding(
            self.name,
            [seen.request],
            f"request {quoted([seen.name])} and a fresh prefill of its tokens disagree "
            f"from position {seen.position}, on the path {', '.join(seen.paths)}",
            expected=f"a relative error of at most {seen.limit:.2g}",
            actual=f"{seen.error:.2g}, in the median of {over}",
            details=[f"cause: {seen.cause}"] if seen.cause else [],
            remedy="fail",
        )
        return [finding]
