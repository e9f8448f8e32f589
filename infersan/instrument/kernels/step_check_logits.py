"""The part of `step_check_triton` that reads the logits.

Several programs share a line. Each leaves its statistics, and the last of a row's to arrive judges
all of the row's lines. Only that one changes what is kept of the row.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"
# fmt: off

import triton
import triton.language as tl

from infersan.instrument.kernels import step_check_layout as at

TILE, MOST_PARTS, STATISTICS, FETCHED = 1024, 64, 8, 32
_TILE = tl.constexpr(TILE)
_PARTS = tl.constexpr(MOST_PARTS)
_STATISTICS = tl.constexpr(STATISTICS)
_ROWS = tl.constexpr(128)
THREADS = tl.constexpr(128)  # of a program
_INF = tl.constexpr(float("inf"))
_SERIAL = tl.constexpr(at.SERIAL)
_WORDS = tl.constexpr(at.WORDS)
_LOGIT = tl.constexpr(at.LOGIT)
_FED = tl.constexpr(at.FED)
_SOURCE = tl.constexpr(at.SOURCE)
_CHOICE = tl.constexpr(at.CHOICE)
_NOT_FINITE = tl.constexpr(at.NOT_FINITE)
_FLAT = tl.constexpr(at.FLAT)
_NO_TOKEN = tl.constexpr(at.NO_TOKEN)
_MASKED = tl.constexpr(at.MASKED)
_TOP_K = tl.constexpr(at.TOP_K)
_TOP_P = tl.constexpr(at.TOP_P)
_MIN_P = tl.constexpr(at.MIN_P)
_NO_DRAFT = tl.constexpr(at.NO_DRAFT)
_JUDGED = tl.constexpr(at.JUDGED)
_HAS_GRAMMAR = tl.constexpr(at.HAS_GRAMMAR)
_SUBTRACTS_FIRST = tl.constexpr(at.SUBTRACTS_FIRST)
_IN_PROMPT = tl.constexpr(at.IN_PROMPT)
_STOPS = tl.constexpr(at.STOPS)
_MAY_BE_BAD = tl.constexpr(at.MAY_BE_BAD)
_MAY_BE_FORCED = tl.constexpr(at.MAY_BE_FORCED)
_SAMPLED = tl.constexpr(at.SAMPLED)
_LOGIT_MARGIN = tl.constexpr(at.LOGIT_MARGIN)
_MASS_MARGIN = tl.constexpr(at.MASS_MARGIN)
_LONGEST_ODDS = tl.constexpr(at.LONGEST_ODDS)
_COMPARED = tl.constexpr(at.COMPARED)


@triton.jit
def longs(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def ints(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int32))


@triton.jit
def _halves(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int16))


@triton.jit
def _floats(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.float32))


@triton.jit
def note(out, where, values, bad):
    tl.store(out + where, values.to(tl.int64), mask=bad)
    tl.store(out + where * 0, (where * 0 + 1).to(tl.int64), mask=bad)


@triton.jit
def fetch(fetched, words, is_wanted):
    """Copies words of the job to the device. Every warp's every load of host memory crosses the
    bus, and a thousand programs that load a dozen words each take 130 microseconds."""
    tl.store(fetched + tl.arange(0, THREADS), tl.load(words, mask=is_wanted), mask=is_wanted)
    tl.debug_barrier()


@triton.jit
def _setting(record, word, is_known):
    return tl.load(record + word, mask=is_known, other=0x3F800000).to(tl.float32, bitcast=True)


@triton.jit
def _logits(address, kind, token, inside):
    if kind == 0:
        bits = tl.load(_halves(address) + token, mask=inside, other=0).to(tl.int32) << 16
        value = bits.to(tl.float32, bitcast=True)
    elif kind == 1:
        halves = tl.load(_halves(address) + token, mask=inside, other=0)
        value = halves.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = tl.load(_floats(address) + token, mask=inside, other=0.0)
    return tl.where(inside, value, -_INF)


@triton.jit
def _edited(value, token, inside, edits, vocabulary, own, item, depth, is_early,
            flags, repetition, frequency, presence):
    """Logits after a request's biases, penalties and masks, and the tokens' marks."""
    known = inside & (token < vocabulary)
    bias = tl.load(edits + token, mask=known, other=0).to(tl.float32, bitcast=True)
    marks = tl.load(edits + vocabulary + token, mask=known, other=0)
    for earlier in range(depth):
        marks += tl.where(token == tl.load(ints(own + earlier * item)), _SAMPLED, 0)
    times = marks // _SAMPLED
    taken = frequency * times.to(tl.float32) + tl.where(times > 0, presence, 0.0)
    subtracts_first = (flags & _SUBTRACTS_FIRST) != 0
    value += tl.where(subtracts_first, -taken, bias)
    repeated = tl.where(value > 0, value / repetition, value * repetition)
    value = tl.where(((marks & _IN_PROMPT) != 0) | (times > 0), repeated, value)
    value += tl.where(subtracts_first, bias, -taken)
    return tl.where(((marks & _STOPS) != 0) & is_early, -_INF, value), marks


@triton.jit
def check_line(out, capacity, records, record, chosen, rows, line, lines,
               part, parts, partial, arrivals,
               logits, logit_stride, masked, masked_stride, kind, width,
               hidden, hidden_stride, height, picked, picked_stride, indices,
               sampled, sampled_stride, most, item, counts,
               edits, vocabulary, last, positions, ids):
    # Without choices, each line stands alone.
    has_rows = sampled != 0
    is_spread = has_rows & (lines != rows)
    line_edges = records + rows * (_WORDS + 4) + 1
    row = tl.where(is_spread, 0, line)
    for top in range(0, tl.where(is_spread, rows, 0).to(tl.int32), _ROWS):
        other = top + tl.arange(0, _ROWS)
        ends = tl.load(line_edges + other + 1, mask=other < rows, other=0x7FFFFFFF)
        row += tl.sum((ends <= line).to(tl.int32), axis=0)
    # The row's record, then its two edges among the tokens and among the lines.
    word = tl.arange(0, THREADS)
    edge = rows * _WORDS + row + word % 2 + tl.where(word < _WORDS + 2, 0, 4 * rows + 1)
    is_wanted = has_rows & (word < tl.where(is_spread, _WORDS + 4, _WORDS + 2))
    fetch(record, records + tl.where(word < _WORDS, row * _WORDS + word, edge), is_wanted)
    first = tl.where(is_spread, tl.load(record + _WORDS + 2), line)
    after = tl.where(is_spread, tl.load(record + _WORDS + 3), line + 1)
    depth = (line - first).to(tl.int32)
    edited = tl.load(record + 2, mask=has_rows, other=-1)
    flags = tl.load(record + 3, mask=has_rows, other=0)
    until = tl.load(record + 5, mask=has_rows, other=0)
    temperature = _setting(record, 6, has_rows)
    top_p = _setting(record, 7, has_rows)
    repetition = _setting(record, 9, has_rows)
    frequency = _setting(record, 10, has_rows)
    presence = _setting(record, 11, has_rows)
    source = tl.load(record + _WORDS + 1, mask=has_rows, other=0) - (after - line)
    count = tl.load(ints(counts) + row, mask=has_rows, other=0)
    count = tl.minimum(count, tl.minimum(after - first, most)).to(tl.int32)
    own = sampled + row * sampled_stride * item
    is_judged = (depth < count) & ((flags & _JUDGED) != 0)
    is_edited = is_judged & (edited >= 0)
    has_grammar = (flags & _HAS_GRAMMAR) != 0
    size = tl.where(kind == 2, 4, 2)
    address = tl.where(
        has_grammar, masked + line * masked_stride * size, logits + line * logit_stride * size
    )
    its_edits = ints(edits) + edited * 2 * vocabulary
    is_early = tl.load(longs(positions) + source, mask=is_edited, other=0) + 1 < until

    choice = tl.load(ints(own + depth * item), mask=is_judged, other=-1)
    is_token = (choice >= 0) & (choice < width)
    logit = _logits(address, kind, choice, is_token)
    if is_edited:
        logit, its_marks = _edited(logit, choice, is_token, its_edits, vocabulary, own, item, depth,
                                   is_early, flags, repetition, frequency, presence)
        # A grammar that leaves nothing else may stop its request early.
        is_free = (its_marks & tl.where(has_grammar, _MAY_BE_FORCED + _STOPS, _MAY_BE_FORCED)) != 0
        logit = tl.where(is_free, _INF, logit)
    bar = tl.where(tl.abs(logit) < _INF, logit + (tl.abs(logit) + 1) * _LOGIT_MARGIN, logit)
    weighs = (top_p < 1) & (tl.abs(logit) < _INF)

    lowest = tl.full((_TILE,), _INF, tl.float32)
    highest = tl.full((_TILE,), -_INF, tl.float32)
    best = tl.full((_TILE,), -_INF, tl.float32)
    unmasked = tl.zeros((_TILE,), tl.float32)
    likelier = tl.zeros((_TILE,), tl.float32)
    ahead = tl.zeros((_TILE,), tl.float32)
    mass = tl.zeros((_TILE,), tl.float32)
    end = width.to(tl.int32)
    for top in range((part * _TILE).to(tl.int32), end, (parts * _TILE).to(tl.int32)):
        token = top + tl.arange(0, _TILE)
        inside = token < end
        value = _logits(address, kind, token, inside)
        highest = tl.maximum(highest, tl.where(value < _INF, value, _INF))
        lowest = tl.minimum(lowest, tl.where(value > -_INF, value, _INF))
        unmasked += tl.where(value > -_INF, 1.0, 0.0)
        rival = value
        if is_edited:
            value, marks = _edited(value, token, inside, its_edits, vocabulary, own, item, depth,
                                   is_early, flags, repetition, frequency, presence)
            rival = tl.where((marks & _MAY_BE_BAD) != 0, -_INF, value)
        best = tl.maximum(best, rival)
        likelier += tl.where(rival > bar, 1.0, 0.0)
        if weighs:
            odds = tl.exp(tl.minimum((value - logit) / temperature, _LONGEST_ODDS))
            mass += odds
            ahead += tl.where(rival > bar, odds, 0.0)
    mine = _floats(partial) + (line * parts + part) * _STATISTICS
    tl.store(mine, tl.min(lowest, axis=0))
    tl.store(mine + 1, tl.max(highest, axis=0))
    tl.store(mine + 2, tl.max(best, axis=0))
    tl.store(mine + 3, tl.sum(unmasked, axis=0))
    tl.store(mine + 4, tl.sum(likelier, axis=0))
    tl.store(mine + 5, tl.sum(ahead, axis=0))
    tl.store(mine + 6, tl.sum(mass, axis=0))
    tl.store(mine + 7, logit)
    if has_rows & (part == 0):
        _source(out, capacity * _SOURCE + line, source, tl.load(longs(indices) + line),
                _halves(hidden), hidden_stride, height, _halves(picked) + line * picked_stride)

    tl.debug_barrier()
    if tl.atomic_add(ints(arrivals) + first, 1, sem="acq_rel") == (after - first) * parts - 1:
        tl.store(ints(arrivals) + first, 0)
        for each in range((after - first).to(tl.int32)):
            taken = tl.load(ints(own + each * item), mask=each < count, other=-1)
            tl.store(chosen + first + each, taken)
            # The next line was computed on the assumption that this draft is the choice.
            draft = tl.load(ints(ids) + source - depth + each + 1, mask=each + 1 < count, other=0)
            _judge(out, capacity, first + each, _floats(partial), parts, width, record,
                   (each < count) & ((flags & _JUDGED) != 0), taken,
                   (each + 1 < count) & (draft != taken))
            is_counted = (edited >= 0) & (taken >= 0) & (taken < vocabulary)
            tl.atomic_add(its_edits + vocabulary + taken, _SAMPLED, mask=is_counted)
        if has_rows:
            _follow(out, capacity, record, longs(last), longs(positions), ints(ids),
                    tl.load(record + _WORDS), source - depth, own, item, count)


@triton.jit
def _source(out, where, source, index, hidden, stride, height, picked):
    """A head may change its input in place, so a state is foreign only if it is another's."""
    half = tl.arange(0, _COMPARED)
    is_there = (half >= 0) & (source < height)
    state = tl.load(picked + half, mask=is_there, other=0)
    own = tl.load(hidden + source * stride + half, mask=is_there, other=0)
    differs = tl.max((state != own).to(tl.int32), axis=0) > 0
    twin = tl.full((_ROWS,), -1, tl.int32)
    for top in range(0, tl.where(differs, height, 0).to(tl.int32), _ROWS):
        token = top + tl.arange(0, _ROWS)
        inside = token < height
        theirs = tl.load(
            hidden + token[:, None] * stride + half[None, :], mask=inside[:, None], other=0
        )
        is_same = tl.max((theirs != state[None, :]).to(tl.int32), axis=1) == 0
        twin = tl.where(inside & is_same, token, twin)
    found = tl.max(twin, axis=0)
    note(out, where, tl.where(index != source, index, found), (index != source) | (found >= 0))


