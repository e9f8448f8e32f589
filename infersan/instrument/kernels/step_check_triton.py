"""A step's check in Triton. Its programs take, in order: a row or the padding in one cache group,
a part of a line of logits, and a token's sparse indices.

Reads of host memory are slow, so each program first fetches its own part of the job.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import triton
import triton.language as tl

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_logits import (
    FETCHED,
    THREADS,
    check_line,
    fetch,
    ints,
    longs,
    note,
)

_TOKENS = tl.constexpr(256)
_CHOICES = tl.constexpr(1024)
_FETCHED = tl.constexpr(FETCHED)
_SERIAL = tl.constexpr(at.SERIAL)
_WORDS = tl.constexpr(at.WORDS)
_LANE = tl.constexpr(at.LANE)
_WANTED = tl.constexpr(at.WANTED)
_POSITION = tl.constexpr(at.POSITION)
_LENGTH = tl.constexpr(at.LENGTH)
_END = tl.constexpr(at.END)
_INDEX = tl.constexpr(at.INDEX)
_INDEXED_AT = tl.constexpr(at.INDEXED_AT)
_FED = tl.constexpr(at.FED)
_READ_LENGTH = tl.constexpr(at.READ_LENGTH)
_SLOT = tl.constexpr(at.SLOT)
_TICKET = tl.constexpr(at.TICKET)
_ROWS_SEEN = tl.constexpr(at.ROWS_SEEN)
_LINES_SEEN = tl.constexpr(at.LINES_SEEN)
_TOKENS_SEEN = tl.constexpr(at.TOKENS_SEEN)
_GROUPS = tl.constexpr(at.GROUPS)


@triton.jit
def _sign(job, receipt, count):
    """The last program of each part does this."""
    tl.store(longs(job) + receipt, tl.load(longs(job) + _TICKET) + count)


# fmt: off
@triton.jit(do_not_specialize=list(range(46)))
def check_step(
    job: tl.int64, evidence: tl.int64,
    capacity: tl.int64, longest: tl.int64, lanes: tl.int64, vocabulary: tl.int64, blocks: tl.int64,
    owners: tl.int64, last: tl.int64, partial: tl.int64, arrivals: tl.int64, fetched: tl.int64,
    positions: tl.int64, lengths: tl.int64, edges: tl.int64, ids: tl.int64,
    rows: tl.int64, tokens: tl.int64, padded_rows: tl.int64, padded_tokens: tl.int64,
    first_line: tl.int64,
    logits: tl.int64, logit_stride: tl.int64, kind: tl.int64,
    lines: tl.int64, width: tl.int64, parts: tl.int64,
    hidden: tl.int64, hidden_stride: tl.int64, height: tl.int64,
    picked: tl.int64, picked_stride: tl.int64, indices: tl.int64,
    masked: tl.int64, masked_stride: tl.int64,
    sampled: tl.int64, sampled_stride: tl.int64, most: tl.int64, item: tl.int64,
    counts: tl.int64, edits: tl.int64,
    first_index: tl.int64,
    choices: tl.int64, choice_stride: tl.int64, choice_width: tl.int64, ratio: tl.int64,
):
    program = tl.program_id(0).to(tl.int64)
    out = longs(evidence)
    prompt = ints(job) + 2 * (lanes * _LANE + _GROUPS)
    records = prompt + 2 * capacity
    own = fetched + 4 * _FETCHED * program
    if program < first_line:
        row = program // lanes
        lane = program % lanes
        # The group's words, the row's serial and seat, its two edges, its start, slack and given.
        word = tl.arange(0, THREADS)
        field = word - 2 * _LANE
        column = tl.where(field < 4, field - 2, (field - 3) * rows + 1)
        of_row = tl.where(field < 2, row * _WORDS + field, rows * _WORDS + row + column)
        of_rows = 2 * (lanes * _LANE + capacity) + of_row
        words = ints(job) + 2 * _GROUPS + tl.where(field < 0, 2 * lane * _LANE + word, of_rows)
        fetch(ints(own), words, field < tl.where(row < rows, 7, 0))
        group = longs(own)
        plane = (2 * lane + _SLOT) * capacity
        if row < rows:
            _row(out, capacity, plane, group, ints(own) + 2 * _LANE, prompt, row,
                 longs(owners) + lane * blocks, blocks,
                 longs(positions), ints(lengths), ints(edges), ints(ids))
        else:
            _padding(out, capacity, plane, longs(tl.load(group)), tl.load(group + 1), tokens,
                     padded_tokens, ints(lengths), rows, padded_rows, longest)
            if program == first_line - 1:
                _sign(job, _ROWS_SEEN, row)
    elif program < first_index:
        line = (program - first_line) // parts
        check_line(out, capacity, records, ints(own), prompt + capacity, rows, line, lines,
                   (program - first_line) % parts, parts, partial, arrivals,
                   logits, logit_stride, masked, masked_stride, kind, width,
                   hidden, hidden_stride, height, picked, picked_stride, indices,
                   sampled, sampled_stride, most, item, counts,
                   edits, vocabulary, last, positions, ids)
        if program == first_index - 1:
            _sign(job, _LINES_SEEN, line + 1)
    else:
        token = program - first_index
        _choices(out, capacity, token, ints(choices) + token * choice_stride, choice_width,
                 tl.load(longs(positions) + token), ratio)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            _sign(job, _TOKENS_SEEN, token + 1)


@triton.jit
def _row(out, capacity, plane, group, fields, prompt, row, owners, blocks,
         positions, lengths, edges, ids):
    slots = longs(tl.load(group))
    size = tl.load(group + 1)
    serial = tl.load(fields).to(tl.int64)
    seat = tl.load(fields + 1).to(tl.int64)
    begin = tl.load(fields + 2)
    end = tl.load(fields + 3)
    most = tl.load(fields + 4).to(tl.int64)
    slack = tl.load(fields + 5).to(tl.int64)
    given = tl.load(fields + 6)
    start = tl.minimum(tl.maximum(tl.load(positions + begin), most - slack), most)
    length = tl.load(lengths + row)
    note(out, capacity * _LENGTH + row, length, length != start + end - begin)
    edge = tl.load(edges + row + 1)
    note(out, capacity * _END + row, edge, edge != end)
    divisor = tl.maximum(size, 1)
    for first in range(begin, end, _TOKENS):
        token = first + tl.arange(0, _TOKENS)
        real = token < end
        wanted = start + token - begin
        position = tl.load(positions + token, mask=real, other=0)
        moved = real & (position != wanted)
        note(out, capacity * _POSITION + token, position, moved)
        writes = token < tl.where(size > 0, end, 0)
        slot = tl.load(slots + token, mask=writes, other=0)
        block = tl.minimum(tl.maximum(slot, 0) // divisor, blocks - 1)
        owner = tl.load(owners + block, mask=writes, other=0)
        foreign = owner != serial * _SERIAL + wanted // divisor
        stray = writes & (foreign | (slot != block * divisor + wanted % divisor))
        note(out, plane + token, slot, stray)
        note(out, capacity * _WANTED + token, wanted, moved | stray)
        known = token < begin + given
        own = tl.load(prompt + token, mask=known, other=-1)
        fed = tl.load(ids + token, mask=known, other=-1)
        note(out, capacity * _FED + token, wanted, (own >= 0) & (fed != own))
    if (tl.load(group + 2) != 0) & (seat >= 0):
        _reads(out, capacity, plane + capacity, group, row, seat, size, start, start + end - begin)


# fmt: on
@triton.jit
def _reads(out, capacity, plane, group, row, seat, size, start, end):
    table = ints(tl.load(group + 2)) + row * tl.load(group + 3)
    length = tl.load(ints(tl.load(group + 4)) + row)
    note(out, capacity * _READ_LENGTH + row, length, length != end)
    entries = tl.load(group + 6)
    scheduled = ints(tl.load(group + 5)) + seat * entries
    window = tl.load(group + 7)
    split = tl.load(group + 8).to(tl.int32)
    small = size // split
    first = (tl.where(window > 0, tl.maximum(start - window + 1, 0), 0) // small).to(tl.int32)
    last = tl.minimum((end + small - 1) // small, entries * split).to(tl.int32)
    worst = tl.full((_TOKENS,), -1, tl.int64)
    for top in range(first, last, _TOKENS):
        entry = top + tl.arange(0, _TOKENS)
        inside = entry < last
        found = tl.load(table + entry, mask=inside, other=0)
        wanted = tl.load(scheduled + entry // split, mask=inside, other=0) * split + entry % split
        both = entry.to(tl.int64) * _SERIAL + found.to(tl.int64) + _SERIAL // 2
        worst = tl.where(inside & (found != wanted), both, worst)
    wrong = tl.max(worst, axis=0)
    note(out, plane + row, wrong, wrong >= 0)


@triton.jit
def _padding(
    out, capacity, plane, slots, size, tokens, padded_tokens, lengths, rows, padded_rows, longest
):
    last = tl.where(size > 0, padded_tokens, 0).to(tl.int32)
    for first in range(tokens.to(tl.int32), last, _TOKENS):
        token = first + tl.arange(0, _TOKENS)
        slot = tl.load(slots + token, mask=token < last, other=-1)
        note(out, plane + token, slot, slot >= 0)
    for top in range(rows.to(tl.int32), padded_rows.to(tl.int32), _TOKENS):
        row = top + tl.arange(0, _TOKENS)
        length = tl.load(lengths + row, mask=row < padded_rows, other=0)
        note(out, capacity * _LENGTH + row, length, (length < 0) | (length > longest))


@triton.jit
def _choices(out, capacity, token, indices, width, position, ratio):
    bound = (position + 1) // ratio
    worst = tl.full((_CHOICES,), -4294967296, tl.int64)
    for first in range(0, width.to(tl.int32), _CHOICES):
        column = first + tl.arange(0, _CHOICES)
        index = tl.load(indices + column, mask=column < width, other=-1).to(tl.int64)
        worst = tl.where((index < -1) | (index >= bound), tl.maximum(worst, index), worst)
    found = tl.max(worst, axis=0)
    note(out, capacity * _INDEX + token, found, found > -4294967296)
    note(out, capacity * _INDEXED_AT + token, position, found > -4294967296)
