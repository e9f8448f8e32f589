"""The memory that an engine's process shares with its checker, and the form of an event in it.

The memory is anonymous, since events hold token ids. One process writes the ring and one reads it.
A position counts bytes since the checker began.
"""

import importlib
import mmap
import pickle
import pkgutil
import platform
import struct
import threading
from array import array
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import msgspec
import numpy as np

from infersan import events
from infersan.records import FixState

# The words at the head. The engine's side writes the first three, and the checker the rest.
WRITTEN = 0
ASKING = 1  # the ticket of the event for whose answer a hook is waiting
RETIRED = 2  # this checker is being replaced, and its engine runs on
CHECKED = 8  # on a cache line of their own
URGENCY = 9
ASLEEP = 10  # the checker must be woken for the next event
HEARTBEAT = 11
MAIL = 12  # how many times it has sent a worker's findings
STOPPING = 13  # under `strict`
FINISHED = 14  # it has not died: it is closing its trace

# The values of URGENCY.
CALM = 0
SEES_OUTPUT = 1  # a step in flight cannot be judged without its output
HAS_FINDINGS = 2
BEHIND = 3  # never stored: the checker has yet to see what is asked about

COUNTERS = 256
JOURNAL_BYTES = 2560 << 10
RING_BYTES = 128 << 20
USUAL_BYTES = 16 << 20  # only a backlog, or a step of millions of tokens, touches the rest
LENGTH = struct.Struct("<I")  # ahead of each frame; 0 where the ring wraps
PICKLED = 1 << 31
_HEAD_BYTES = mmap.PAGESIZE
SIZE = _HEAD_BYTES + JOURNAL_BYTES + RING_BYTES
JOURNAL_OFFSET = _HEAD_BYTES
# Elsewhere, as on ARM, another core may see a position before the bytes that it stands for.
NEEDS_FENCES = platform.machine() != "x86_64"

Frame = tuple[int, int, int, Any]  # a source, a time, a ticket or 0, and an event


class Memory(NamedTuple):
    words: memoryview
    counts: memoryview  # what the hooks count themselves
    journal: memoryview  # of collectives
    ring: mmap.mmap


def attach(descriptor: int) -> Memory:
    head = memoryview(mmap.mmap(descriptor, _HEAD_BYTES + JOURNAL_BYTES))
    ring = mmap.mmap(descriptor, RING_BYTES, offset=len(head))
    words = head[:_HEAD_BYTES].cast("Q")
    return Memory(words[:COUNTERS], words[COUNTERS : 2 * COUNTERS], head[_HEAD_BYTES:], ring)


def fence() -> None:
    """Python has no memory barrier, but a release followed by an acquisition is one."""
    with (lock := threading.Lock()):
        pass
    lock.acquire()


def _plain(value: Any) -> Any:
    if isinstance(value, array):
        return memoryview(value)
    if isinstance(value, np.generic):
        return value.item()
    values = np.ascontiguousarray(value)
    return msgspec.msgpack.Ext(0, encode((values.dtype.str, values.shape, values.tobytes())))


def _array(_: int, data: memoryview) -> Any:
    dtype, shape, values = msgspec.msgpack.decode(data)
    return np.frombuffer(values, dtype).reshape(shape)


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def decode(data: bytes | memoryview, kind: Any) -> Any:
    """For what ranks send each other."""
    return msgspec.msgpack.decode(data, type=kind, ext_hook=_array)


def pickled(frame: Frame) -> bytes:
    """As plain data, or the checker would import the engine for the sake of an enum."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else np.ascontiguousarray(value)

    whole = bytes, array, np.ndarray
    return pickle.dumps(msgspec.to_builtins(frame, builtin_types=whole, enc_hook=plain))


def decoder() -> Callable[[bytes, bool], Frame]:
    """Its second argument says that the frame is pickled, as it is when a client's id holds a lone
    surrogate, which MessagePack cannot."""
    for module in pkgutil.iter_modules(events.__path__):
        importlib.import_module(f"{events.__name__}.{module.name}")
    kinds = reduce(or_, [FixState, *events.Event.__subclasses__()])
    frame: Any = tuple[int, int, int, kinds]  # type: ignore[valid-type]

    def tokens(_: type, values: Any) -> "array[int]":
        return array("i", values)

    typed = msgspec.msgpack.Decoder(frame, dec_hook=tokens, ext_hook=_array).decode
    return lambda data, is_pickled: (
        msgspec.convert(pickle.loads(data), frame, dec_hook=tokens) if is_pickled else typed(data)
    )
