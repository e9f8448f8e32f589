"""A step's check as one Triton launch. `step_check_reference` defines it.

Every argument is an unspecialised int64, addresses included, so one compiled kernel serves every
step and can be launched without Triton's dispatch. Reads of host memory are slow, so each program
makes only two that wait for each other.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import struct
from typing import Any

import torch
import triton
import triton.language as tl

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_layout import Inputs, Page, Selection, Shape

_TILE_BYTES = 16384
_UNITS = tl.constexpr(_TILE_BYTES // 16)
_TOKENS = tl.constexpr(256)
_CHOICES = tl.constexpr(1024)
_SERIAL = tl.constexpr(at.SERIAL)
_WANTED = tl.constexpr(at.WANTED)
_POSITION = tl.constexpr(at.POSITION)
_LENGTH = tl.constexpr(at.LENGTH)
_END = tl.constexpr(at.END)
_LOGIT = tl.constexpr(at.LOGIT)
_INDEX = tl.constexpr(at.INDEX)
_INDEXED_AT = tl.constexpr(at.INDEXED_AT)
_SLOT = tl.constexpr(at.SLOT)
_TICKET = tl.constexpr(at.TICKET)
_ROWS_SEEN = tl.constexpr(at.ROWS_SEEN)
_LINES_SEEN = tl.constexpr(at.LINES_SEEN)
_TOKENS_SEEN = tl.constexpr(at.TOKENS_SEEN)
_GROUPS = tl.constexpr(at.GROUPS)
_NO_LOGITS = (0, 0, 0, 0, 0, 1)
_NO_SELECTION = (0, 0, 0, 1)


class Kernel:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._lanes = max(1, len(shape.groups))
        self._fixed = shape.capacity, shape.longest, self._lanes
        self._compiled: Any = None
        self._direct: tuple[Any, ...] | None = None

    def go_direct(self) -> None:
        """After a first launch. This leans on Triton's internals, so the caller tests it."""
        compiled, index = self._compiled, self._shape.device.index
        index = torch.cuda.current_device() if index is None else index
        stream = torch._C._cuda_getCurrentRawStream
        self._direct = compiled.run, stream, index, compiled.function, compiled.packed_metadata

    def launch(
        self,
        page: Page,
        owners: torch.Tensor,
        inputs: Inputs,
        logits: torch.Tensor | None,
        selection: Selection | None,
    ) -> None:
        slots, rows, tokens = inputs.slots, inputs.rows, inputs.tokens
        if isinstance(slots, torch.Tensor):
            where: object = slots.data_ptr(), slots.stride()
        else:
            where = [slots[group].data_ptr() for group, _ in self._shape.groups]
        if where != page.slots_at:
            page.slots_at = where
            header = [n for g, size in self._shape.groups for n in (slots[g].data_ptr(), size)]
            struct.pack_into(f"{len(header)}q", page.bytes, 8 * at.GROUPS, *header)

        first_logit = first_choice = (rows + 1) * self._lanes
        of_logits, of_selection = _NO_LOGITS, _NO_SELECTION
        if logits is not None:
            (height, width), item = logits.shape, logits.element_size()
            tiles = (width * item + 14) // _TILE_BYTES + 1  # a row may start inside a unit
            stride, exponent = logits.stride(0) * item, at.EXPONENTS[logits.dtype]
            of_logits = logits.data_ptr(), stride, width * item, item, exponent, tiles
            first_choice += height * tiles
        programs = first_choice
        if selection is not None:
            indices, ratio = selection
            of_selection = indices.data_ptr(), indices.stride(0), indices.shape[1], ratio
            programs += min(tokens, indices.shape[0])
        arguments = (
            *page.addresses,
            *self._fixed,
            owners.data_ptr(),
            owners.shape[1],
            inputs.positions.data_ptr(),
            inputs.lengths.data_ptr(),
            inputs.edges.data_ptr(),
            rows,
            tokens if rows else 0,
            inputs.padded_rows,
            inputs.padded_tokens,
            first_logit,
            *of_logits,
            first_choice,
            *of_selection,
        )
        if self._direct is None:
            self._compiled = check_step[(programs,)](*arguments)
        else:
            run, stream, index, function, metadata = self._direct
            run(programs, 1, 1, stream(index), function, metadata, None, None, None, *arguments)


