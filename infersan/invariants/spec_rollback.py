"""spec.rollback: after verification, counts and caches reflect accepted tokens only."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.invariants import delivery
from infersan.invariants.facts import Delivered, Dispatched, Jump, Sampled
from infersan.invariants.rule import Handler, Rule, span


class SpecRollback(Rule):
    """The ledger rolls back by the tokens that came out of the worker; the engine must agree.

    A block cached with a rejected draft in it fails `kv.written` or `kv.identity` when it is hit.
    """

    name = "spec.rollback"

    def handlers(self) -> Mapping[type, Handler]:
        return {Dispatched: self.on_dispatch, Sampled: self.on_output, Delivered: self.on_delivery}

    def on_dispatch(self, step: Dispatched) -> list[Finding]:
        if not step.jumps:
            return []
        return [self._miscounted(jump) for jump in step.jumps if jump.sequence.speculated]

    def on_output(self, output: Sampled) -> list[Finding]:
        step = output.dispatched
        if not (step.proposals or output.misplaced):
            return []
        self.count(len(step.proposals))
        findings = []
        for request, proposal in step.proposals.items():
            tokens = output.tokens.get(request)
            if tokens and len(tokens) > 1 and not _accepts(proposal, tokens[:-1]):
                findings.append(
                    Finding(
                        self.name,
                        [request],
                        f'request "{step.rows[request].name}" keeps the KV of drafts'
                        " that are not its tokens",
                        expected=f"the accepted tokens are the first of its {len(proposal)} drafts",
                        actual=f"{len(tokens) - 1} accepted tokens that are not",
                    )
                )
        return [*findings, *delivery.misplaced(self.name, output, with_drafts=True)]

    def on_delivery(self, delivered: Delivered) -> list[Finding]:
        return [
            finding
            for request, tokens in delivered.altered
            if request in delivered.sampled.dispatched.proposals
            for finding in delivery.misdelivered(self.name, delivered, request, tokens)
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


def _accepts(proposal: list[int], accepted: list[int]) -> bool:
    if len(accepted) > len(proposal):
        return False
    return proposal[0] < 0 or all(d in (t, -1) for d, t in zip(proposal, accepted, strict=False))


RULE = SpecRollback
