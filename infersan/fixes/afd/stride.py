"""The arithmetic of a transport that cuts the same number of rows for every sender."""

from collections.abc import Sequence
from typing import Any


def equalise(counts: Sequence[int]) -> list[int]:
    """One stage's rows by sender, raised to the largest.

    The largest of all senders, not of one receiver's: then it does not matter which senders a
    receiver believes to be its own, and afd-plugin's Python and its kernel have differed on that.
    """
    return [max(counts)] * len(counts)


def pad(tensor: Any, rows: int) -> Any:
    """Appends rows of zeros. A zero routing id is a valid expert, and its zero scale mutes it."""
    missing = rows - tensor.shape[0]
    if missing <= 0:  # cutting would lose tokens; `stage.sizes` reports the surplus
        return tensor
    padded = tensor.new_empty((rows, *tensor.shape[1:]))
    padded[:-missing] = tensor
    padded[-missing:] = 0
    return padded
