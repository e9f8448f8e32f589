"""The block checksum as one Triton launch over any mix of buffers. `checksums` defines it.

Each layout has a table of where a block's pieces lie, so one compiled kernel serves every shape.
A program takes one tile of words through several blocks, which spreads the cost of the table and
the salts.
"""

# mypy: disable-error-code="untyped-decorator"

import math
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

_TILE_WORDS = 1024
_BLOCKS_A_PROGRAM = 8


class Kernel:
    def __init__(self, views: list[torch.Tensor], shard: int) -> None:
        self._views = views  # the kernel is given only their addresses
        self._device = views[0].device
        self._table = torch.from_numpy(_table(views, shard)).to(self._device)
        self._tiles = np.array([max(1, -(-_words(view) // _TILE_WORDS)) for view in views])
        self.start(np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(2, np.int32))()

    def start(
        self, buffers: NDArray[np.int64], blocks: NDArray[np.int64], key: NDArray[np.int32]
    ) -> Callable[[], NDArray[np.uint32]]:
        shape = len(buffers), len(blocks)
        # One array carries the arguments in and the sums out; the way in also zeroes the sums.
        header = np.concatenate((key, buffers, blocks))
        on_cuda = self._device.type == "cuda"  # Triton's interpreter runs on a CPU
        host = torch.empty(
            len(header) + math.prod(shape), dtype=torch.int32, device="cpu", pin_memory=on_cuda
        )
        array = host.numpy()
        array[: len(header)] = header
        sums: NDArray[np.uint32] = array[len(header) :].view(np.uint32).reshape(shape)
        sums.fill(0)
        tiles = int(self._tiles[buffers].max())
        if not on_cuda:
            self._launch(host, *shape, tiles)
            return sums.copy

        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            job = host.to(self._device, non_blocking=True)
            self._launch(job, *shape, tiles)
            host.copy_(job, non_blocking=True)
            # If this object is dropped now, a reused table would send the kernel anywhere.
            self._table.record_stream(stream)
            done = torch.cuda.Event(blocking=True)
            done.record(stream)

        def read() -> NDArray[np.uint32]:
            done.synchronize()
            return sums.copy()  # so that a kept result does not hold pinned memory

        return read

    def on_device(self, blocks: torch.Tensor, key: NDArray[np.int32]) -> torch.Tensor:
        shape, on_cuda = (len(self._views), len(blocks)), self._device.type == "cuda"
        words = np.concatenate((key, np.arange(shape[0])))
        header = torch.empty(len(words), dtype=torch.int32, device="cpu", pin_memory=on_cuda)
        header.numpy()[:] = words
        first = len(header) + len(blocks)
        job = torch.zeros(first + math.prod(shape), dtype=torch.int32, device=self._device)
        job[: len(header)].copy_(header, non_blocking=True)
        job[len(header) : first].copy_(blocks)
        with torch.cuda.device(self._device if on_cuda else -1):
            self._launch(job, *shape, int(self._tiles.max()))
            if on_cuda:
                self._table.record_stream(torch.cuda.current_stream())
        return job[first:].view(shape)

    def _launch(self, job: torch.Tensor, buffers: int, blocks: int, tiles: int) -> None:
        grid = tiles * max(1, -(-blocks // _BLOCKS_A_PROGRAM)), buffers
        # One warp a program: its sum then needs no barrier.
        _checksums[grid](
            self._table, job, buffers, blocks, tiles, _TILE_WORDS, _BLOCKS_A_PROGRAM, num_warps=1
        )


def _words(view: torch.Tensor) -> int:
    return int(view.shape[1] * -(-math.prod(view.shape[2:]) // 4))


def _table(views: list[torch.Tensor], shard: int) -> NDArray[np.int64]:
    """Six fields for each buffer, then the offsets of each distinct layout."""
    fields, offsets, end = [], [], 6 * len(views)
    places: dict[object, int] = {}
    for view in views:
        piece, words = _piece(view), _words(view)
        layout = piece, view.shape[1:], view.stride()[1:]
        if layout not in places:
            places[layout] = end
            offsets.append(_offsets(view, piece))
            end += len(offsets[-1])
        address, stride = view.data_ptr() // piece, view.stride(0) // piece
        fields += [piece, words, shard * words, places[layout], address, stride]
    return np.concatenate([np.array(fields, np.int64), *offsets])


def _run(view: torch.Tensor) -> tuple[int, list[tuple[int, int]]]:
    """The bytes that are contiguous within a head, and the (size, stride) of the dims outside."""
    run, outer = 1, list(zip(view.shape[1:], view.stride()[1:], strict=True))
    while len(outer) > 1 and (outer[-1][0] == 1 or outer[-1][1] == run):
        run *= outer.pop()[0]
    return run, outer


def _piece(view: torch.Tensor) -> int:
    """The widest load, in bytes, that is always aligned and never crosses a gap or a head's end."""
    run, outer = _run(view)
    strides = [stride for size, stride in outer if size > 1]
    common = math.gcd(run, view.data_ptr(), view.stride(0), *strides)
    return next(piece for piece in (16, 4, 1) if common % piece == 0)


def _offsets(view: torch.Tensor, piece: int) -> NDArray[np.int64]:
    """Where a block's pieces lie, counted in pieces from its start. -1 pads a head's last word."""
    if not _words(view):
        return np.zeros(0, np.int64)
    run, outer = _run(view)
    offsets = np.zeros((), np.int64)
    for size, stride in [*outer, (run // piece, piece)]:
        offsets = np.add.outer(offsets, np.arange(size) * (stride // piece))
    heads = offsets.reshape(view.shape[1], -1)
    short = -heads.shape[1] * piece % 4
    return np.pad(heads, ((0, 0), (0, short)), constant_values=-1).ravel()


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _tile(
    table: tl.tensor,
    fields: tl.tensor,
    key: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    tile: tl.tensor,
    WORDS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Adds one tile's terms to the sums of `count` blocks."""
    words, first = tl.load(fields + 1), tl.load(fields + 2)
    offsets = table + tl.load(fields + 3)
    address, stride = tl.load(fields + 4), tl.load(fields + 5)

    # A row is a piece of 16 bytes, or else one word. With one mask for a row, and told that it is
    # aligned, the compiler reads it with one instruction.
    ACROSS: tl.constexpr = 4 if PIECE == 16 else 1
    rows = tile * (WORDS // ACROSS) + tl.arange(0, WORDS // ACROSS)[:, None]
    across = tl.arange(0, ACROSS)[None, :]
    live = rows < words // ACROSS
    numbers = (first + rows * ACROSS + across).to(tl.uint32)
    low, high = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    salt = _mix(_mix(numbers + low) + high)
    if PIECE == 1:
        lanes = tl.arange(0, 4)[None, :]
        places = tl.load(offsets + rows * 4 + lanes, mask=live, other=-1)
    else:
        places = tl.load(offsets + rows, mask=live, other=0)

    index = 0
    while index < count:  # Triton 3.6's interpreter cannot take range(count) with NumPy 2.4
        addresses = (address + tl.load(ids + index) * stride + places) * PIECE
        if PIECE == 1:
            parts = tl.load(addresses.to(tl.pointer_type(tl.uint8)), mask=places >= 0, other=0)
            word = tl.sum(parts.to(tl.uint32) << (8 * lanes).to(tl.uint32), 1)[:, None]
        else:
            starts = tl.multiple_of(addresses.to(tl.pointer_type(tl.uint32)), [PIECE, PIECE])
            word = tl.load(starts + across, mask=live, other=0)
        terms = tl.where(live, _mix(word ^ salt) * (salt | 1), 0)
        tl.atomic_add(sums + index, tl.sum(terms).to(tl.int32), sem="relaxed")
        index += 1


# Triton would otherwise compile again for a count that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["buffers", "blocks", "tiles"])
def _checksums(
    table: tl.tensor,
    job: tl.tensor,
    buffers: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    WORDS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    tile, start = tl.program_id(0) % tiles, tl.program_id(0) // tiles * BLOCKS
    row = tl.program_id(1)
    fields = table + 6 * tl.load(job + 2 + row)
    ids = job + 2 + buffers + start
    sums = ids + (row + 1) * blocks
    count = tl.minimum(blocks - start, BLOCKS)
    piece = tl.load(fields)
    if tile * WORDS < tl.load(fields + 1):
        if piece == 16:
            _tile(table, fields, job, ids, sums, count, tile, WORDS, 16)
        elif piece == 4:
            # Narrow pieces need more registers for a word, and the widest path sets the occupancy.
            for part in range(4):
                _tile(table, fields, job, ids, sums, count, tile * 4 + part, WORDS // 4, 4)
        else:
            for part in range(8):
                _tile(table, fields, job, ids, sums, count, tile * 8 + part, WORDS // 8, 1)
