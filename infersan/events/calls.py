"""A call of a collective, packed as it is written down and as ranks compare it."""

import struct
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

# Traces hold positions in these three, so they are only ever appended to.
OPS = (
    *("graph", "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather"),
    *("scatter", "all_to_all", "barrier", "send", "recv", "all_gatherv", "reduce_scatterv"),
    *("dispatch", "combine", "sent", "sliced"),
)
DTYPES = (
    *("", "float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64"),
    *("bool", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "complex64", "other"),
)
PHASES = ("", "prefill", "decode", "verify", "mixed", "draft", "dummy", "setup")

# Each rank brings a size of its own to these.
_UNSIZED = {"all_to_all", "dispatch", "combine"}
_DIMENSIONS = 4
_SIGNATURE = struct.Struct("<BBBx4II")
_SETTING = struct.Struct("<IHBB")
ENTRY = struct.Struct(f"<QQQ{_SETTING.size}s{_SIGNATURE.size}s")
MASK = (1 << 64) - 1

# What the ranks of a group must agree on, as a number, and the bytes that describe the call.
Signature = tuple[int, bytes]


class Call(NamedTuple):
    sequence: int  # in its group, from 1. For a graph, that of the last call that it stands for
    digest: int  # of the group's calls up to here
    time: int
    step: int
    tokens: int  # in the step, modulo 65,536
    stage: int
    phase: str
    op: str
    dtype: str
    shape: tuple[int, ...]  # dimensions past the fourth are folded into it
    extra: int  # a root, a number of calls or tensors, or a digest of uneven sizes

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def describe(self) -> str:
        if self.op == "graph":
            return f"a graph replay of {self.extra} collectives"
        return f"{self.op} of {self.dtype}{list(self.shape)}" if self.dtype else self.op


def signature(op: str, shape: Sequence[int] = (), dtype: object = "", extra: int = 0) -> Signature:
    name = str(dtype).removeprefix("torch.")
    dims = [*shape[: _DIMENSIONS - 1], prod(shape[_DIMENSIONS - 1 :])][: len(shape)]
    kind = DTYPES.index(name if name in DTYPES else "other")
    padded = [size & 0xFFFFFFFF for size in (*dims, *[0] * (_DIMENSIONS - len(dims)), extra)]
    packed = _SIGNATURE.pack(OPS.index(op), kind, len(dims), *padded)
    compared: object = packed
    if op in _UNSIZED:
        compared = op, name
    elif op == "broadcast":  # into a flat buffer, often
        compared = op, name, prod(dims), extra
    elif op in ("sent", "sliced"):
        compared = dims[:1], extra
    elif op in ("send", "recv"):
        compared = None  # tags may pair them in another order
    return zlib.crc32(repr(compared).encode()) >> 3, packed


def setting(step: int, tokens: int, stage: int, phase: str) -> bytes:
    return _SETTING.pack(step & 0xFFFFFFFF, tokens & 0xFFFF, stage & 0xFF, PHASES.index(phase))


class Trail:
    """A rank's most recent calls in one group, oldest first. They are decoded on demand."""

    __slots__ = ("data",)

    def __init__(self, data: bytes = b"") -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data) // ENTRY.size

    def __getitem__(self, index: int) -> Call:
        offset = range(len(self))[index] * ENTRY.size
        sequence, digest, time, where, what = ENTRY.unpack_from(self.data, offset)
        step, tokens, stage, phase = _SETTING.unpack(where)
        op, dtype, rank, *dims, extra = _SIGNATURE.unpack(what)
        return Call(
            *(sequence, digest, time, step, tokens, stage),
            _name(PHASES, phase),
            _name(OPS, op),
            _name(DTYPES, dtype),
            tuple(dims[:rank]),
            extra,
        )

    @property
    def head(self) -> int:
        return self.mark(len(self) - 1)[0] if len(self) else 0

    def mark(self, index: int) -> tuple[int, int]:
        """An entry's sequence number and digest."""
        sequence, digest = struct.unpack_from("<QQ", self.data, index * ENTRY.size)
        return sequence, digest

    def find(self, sequence: int) -> int:
        """The index of the first entry that reaches this sequence number."""
        return bisect_left(range(len(self)), sequence, key=lambda index: self.mark(index)[0])


def _name(names: tuple[str, ...], index: int) -> str:
    return names[index] if index < len(names) else f"#{index}"  # from a later version
