"""The ledger's account of one request."""

import sys
import zlib
from array import array

from infersan.events import Admission, BlockId, Origin, RequestId
from infersan.ids import shorten

SOUND = sys.maxsize


class Sequence:
    """One stay of a request in the batch, from admission to finish or preemption.

    Its tokens are those known at admission plus those that the worker sampled; nothing is read
    back from the engine's counters. Blocks refer to the sequence that wrote them, so it outlives
    its stay, reduced to the tokens that it wrote.
    """

    __slots__ = (
        "_base",
        "_prefix",
        "action",
        "adapter_digest",
        "admitted",
        "ahead",
        "backed",
        "bad_from",
        "cached",
        "cause",
        "cursor",
        "drafts",
        "held_from",
        "known",
        "origin",
        "plain_until",
        "preempted",
        "request",
        "sealed",
        "serial",
        "sources",
        "speculated",
        "state_accepted",
        "state_column",
        "states_left",
        "tables",
        "tokens",
        "unknown",
    )

    def __init__(self, serial: int, step: int, admission: Admission) -> None:
        self.serial = serial
        self.admitted = step
        self.request = admission.request
        self.origin = admission.origin
        self.adapter_digest: object = None

        self.tokens = admission.tokens
        self.known = len(admission.tokens)
        self.cached = admission.start
        self.cursor = admission.start  # the next position, if every draft in flight is accepted
        self.ahead = admission.start + 1 - self.known  # of its last token; 0 while it decodes
        self.drafts = 0  # in flight
        self.speculated = False
        self.unknown = False  # its tokens are not certain: it is a stranger, or was rewound

        self.tables: list[list[BlockId]] = [list(table) for table in admission.tables]
        self.held_from = [0] * len(self.tables)  # earlier blocks have left the attention window
        self.backed = [sys.maxsize] * (len(self.tables) or 1)  # positions with a block, by group
        self.plain_until = 0  # a decode row that ends by here needs no further look
        self.sources: list[tuple[Sequence, int]] = []  # whose KV it read, and up to where
        # Recurrent state: its column and offset after the last step that ended, and the lengths
        # of the states that prefills left behind, by column (None: not known).
        self.state_column, self.state_accepted = -1, 1
        self.states_left: dict[int, int | None] = {}
        self.preempted = 0  # the step
        self.sealed = False

        self.bad_from = SOUND  # the first position whose KV is suspect
        self.cause = ""  # the last violation that named it
        self.action = ""

        self._base = 0  # once sealed, `tokens` begins here and a checksum stands for the rest
        self._prefix = 0, 0  # a length, and the checksum of that many tokens

    @classmethod
    def stranger(
        cls, serial: int, step: int, request: RequestId, start: int, groups: int
    ) -> "Sequence":
        """A request that was admitted at `step` or earlier, and is first seen at `start`."""
        # Its salt is unknown. One of its own keeps a recomputation from sharing others' blocks.
        origin = Origin(shorten(request), f"stranger {serial} after {step}", None)
        tables: list[list[BlockId]] = [[] for _ in range(groups)]
        sequence = cls(serial, step, Admission(request, origin, array("i"), start, (*tables,)))
        sequence.unknown, sequence.cached, sequence._base = True, 0, start + 1
        return sequence

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def done(self) -> int:
        """The next position, counting only steps that ended."""
        return len(self.tokens) - 1 + self.ahead

    @property
    def written(self) -> int:
        """How many positions hold the KV of its own tokens once the steps in flight have run.

        A draft's position counts only when the draft has been accepted as a token.
        """
        return self.cursor if self.sealed else min(self.cursor, len(self.tokens))

    def sampled_from(self, position: int) -> int:
        """How many tokens came of steps that began at `position` or later."""
        return max(0, self._base + len(self.tokens) - max(self.known, position + 1))

    def agrees_with(self, writer: "Sequence", length: int) -> bool:
        """Whether the first `length` tokens of this open sequence are those of `writer`."""
        base = writer._base
        if length <= base:
            return True  # the writer had these from another, whose blocks answer for them
        theirs = writer.tokens[: length - base].tobytes()
        return self.tokens[base:length].tobytes() == theirs and (
            not base or self._checksum(base) == writer._prefix[1]
        )

    def seal(self, block_size: int) -> None:
        """Keep only what a later hit on its blocks needs, in space that follows what it wrote."""
        self.cursor = self.written
        if (base := self.cached - block_size) > 0:
            self._checksum(base)
            self._base, self.tokens = base, self.tokens[base : self.cursor]
        self.sealed = True
        self.request = shorten(self.request)  # the engine's id holds the client's
        self.tables = []
        self.sources = []

    def _checksum(self, length: int) -> int:
        """Of a prefix. A hit asks for longer and longer ones, so each goes on from the last."""
        start, checksum = self._prefix if self._prefix[0] <= length else (0, 0)
        self._prefix = length, zlib.crc32(self.tokens[start:length], checksum)
        return self._prefix[1]