@triton.jit
def _longs(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def _ints(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int32))


@triton.jit
def _note(out, where, values, bad):
    tl.store(out + where, values.to(tl.int64), mask=bad)
    tl.store(out + where * 0, (where * 0 + 1).to(tl.int64), mask=bad)


@triton.jit
def _sign(job, receipt, count):
    """The last program of each part does this."""
    tl.store(_longs(job) + receipt, tl.load(_longs(job) + _TICKET) + count)


@triton.jit(do_not_specialize=list(range(26)))
def check_step(
    job: tl.int64,
    evidence: tl.int64,
    capacity: tl.int64,
    longest: tl.int64,
    lanes: tl.int64,
    owners: tl.int64,
    blocks: tl.int64,
    positions: tl.int64,
    lengths: tl.int64,
    edges: tl.int64,
    rows: tl.int64,
    tokens: tl.int64,
    padded_rows: tl.int64,
    padded_tokens: tl.int64,
    first_logit: tl.int64,
    logits: tl.int64,
    logit_stride: tl.int64,
    logit_bytes: tl.int64,
    item: tl.int64,
    exponent: tl.int64,
    tiles: tl.int64,
    first_choice: tl.int64,
    choices: tl.int64,
    choice_stride: tl.int64,
    choice_width: tl.int64,
    ratio: tl.int64,
):
    program = tl.program_id(0).to(tl.int64)
    out = _longs(evidence)
    if program < first_logit:
        row = program // lanes
        lane = program % lanes
        slots = _longs(tl.load(_longs(job) + 2 * lane + _GROUPS))
        size = tl.load(_longs(job) + 2 * lane + 1 + _GROUPS)
        if row < rows:
            entry = _ints(job) + 4 * lanes + row + 2 * _GROUPS
            mine = _longs(owners) + lane * blocks
            _row(out, capacity, entry, rows, row, lane, slots, size, mine, blocks,
                 _longs(positions), _ints(lengths), _ints(edges))  # fmt: skip
        else:
            _padding(out, capacity, lane, slots, size, tokens, padded_tokens,
                     _ints(lengths), rows, padded_rows, longest)  # fmt: skip
            if program == first_logit - 1:
                _sign(job, _ROWS_SEEN, row)
    elif program < first_choice:
        line = (program - first_logit) // tiles
        tile = (program - first_logit) % tiles
        _logits(out, capacity * _LOGIT + line, logits + line * logit_stride, logit_bytes, tile,
                item, exponent)  # fmt: skip
        if program == first_choice - 1:
            _sign(job, _LINES_SEEN, line + 1)
    else:
        token = program - first_choice
        _choices(out, capacity, token, _ints(choices) + token * choice_stride, choice_width,
                 tl.load(_longs(positions) + token), ratio)  # fmt: skip
        if tl.program_id(0) == tl.num_programs(0) - 1:
            _sign(job, _TOKENS_SEEN, token + 1)


