"""Where recurrent state is, step by step, if the engine keeps its own contract.

A request's state lives in the block of its last token: its column. When a step ends in another
column, the state is first copied there, and the old block keeps what it had. Verification leaves
one state for each token in the slots that follow, and the next step starts from the last accepted
one. When accepted tokens cross a block's end, the state at that end is copied into the block.

A prefill may also save a checkpoint on its way: in the column before its last, or in a block that
is in no table. A state is restored before a step's layers run, so never from that step's own work.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from infersan.events import CacheGroup, StateCall, StateCalls
from infersan.invariants.shadow.facts import (
    Crossing,
    Detached,
    Dispatched,
    Hit,
    StateRow,
    StateStep,
    Stretch,
    hits_of,
)
from infersan.invariants.shadow.sequence import Sequence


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
    written = writer.written
    if not writer.sealed and writer in step.rows.sequences:
        written = min(written, step.starts[step.rows.sequences.index(writer)])
    if column in writer.states_left and written >= (column + 1) * size:
        return writer.states_left[column]
    return min(written, (column + 1) * size) if written > column * size else 0


def advance(
    steps: deque[Dispatched], sampled: list[list[int]], size: int, ranks: Mapping[int, StateCalls]
) -> StateStep:
    """Call with the tokens of the oldest of the `steps` in flight, before the ledger settles it."""
    step, told = steps[0], [call for calls in ranks.values() for call in calls.calls]
    # A worker may leave drafts out, and so end in another column than the schedule does.
    calls = next(iter(ranks.values()), None)
    ran = dict(zip(calls.requests, calls.counts, strict=True)) if calls and step.drafts else {}
    rows, crossings = {}, []
    for sequence, scheduled, tokens in zip(step.rows.sequences, step.counts, sampled, strict=True):
        request, start = sequence.request, sequence.done
        count = ran.get(request, scheduled)
        drafts = len(step.drafts.get(request, ())) - (scheduled - count)
        column = (start + count - 1) // size
        accepted, source, copy = sequence.state_accepted, sequence.state_column, None
        if column != source:
            source = source if source >= 0 else (sequence.cached - 1) // size
            copy = (source, accepted - 1, column) if 0 <= source != column else None
            accepted = 1
        rows[request] = StateRow(sequence, start, count, drafts, accepted, column, copy)
        # With a later start, it was an earlier step that moved past that column.
        if sequence.states_left and start < column * size:
            _learn_tabled(rows[request], size, told)

        accepted = len(tokens) if drafts and tokens else 1
        length = start + count - drafts + accepted - 1
        if drafts and tokens and length % size < accepted:
            crossed = length // size - 1
            if crossed != column or accepted > 1:  # else the state is in its place already
                crossings.append(Crossing(sequence, crossed, (column, accepted, length)))
        if length == (column + 1) * size:
            accepted = 1  # the copy at the block's end has put it in the first slot
        sequence.state_column, sequence.state_accepted = column, accepted
    hits = [hit for hit in hits_of([step]) if _learn_lengths(hit, size)]
    detached = step.notes.detached if step.notes else []
    for checkpoint in detached:
        hits += _learn_detached(checkpoint, told, steps)
    return StateStep(rows, ranks, hits, detached, crossings)


def confirm(
    crossings: list[Crossing],
    ranks: Mapping[int, StateCalls],
    steps: Iterable[Dispatched],
    size: int,
) -> list[Hit]:
    """Strikes out the states that a rank did not save. Returns the hits that relied on them."""
    told = [calls.acceptances for calls in ranks.values() if calls.acceptances is not None]
    misled = []
    for crossing in crossings:
        sequence = crossing.sequence
        if not sequence.unknown and any(
            its.get(sequence.request) != crossing.acceptance for its in told
        ):
            sequence.states_left = sequence.states_left | {crossing.column: 0}  # it may be shared
            for hit, stretch in _restored(steps, sequence):
                if stretch.end == (crossing.column + 1) * size:
                    stretch.frozen_at = 0
                    misled.append(hit)
    return misled


def _restored(steps: Iterable[Dispatched], writer: Sequence) -> Iterator[tuple[Hit, Stretch]]:
    for hit in hits_of(steps):
        yield from ((hit, its) for its in hit.stretches if its.recurrent and its.writer is writer)


def _saved(call: StateCall, sequence: Sequence, start: int, block: int) -> int:
    """The length of the state that these layers save in `block`, or 0."""
    offset, place = (call.checkpoints or {}).get(sequence.request, (0, block))
    return start + offset if offset and place == block else 0


def _learn_tabled(row: StateRow, size: int, told: list[StateCall]) -> None:
    """Where layers or ranks differ, one that is not at the block's end speaks for the block."""
    sequence, column = row.sequence, row.column - 1
    if sequence.states_left.get(column, 0) is not None:
        return
    left = row.start if (row.start - 1) // size == column else 0
    lengths = [
        _saved(call, sequence, row.start, sequence.tables[call.group][column]) or left
        for call in told
        if call.checkpoints is not None and column < len(sequence.tables[call.group])
    ]
    if lengths:
        sequence.states_left[column] = min(lengths, key=lambda n: n == row.column * size)


def _learn_detached(
    checkpoint: Detached, told: list[StateCall], steps: Iterable[Dispatched]
) -> list[Hit]:
    """Corrects the ledger if a rank saves something else. Returns the hits that relied on it."""
    sequence, state = checkpoint.sequence, checkpoint.state
    lengths = {
        _saved(call, sequence, checkpoint.start, state.block)
        for call in told
        if call.group == checkpoint.group and call.checkpoints is not None
    }
    if not (wrong := [length for length in lengths if length != state.written]):
        return []
    state.written, misled = min(wrong), []
    for hit, stretch in _restored(steps, sequence):
        if stretch.blocks == [state.block]:
            stretch.frozen_at = state.written
            misled.append(hit)
    return misled


def _learn_lengths(hit: Hit, size: int) -> bool:
    """The steps before this one have ended, so their checkpoints are known."""
    learned = False
    for state in hit.stretches:
        if state.recurrent and state.frozen_at is None and state.writer:
            state.frozen_at = state.writer.states_left.get(state.start // size)
            learned |= state.frozen_at is not None
    return learned
