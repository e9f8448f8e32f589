"""Checks on a step's tokens that `step.inputs` makes for plain rows and `spec.rollback` for
rows with drafts."""

from infersan.events import Finding
from infersan.invariants.shadow.facts import Altered, Misplaced


def misplaced(invariant: str, fact: Misplaced) -> list[Finding]:
    """A row may sample only when it has just computed its last token, and one token more for
    each draft that it verified."""
    sequence = fact.sequence
    finding = Finding(
        invariant,
        [sequence.request],
        f'request "{sequence.name}" got tokens from a step that missed its last one',
        expected=f"KV for {len(sequence.tokens) - 1} tokens, all but the one just sampled",
        actual=f"KV for {len(sequence.tokens) - 1 + fact.ahead}",
    )
    return [finding]


def misdelivered(invariant: str, fact: Altered) -> list[Finding]:
    """The client gets what the worker sampled for it, cut short at a stop."""
    if fact.stopped and fact.sent == fact.sampled[: len(fact.sent)]:
        return []
    finding = Finding(
        invariant,
        [fact.request],
        f'request "{fact.name}" is not sent the tokens that were sampled for it',
        expected=f"the {len(fact.sampled)} sampled in its row",
        actual=f"{len(fact.sent)} that differ",
        symptom="" if fact.sampled else "tokens sent to a request that sampled none",
        taints=False,
        already_sent=len(fact.sent),
        remedy="fail",  # the engine has already appended them to the request
    )
    return [finding]
