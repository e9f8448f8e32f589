"""Where recurrent state is, step by step, if the engine keeps its own contract.

A request's state lives in the block of its last token: its column. When a step ends in another
column, the state is first copied there, and the old block keeps what it had. Verification leaves
one state for each token in the slots that follow, and the next step starts from the last accepted
one. When accepted tokens cross a block's end, the state at that end is copied into the block.
"""

from collections.abc import Mapping

from infersan.events import CacheGroup, StateCalls
from infersan.invariants.facts import Dispatched, Hit, StateRow, StateStep
from infersan.invariants.sequence import Sequence


def prefilled(sequence: Sequence, start: int, end: int, group: CacheGroup) -> None:
    """Note what a chunk leaves in the columns that it moves past."""
    size = group.block_size
    first, last = (start - 1) // size, (end - 1) // size
    for column in range(max(first, 0), last):
        sequence.states_left[column] = start if column == first else 0
    if group.checkpoints and start < last * size:
        sequence.states_left[last - 1] = None  # until the worker says whether it saved one there


def length_before(step: Dispatched, writer: Sequence, column: int, size: int) -> int | None:
    """How many of its writer's tokens the state in `column` has absorbed, before `step` runs."""
    if column in writer.states_left:
        return writer.states_left[column]
    written = writer.written
    if not writer.sealed and writer in step.rows.sequences:
        written = min(written, step.starts[step.rows.sequences.index(writer)])
    return min(written, (column + 1) * size) if written > column * size else 0


def advance(
    step: Dispatched, sampled: list[list[int]], size: int, ranks: Mapping[int, StateCalls]
) -> StateStep:
    """Call with the step's tokens in hand, before the ledger settles it."""
    # A worker may leave drafts out, and so end in another column than the schedule does.
    calls = next(iter(ranks.values()), None)
    ran = dict(zip(calls.requests, calls.counts, strict=True)) if calls and step.drafts else {}
    rows = {}
    for sequence, scheduled, tokens in zip(step.rows.sequences, step.counts, sampled, strict=True):
        request, start = sequence.request, sequence.done
        count = ran.get(request, scheduled)
        drafts = len(step.drafts.get(request, ())) - (scheduled - count)
        column = (start + count - 1) // size
        accepted = sequence.state_accepted if column == sequence.state_column else 1
        rows[request] = StateRow(sequence, start, count, drafts, accepted, column)
        if (
            calls
            and calls.checkpoints is not None
            and sequence.states_left.get(column - 1, 0) is None
        ):
            left = start if (start - 1) // size == column - 1 else 0
            offset = calls.checkpoints.get(request)
            if start < column * size:  # else an earlier step moved past that column
                sequence.states_left[column - 1] = start + offset if offset else left

        accepted = len(tokens) if drafts and tokens else 1
        if start + count - drafts + accepted - 1 == (column + 1) * size:
            accepted = 1  # the copy at the block's end has put it in the first slot
        sequence.state_column, sequence.state_accepted = column, accepted
    hits = [fact for fact in step.notes.facts if type(fact) is Hit] if step.notes else []
    return StateStep(rows, ranks, [hit for hit in hits if _learn_lengths(hit, size)])


def _learn_lengths(hit: Hit, size: int) -> bool:
    """The steps before this one have ended, so their checkpoints are known."""
    learned = False
    for state in hit.stretches:
        if state.recurrent and state.frozen_at is None and state.writer:
            state.frozen_at = state.writer.states_left.get(state.start // size)
            learned |= state.frozen_at is not None
    return learned
