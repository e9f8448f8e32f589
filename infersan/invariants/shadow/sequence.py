"""The ledger's account of one request."""

import sys
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from infersan.events import Admission, BlockId, Origin, RequestId, Tables
from infersan.ids import shorten
from infersan.invariants.shadow.incident import Incident

SOUND = sys.maxsize

_Excerpt = tuple[int, int, bytes]  # a position, the checksum of all before it, and tokens from it
# Sealed sequences share these, and never add to them.
_NOTHING: list[Any] = []
_NO_STATES: dict[int, int | None] = {}
_NO_TOKENS = array("i")
_WIDTH = _NO_TOKENS.itemsize


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """A request from its admission to its finish or preemption.

    Its tokens are those known at admission plus those that the worker sampled; nothing is read
    back from the engine's counters. Blocks refer to the sequence that wrote them, so it outlives
    the request. It is then sealed, and reduced to the tokens that those blocks hold.
    """

    serial: int
    admitted: int  # the step
    request: RequestId
    origin: Origin
    tokens: "array[int]"
    known: int
    cached: int
    cursor: int  # the next position, if every draft in flight is accepted
    ahead: int  # of its last token; 0 while it decodes
    tables: list[list[BlockId]]
    held_from: list[int]  # earlier blocks have left the attention window
    backed: list[int]  # positions with a block, by group

    adapter_digest: object = None
    drafts: int = 0  # in flight
    speculated: bool = False
    unknown: bool = False  # its tokens are not certain: it is a stranger, or was rewound
    plain_until: int = 0  # a decode row that ends by here needs no further look
    # Whose KV it read, and up to where.
    sources: "list[tuple[Sequence, int]]" = field(default_factory=list)
    # Recurrent state: its column and offset after the last step that ended, and the lengths of
    # the states that prefills left behind, by column (None: not known).
    state_column: int = -1
    state_accepted: int = 1
    states_left: dict[int, int | None] = field(default_factory=dict)
    preempted: int = 0  # the step
    sealed: bool = False

    bad_from: int = SOUND  # the first position whose KV is suspect
    cause: str = ""  # the last violation that named it
    action: Literal["", "recomputed", "failed"] = ""
    incident: Incident | None = None  # the first that made its KV suspect
    joined: bool = False  # it is only a later victim of that one

    # Blocks outside its tables that may hold what it wrote. None once there is too little left of
    # it to be worth trimming, which is otherwise done after `until_trim` changes to them.
    blocks: "array[int] | None" = field(default_factory=lambda: array("i"))
    until_trim: int = 0
    _dropped: int = 0  # tokens that it has had, and that are not in `tokens`
    _excerpts: tuple[_Excerpt, ...] = ()
    _prefix: tuple[int, int] = 0, 0  # a length, and the checksum of that many tokens

    @classmethod
    def admit(cls, serial: int, step: int, new: Admission) -> "Sequence":
        known, groups = len(new.tokens), len(new.tables)
        positions = known, new.start, new.start, new.start + 1 - known
        tables = [*map(list, new.tables)], [0] * groups, [sys.maxsize] * (groups or 1)
        return cls(serial, step, new.request, new.origin, new.tokens, *positions, *tables)

    @classmethod
    def stranger(
        cls, serial: int, step: int, request: RequestId, start: int, groups: int
    ) -> "Sequence":
        """A request that was admitted at `step` or earlier, and is first seen at `start`."""
        # Its salt is unknown. One of its own keeps a recomputation from sharing others' blocks.
        origin = Origin(shorten(request), f"stranger {serial} after {step}", None)
        tables: Tables = tuple([] for _ in range(groups))
        sequence = cls.admit(serial, step, Admission(request, origin, array("i"), start, tables))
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

    def written_in(self, start: int, end: int) -> "array[int]":
        """Its tokens at those of these positions that it has computed, as far as they are known."""
        end = min(end, self.written)
        if self.unknown or end <= start:
            return _NO_TOKENS
        if not self.sealed:
            return self.tokens[start:end]
        base, _, tokens = self._excerpt(start + 1) or (start, 0, b"")
        return array("i", tokens[(start - base) * _WIDTH : (end - base) * _WIDTH])

    def seal(self) -> None:
        """Drop what only a running request needs. `keep` then says which tokens remain."""
        self.cursor = self.written
        self._excerpts = ((0, 0, self.tokens[: self.cursor].tobytes()),)
        self._dropped += len(self.tokens)
        self.sealed = True
        self.request = shorten(self.request)  # the engine's id holds the client's
        if not self.origin.continues:  # a preempted request's own origin holds all its tokens
            self.origin = replace(self.origin, history=None, traceparent="", settings=None)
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