@triton.jit
def _row(
    out, capacity, entry, rows, row, lane, slots, size, owners, blocks, positions, lengths, edges
):
    begin = tl.load(entry)
    end = tl.load(entry + 1)
    serial = tl.load(entry + rows + 1).to(tl.int64)
    most = tl.load(entry + 2 * rows + 1).to(tl.int64)
    slack = tl.load(entry + 3 * rows + 1).to(tl.int64)
    start = tl.minimum(tl.maximum(tl.load(positions + begin), most - slack), most)
    length = tl.load(lengths + row)
    _note(out, capacity * _LENGTH + row, length, length != start + end - begin)
    edge = tl.load(edges + row + 1)
    _note(out, capacity * _END + row, edge, edge != end)
    divisor = tl.maximum(size, 1)
    for first in range(begin, end, _TOKENS):
        token = first + tl.arange(0, _TOKENS)
        real = token < end
        wanted = start + token - begin
        position = tl.load(positions + token, mask=real, other=0)
        moved = real & (position != wanted)
        _note(out, capacity * _POSITION + token, position, moved)
        writes = token < tl.where(size > 0, end, 0)
        slot = tl.load(slots + token, mask=writes, other=0)
        block = tl.minimum(tl.maximum(slot, 0) // divisor, blocks - 1)
        owner = tl.load(owners + block, mask=writes, other=0)
        foreign = owner != serial * _SERIAL + wanted // divisor
        stray = writes & (foreign | (slot != block * divisor + wanted % divisor))
        _note(out, (lane + _SLOT) * capacity + token, slot, stray)
        _note(out, capacity * _WANTED + token, wanted, moved | stray)


@triton.jit
def _padding(
    out, capacity, lane, slots, size, tokens, padded_tokens, lengths, rows, padded_rows, longest
):
    last = tl.where(size > 0, padded_tokens, 0).to(tl.int32)
    for first in range(tokens.to(tl.int32), last, _TOKENS):
        token = first + tl.arange(0, _TOKENS)
        slot = tl.load(slots + token, mask=token < last, other=-1)
        _note(out, (lane + _SLOT) * capacity + token, slot, slot >= 0)
    for top in range(rows.to(tl.int32), padded_rows.to(tl.int32), _TOKENS):
        row = top + tl.arange(0, _TOKENS)
        length = tl.load(lengths + row, mask=row < padded_rows, other=0)
        _note(out, capacity * _LENGTH + row, length, (length < 0) | (length > longest))


@triton.jit
def _logits(out, where, address, size, tile, item, exponent):
    # Whole aligned 16-byte units are read, so that the loads are wide wherever the row lies.
    skew = address % 16
    words = tl.multiple_of((address - skew).to(tl.int64).to(tl.pointer_type(tl.int32)), 16)
    unit = tile.to(tl.int32) * _UNITS + tl.arange(0, _UNITS)[:, None]
    word = unit * 4 + tl.arange(0, 4)[None, :]
    bits = tl.load(words + word, mask=unit * 16 < (skew + size).to(tl.int32), other=0)
    byte = word * 4 - skew.to(tl.int32)
    limit = size.to(tl.int32)
    ones = exponent.to(tl.int32)
    minus_infinity = ones - 2147483647 - 1
    high = bits & tl.where(item == 2, -65536, -1)
    low = bits * tl.where(item == 2, 65536, 0)
    bad_high = (
        ((high & ones) == ones) & (high != minus_infinity) & (byte >= -2) & (byte + 2 < limit)
    )
    bad_low = ((low & ones) == ones) & (low != minus_infinity) & (byte >= 0) & (byte < limit)
    bad = tl.max(tl.max((bad_high | bad_low).to(tl.int32), axis=1), axis=0)
    _note(out, where, bad, bad > 0)


@triton.jit
def _choices(out, capacity, token, indices, width, position, ratio):
    bound = (position + 1) // ratio
    worst = tl.full((_CHOICES,), -4294967296, tl.int64)
    for first in range(0, width.to(tl.int32), _CHOICES):
        column = first + tl.arange(0, _CHOICES)
        index = tl.load(indices + column, mask=column < width, other=-1).to(tl.int64)
        worst = tl.where((index < -1) | (index >= bound), tl.maximum(worst, index), worst)
    found = tl.max(worst, axis=0)
    _note(out, capacity * _INDEX + token, found, found > -4294967296)
    _note(out, capacity * _INDEXED_AT + token, position, found > -4294967296)