@triton.jit
def _judge(out, capacity, line, partial, parts, width, record, is_judged, choice, is_no_draft):
    part = tl.arange(0, _PARTS)
    left, real = partial + (line * parts + part) * _STATISTICS, part < parts
    lowest = tl.min(tl.load(left, mask=real, other=_INF, volatile=True), axis=0)
    highest = tl.max(tl.load(left + 1, mask=real, other=-_INF, volatile=True), axis=0)
    best = tl.max(tl.load(left + 2, mask=real, other=-_INF, volatile=True), axis=0)
    unmasked = tl.sum(tl.load(left + 3, mask=real, other=0.0, volatile=True), axis=0)
    likelier = tl.sum(tl.load(left + 4, mask=real, other=0.0, volatile=True), axis=0).to(tl.int64)
    ahead = tl.sum(tl.load(left + 5, mask=real, other=0.0, volatile=True), axis=0)
    mass = tl.sum(tl.load(left + 6, mask=real, other=0.0, volatile=True), axis=0)
    logit = tl.load(partial + line * parts * _STATISTICS + 7, volatile=True)
    is_finite = highest < _INF
    is_flat = (lowest == highest) & (2 * unmasked > width.to(tl.float32))
    flaw = tl.where(is_finite, tl.where(is_flat, _FLAT, 0), _NOT_FINITE)
    note(out, capacity * _LOGIT + line, flaw, flaw > 0)

    reach = _setting(record, 8, is_judged)
    room = (tl.abs(logit) + tl.abs(best) + reach + 1) * _LOGIT_MARGIN
    fault = tl.where(is_no_draft, _NO_DRAFT, 0)
    fault = tl.where(best - logit > reach + room, _MIN_P, fault)
    fault = tl.where(ahead > (_setting(record, 7, is_judged) + _MASS_MARGIN) * mass, _TOP_P, fault)
    fault = tl.where(likelier >= tl.load(record + 4, mask=is_judged, other=0), _TOP_K, fault)
    fault = tl.where(logit == -_INF, _MASKED, fault)
    fault = tl.where((choice < 0) | (choice >= width), _NO_TOKEN, fault)
    # A request's own masks may leave it nothing to choose.
    is_wrong = is_judged & is_finite & (best > -_INF) & (fault > 0)
    note(out, capacity * _CHOICE + line, fault.to(tl.int64) * _SERIAL + likelier, is_wrong)


@triton.jit
def _follow(out, capacity, record, last, positions, ids, begin, source, own, item, count):
    """A row is fed the token that was last sampled for it. `source` is that of its first line."""
    key = tl.load(record).to(tl.int64) * _SERIAL
    seat = tl.load(record + 1)
    kept, has_seat = last + 2 * seat, seat >= 0
    position = tl.load(positions + begin)
    is_due = tl.load(kept, mask=has_seat, other=-1) == key + position
    is_other = tl.load(kept + 1, mask=has_seat, other=0) != tl.load(ids + begin)
    note(out, capacity * _FED + begin, position, is_due & is_other)
    tl.debug_barrier()
    if has_seat & (count > 0):
        tl.store(kept, key + tl.load(positions + source) + count)
        tl.store(kept + 1, tl.load(ints(own + (count - 1) * item)).to(tl.int64))
