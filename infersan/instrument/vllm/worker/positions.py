"""Where the V2 runner's device has each slot, as far as the host can tell without looking."""

from operator import add
from typing import Any

import numpy as np


class Positions:
    """The device advances each position itself, by its tokens less the drafts that it rejects."""

    def __init__(self, slots: int) -> None:
        self._least = np.zeros(slots, np.int32)
        self._most = self._least  # one array, until there has been a draft
        # While the same slots run without drafts, theirs are kept here and not in the array.
        self._slots: list[int] = []
        self._ends: list[int] = []

    def set(self, slot: int, position: int) -> None:
        self._settle()
        self._least[slot] = self._most[slot] = position

    def advance(
        self, slots: list[int], counts: list[int], drafts: Any, host: list[int]
    ) -> list[int]:
        """Returns where the rows start: of the positions that may be, the nearest to `host`."""
        if drafts is None and self._most is self._least:
            if slots != self._slots:
                self._settle()
                self._slots, self._ends = slots, self._least[slots].tolist()
            starts = self._ends
            self._ends = [*map(add, starts, counts)]
            return starts
        self._settle()
        if self._most is self._least:
            self._most = self._least.copy()
        rows, tokens = np.array(slots, np.intp), np.array(counts, np.int32)
        least, most = self._least[rows], self._most[rows]
        self._least[rows] = least + tokens if drafts is None else least + tokens - drafts
        self._most[rows] = most + tokens
        return [*np.minimum(np.maximum(host, least), most).tolist()]

    def _settle(self) -> None:
        if self._slots:
            self._least[self._slots] = self._ends
            self._slots, self._ends = [], []
