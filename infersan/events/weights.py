"""What a worker sees of its model's weights."""

from msgspec import Struct

from infersan.events import Event, RequestId


class Woken(Event):
    """A step is about to run on a model that has slept."""

    requests: list[RequestId]
    examined: int  # tensors that held something before the sleep
    blank: list[str]  # those that now hold only zeros


class Sum(Struct, array_like=True, gc=False):
    """Of one part of a tensor, laid out as a table of 64-bit words."""

    tensor: str
    start: int  # bytes from the tensor's first
    end: int
    digest: int  # of the sum of every row and of every column
    # Those sums, folded into a few 64-bit words for the rows and as many for the columns. Empty
    # for a part of less than a word.
    folds: bytes
    blank: int  # bytes in rows that are all zero
    is_wild: bool  # it holds a NaN, or a number far beyond any weight
    version: int  # differs once the tensor is replaced, or torch has counted a write to it


class Summed(Struct, array_like=True):
    """Parts of one rank's weights as they were ahead of `step`. All take turns, in one order."""

    step: int
    sums: list[Sum]
    parts: int  # in a whole round
    chances: int  # the calls, sleeps and idle spells so far, in which weights may have been set
    loads: int  # differs across a call that loads or discards weights
    is_shared: bool  # the engine's caller holds the model, and can write to it at any time
    # Tensors that the first load left as they were allocated, and whether every step reads them.
    unwritten: dict[str, bool] = {}
