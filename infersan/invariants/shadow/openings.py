"""Tells a block that was never written from one that was written with the bytes that it held."""

from array import array
from collections.abc import Sequence

from infersan.events import BlockId

WIDTH = 8
_UNKNOWN = array("i", [-1] * WIDTH)


class Openings:
    """The first tokens of each block's last use. A first layer's values depend on the token alone,
    so the same tokens may give the same bytes after any prefix. A negative token is not known."""

    def __init__(self, num_blocks: int) -> None:
        self._tokens = _UNKNOWN * num_blocks

    def keep(self, block: BlockId, tokens: "array[int]") -> None:
        self._tokens[block * WIDTH : (block + 1) * WIDTH] = (tokens + _UNKNOWN)[:WIDTH]

    def differ(self, block: BlockId, tokens: Sequence[int]) -> bool:
        before = self._tokens[block * WIDTH : (block + 1) * WIDTH]
        return any(0 <= old != new >= 0 for old, new in zip(before, tokens, strict=False))


def cannot_be_blank(tokens: Sequence[int]) -> bool:
    """A padding token's embedding may be zero, and with it all that is computed from it."""
    return len({token for token in tokens if token >= 0}) > 1
