"""Fingerprints of token prefixes."""

import numpy as np
from numpy.typing import NDArray

from infersan.events import Tokens

Prints = NDArray[np.uint64]


class Fingerprinter:
    """A running sum of token times a random key for its position, modulo 2**64.

    Two different prefixes collide with probability at most 2**-32. The sum is linear, so
    neither it nor the keys may leave the process.
    """

    def __init__(self, max_tokens: int, unit: int) -> None:
        self.unit = unit
        self._keys = np.random.default_rng().integers(0, 2**64, max_tokens, dtype=np.uint64)

    def prefixes(self, tokens: Tokens, length: int) -> Prints:
        """One fingerprint for each prefix of `tokens[:length]` that is a whole number of units."""
        length = min(length, len(self._keys))
        terms = np.frombuffer(tokens, np.uint32, length) * self._keys[:length]
        return terms.cumsum()[self.unit - 1 :: self.unit]
