"""Checks on a step's tokens that `step.inputs` makes for plain rows and `spec.rollback` for
rows with drafts."""

from collections.abc import Iterator

from infersan.events import Finding, RequestId
from infersan.invariants.facts import Delivered, Sampled


def misplaced(invariant: str, output: Sampled, *, with_drafts: bool) -> Iterator[Finding]:
    """A row may sample only when it has just computed its last token, and one token more for
    each draft that it verified."""
    for sequence, ahead in output.misplaced:
        if sequence.speculated == with_drafts:
            yield Finding(
                invariant,
                [sequence.request],
                f'request "{sequence.name}" got tokens from a step that missed its last one',
                expected=f"KV for {len(sequence.tokens) - 1} tokens, all but the one just sampled",
                actual=f"KV for {len(sequence.tokens) - 1 + ahead}",
            )


def misdelivered(
    invariant: str, delivered: Delivered, request: RequestId, tokens: list[int]
) -> Iterator[Finding]:
    """The client gets what the worker sampled for it, cut short at a stop."""
    sampled = delivered.sampled.tokens.get(request) or []
    if tokens != sampled[: len(tokens)]:
        sequence = delivered.sampled.dispatched.rows.get(request)
        yield Finding(
            invariant,
            [request],
            f'request "{sequence.name if sequence else request}" is sent tokens'
            " that were not sampled for it",
            expected=f"the {len(sampled)} sampled in its row",
            actual=f"{len(tokens)} that differ",
            taints=False,
            remedy="fail",  # the engine has already appended them to the request
        )
