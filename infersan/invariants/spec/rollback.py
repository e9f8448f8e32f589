"""spec.rollback: after verification, counts and caches reflect accepted tokens only."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.invariants.rule import Handler, Rule, span
from infersan.invariants.shadow.facts import Altered, Jump, Misplaced, Verified
from infersan.invariants.step import delivery


class SpecRollback(Rule):
    """The ledger rolls back by the tokens that came out of the worker; the engine must agree.

    A block cached with a rejected draft in it fails `kv.written` or `kv.identity` when it is hit.
    """

    name = "spec.rollback"

    def handlers(self) -> Mapping[type, Handler]:
        return {
            Verified: self.on_verified,
            Jump: lambda jump: [self._miscounted(jump)] if jump.sequence.speculated else [],
            Misplaced: lambda f: delivery.misplaced(self.name, f) if f.sequence.speculated else [],
            Altered: lambda f: delivery.misdelivered(self.name, f) if f.had_drafts else [],
        }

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


RULE = SpecRollback
