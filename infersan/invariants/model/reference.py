from typing import NamedTuple

from infersan.events import Finding
from infersan.invariants.rule import Rule, Runbook, quoted


class Scored(NamedTuple):
    tokens: int


class Departure(NamedTuple):
    name: str  # of the request that is furthest off
    ratio: float
    limit: float
    tokens: int
    module: str


class ModelReference(Rule):
    """The engine has been seen to hold the weights that it loaded."""

    name = "model.reference"
    holds_when = "Served logprobs agree with the checkpoint as transformers runs it"
    order = 265
    reach = "all"
    runbook = Runbook(
        means="The server does not compute the model in its checkpoint: its logprobs are further "
        "from transformers' than rounding explains. Every answer of this replica is suspect.",
        now="Stop the rollout, and take the replica out of service: neither containment nor "
        "eviction helps. Under `contain`, `infersan watch` fails its health route until the "
        "server restarts.",
        cause="The violation names the first module that departs. Suspect that module's weights "
        "and their loading, its kernel, and the engine's reading of `config.json`. The fault may "
        "also be transformers'.",
        fix="Try `--model-impl transformers` or the engine's last good release, and confirm it "
        "with `infersan verify`.",
    )

    def on_scored(self, scored: Scored) -> list[Finding]:
        self.count(scored.tokens)
        return []

    def on_departure(self, seen: Departure) -> list[Finding]:
        finding = Finding(
            self.name,
            [],
            f"request {quoted([seen.name])} did not get the logprobs that transformers computes "
            "from the checkpoint",
            expected=f"at most {seen.limit:.1f} times the error that rounding makes",
            actual=f"{seen.ratio:,.1f} times, over {seen.tokens} tokens",
            details=[f"the first module that departs is {seen.module}"] if seen.module else [],
            taints=False,
        )
        return [finding]
