from infersan.events import Finding
from infersan.invariants.rule import Rule, Runbook, span
from infersan.invariants.shadow.facts import Altered, Jump, Misplaced, Verified
from infersan.invariants.step import delivery


class SpecRollback(Rule):
    """The ledger rolls back by the tokens that came out of the worker; the engine must agree.

    A block cached with a rejected draft in it fails `kv.written` or `kv.identity` when it is hit.
    """

    name = "spec.rollback"
    holds_when = "After verification, counts and caches reflect accepted tokens only"
    order = 70
    runbook = Runbook(
        means="After speculation, a request kept a rejected draft or went on from the wrong "
        "position. Its answer is not the model's.",
        now="Run with `INFERSAN=contain`, or without `--speculative-config`.",
        cause="Compare the expected and actual counts, and search for the request in `infersan "
        "view`. Try `--no-async-scheduling`, under which the scheduler takes rejected "
        "drafts back in another way.",
    )

    def on_verified(self, step: Verified) -> list[Finding]:
        self.count(len(step.rows))
        return [
            Finding(
                self.name,
                [sequence.request],
                f'request "{sequence.name}" keeps the KV of drafts that are not its tokens',
                expected=f"the accepted tokens are the first of its {len(drafts)} drafts",
                actual=f"{len(tokens) - 1} accepted tokens that are not",
            )
            for sequence, drafts, tokens in step.rows
            if len(tokens) > 1 and not _accepts(drafts, tokens[:-1])
        ]

    def on_jump(self, jump: Jump) -> list[Finding]:
        return [self._miscounted(jump)] if jump.sequence.speculated else []

    def on_misplaced(self, fact: Misplaced) -> list[Finding]:
        return delivery.misplaced(self.name, fact) if fact.sequence.speculated else []

    def on_altered(self, fact: Altered) -> list[Finding]:
        return delivery.misdelivered(self.name, fact) if fact.had_drafts else []

    def _miscounted(self, jump: Jump) -> Finding:
        name = jump.sequence.name
        if jump.start > jump.expected:
            kept = span("position", jump.expected, jump.start)
            message = f'request "{name}" keeps {kept}, where no accepted token was computed'
        else:
            lost = span("position", jump.start, jump.expected)
            message = f'request "{name}" was rolled back over {lost}, which it had accepted'
        return Finding(
            self.name,
            [jump.sequence.request],
            message,
            expected=f"the step after verification starts at position {jump.expected}",
            actual=f"it starts at position {jump.start}",
        )


def _accepts(drafts: list[int], accepted: list[int]) -> bool:
    if len(accepted) > len(drafts):
        return False
    return drafts[0] < 0 or all(d in (t, -1) for d, t in zip(drafts, accepted, strict=False))
