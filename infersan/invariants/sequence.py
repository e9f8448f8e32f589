"""The ledger's account of one request."""

import sys
from array import array

from infersan.events import Admission, BlockId, Tokens
from infersan.invariants.fingerprint import Fingerprinter, Prints

SOUND = sys.maxsize


class Sequence:
    """One stay of a request in the batch, from admission to finish or preemption.

    Its tokens are those known at admission plus those that the worker sampled; nothing is read
    back from the engine's counters. Blocks refer to the sequence that wrote them, so it outlives
    its stay, reduced to the fingerprints of what it wrote.
    """

    __slots__ = (
        "_prints",
        "_prints_from",
        "action",
        "adapter_digest",
        "admitted",
        "bad_from",
        "cached",
        "capacity",
        "cause",
        "cursor",
        "done",
        "drafts",
        "held_from",
        "known",
        "origin",
        "preempted",
        "request",
        "sealed",
        "serial",
        "sources",
        "speculated",
        "tables",
        "tokens",
        "unknown",
        "weights_epoch",
    )

    def __init__(self, serial: int, step: int, admission: Admission, weights_epoch: int) -> None:
        self.serial = serial
        self.admitted = step
        self.request = admission.request
        self.origin = admission.origin
        self.weights_epoch = weights_epoch
        self.adapter_digest: object = None

        self.tokens: Tokens = admission.tokens
        self.known = len(self.tokens)
        self.cached = admission.start
        self.cursor = admission.start  # the next position, if every draft in flight is accepted
        self.done = admission.start  # the next position, counting only steps that ended
        self.drafts = 0  # in flight
        self.speculated = False
        self.unknown = False  # the engine rewound it, and its tokens are no longer certain

        self.tables: list[list[BlockId]] = [list(table) for table in admission.tables]
        self.held_from = [0] * len(self.tables)  # earlier blocks have left the attention window
        self.capacity = 0  # positions that have a block in every group
        self.sources: list[tuple[Sequence, int]] = []  # whose KV it read, and up to where
        self.preempted = 0  # the step
        self.sealed = False

        self.bad_from = SOUND  # the first position whose KV is suspect
        self.cause = ""  # the last violation that named it
        self.action = ""

        self._prints: Prints | None = None
        self._prints_from = 0

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def written(self) -> int:
        """How many positions hold the KV of its own tokens once the steps in flight have run.

        A draft's position counts only when the draft has been accepted as a token.
        """
        return self.cursor if self.sealed else min(self.cursor, len(self.tokens))

    def fingerprint(self, length: int, printer: Fingerprinter) -> int | None:
        """Of the longest prefix within `length` that is whole units; None if it is not kept."""
        index = length // printer.unit - 1 - self._prints_from
        if not self.sealed and (self._prints is None or index >= len(self._prints)):
            self._prints = printer.prefixes(self.tokens, len(self.tokens))
        if self._prints is None or not 0 <= index < len(self._prints):
            return None
        return int(self._prints[index])

    def seal(self, printer: Fingerprinter | None, block_size: int) -> None:
        """Keep only what a later hit on its blocks needs, in space that follows what it wrote."""
        self.cursor = self.written
        self._prints = None
        if printer is not None:
            self._prints_from = max(0, self.cached - block_size) // printer.unit
            self._prints = printer.prefixes(self.tokens, self.cursor)[self._prints_from :].copy()
        self.sealed = True
        self.tokens = array("i")
        self.tables = []
        self.sources = []
