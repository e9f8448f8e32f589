"""The ledger's account of one request."""

import sys
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Container
from typing import Any

from msgspec.structs import replace

from infersan.events import Admission, BlockId, Origin, RequestId
from infersan.ids import shorten
from infersan.invariants.shadow.incident import Incident

SOUND = sys.maxsize

_Excerpt = tuple[int, int, bytes]  # a position, the checksum of all before it, and tokens from it
# Sealed sequences share these, and never add to them.
_NOTHING: list[Any] = []
_NO_STATES: dict[int, int | None] = {}
_NO_TOKENS = array("i")
_WIDTH = _NO_TOKENS.itemsize


class Sequence:
    """A request from its admission to its finish or preemption.

    Its tokens are those known at admission plus those that the worker sampled; nothing is read
    back from the engine's counters. Blocks refer to the sequence that wrote them, so it outlives
    the request. It is then sealed, and reduced to the tokens that those blocks hold.
    """

    __slots__ = (
        "_dropped",
        "_excerpts",
        "_prefix",
        "action",
        "adapter_digest",
        "admitted",
        "ahead",
        "backed",
        "bad_from",
        "blocks",
        "cached",
        "cause",
        "cursor",
        "drafts",
        "held_from",
        "incident",
        "joined",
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
        "until_trim",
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
        self.incident: Incident | None = None  # the first that made its KV suspect
        self.joined = False  # it is only a later victim of that one

        # Blocks outside its tables that may hold what it wrote. None once there is too little left
        # of it to be worth trimming, which is otherwise done after `until_trim` changes to them.
        self.blocks: array[int] | None = array("i")
        self.until_trim = 0
        self._dropped = 0  # tokens that it has had, and that are not in `tokens`
        self._excerpts: tuple[_Excerpt, ...] = ()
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
        sequence.unknown, sequence.cached, sequence._dropped = True, 0, start + 1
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
        return max(0, self._dropped + len(self.tokens) - max(self.known, position + 1))

    def agrees_with(self, writer: "Sequence", length: int) -> bool:
        """Whether the first `length` tokens of this open sequence are those of `writer`."""
        if not writer.sealed:
            return self.tokens[:length].tobytes() == writer.tokens[:length].tobytes()
        if (excerpt := writer._excerpt(length)) is None:
            return True  # the writer had these from another, whose blocks answer for them
        start, checksum, theirs = excerpt
        ours = self.tokens[start:length].tobytes()
        return ours == theirs[: (length - start) * _WIDTH] and self._checksum(start) == checksum

    def seal(self) -> None:
        """Drop what only a running request needs. `keep` then says which tokens remain."""
        self.cursor = self.written
        self._excerpts = ((0, 0, self.tokens[: self.cursor].tobytes()),)
        self._dropped += len(self.tokens)
        self.sealed = True
        self.request = shorten(self.request)  # the engine's id holds the client's
        if not self.origin.continues:  # a preempted request's own origin holds all its tokens
            self.origin = replace(self.origin, history=None, traceparent="")
        self.tables = self.sources = self.held_from = self.backed = _NOTHING
        self.tokens, self._prefix = _NO_TOKENS, (0, 0)

    def keep(self, spans: list[tuple[int, int]], columns: Container[int]) -> None:
        """Reduce a sealed sequence to these ascending ranges of positions and columns of states."""
        excerpts, at, checksum = [], -1, 0
        for start, end in spans:
            if excerpt := self._excerpt(start + 1):
                base, before, tokens = excerpt
                if at < base:
                    at, checksum = base, before
                skipped = memoryview(tokens)[(at - base) * _WIDTH : (start - base) * _WIDTH]
                at, checksum = start, zlib.crc32(skipped, checksum)
                kept = tokens[(start - base) * _WIDTH : (end - base) * _WIDTH]
                excerpts.append((start, checksum, kept))
        self._excerpts = (*excerpts,)
        states = {column: n for column, n in self.states_left.items() if column in columns}
        self.states_left = states or _NO_STATES

    def _excerpt(self, end: int) -> _Excerpt | None:
        """The one that has the token before `end`."""
        if index := bisect_left(self._excerpts, (end,)):
            start, _, tokens = excerpt = self._excerpts[index - 1]
            if end <= start + len(tokens) // _WIDTH:
                return excerpt
        return None

    def _checksum(self, length: int) -> int:
        """Of a prefix. A hit asks for longer and longer ones, so each goes on from the last."""
        start, checksum = self._prefix if self._prefix[0] <= length else (0, 0)
        self._prefix = length, zlib.crc32(self.tokens[start:length], checksum)
        return self._prefix[1]
