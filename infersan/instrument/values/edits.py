"""Puts requests' biases, masks and histories on the device, sparsely and without waiting for it."""

from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from infersan.events import Sampling, Tokens
from infersan.instrument.kernels import step_check_layout as at

_MINUS_INFINITY = int(np.float32(-np.inf).view(np.int32))
Longs = NDArray[np.int64]


class Edits:
    """The entries of one request's row of `Kept.edits` that differ from the rest of the row."""

    def __init__(
        self, sampling: Sampling, tokens: Tokens, prompt: int, forced: list[int], vocabulary: int
    ) -> None:
        self.rest = _MINUS_INFINITY if sampling.allowed else 0  # the bias of any other token
        bias = dict.fromkeys(sampling.allowed, 0.0)
        bias |= {t: its for t, its in sampling.bias.items() if t in bias or not sampling.allowed}
        bias |= {word[0]: -np.inf for word in sampling.bad_words if len(word) == 1}
        biased, added = _known(bias, vocabulary)
        repeats_prompt = sampling.penalties[0] != 1 and not sampling.subtracts_first
        marked = {
            at.IN_PROMPT: tokens[:prompt] if repeats_prompt else (),
            at.STOPS: sampling.stops,
            at.MAY_BE_BAD: [word[-1] for word in sampling.bad_words if len(word) > 1],
            at.MAY_BE_FORCED: forced,
        }
        sets = {mark: np.unique(_within(ids, vocabulary)) for mark, ids in marked.items() if ids}
        self.places = np.concatenate([biased, *(vocabulary + ids for ids in sets.values())])
        # All are added to the rest, a bias as the bits of its float.
        bits = added.view(np.int32) - np.int32(self.rest)
        marks = (np.full(len(ids), mark, np.int32) for mark, ids in sets.items())
        self.values = np.concatenate([bits, *marks])
        # What it has sampled, if a penalty depends on that. -1 is a line that gave no token.
        self.sampled = None if sampling.penalties == (1, 0, 0) else array("i", tokens[prompt:])


class _Step(NamedTuple):
    page: at.Page
    receipt: tuple[int, int]  # its ticket and its rows
    edges: list[int]  # of the rows' lines of logits
    histories: Sequence[tuple[int, Tokens]]  # by row


class Loader:
    """The device counts a request's tokens only while it has a row. The host keeps them all, but is
    behind by the steps in flight, whose tokens the device reads from their pages."""

    def __init__(self, shape: at.Shape, kept: at.Kept, size: int) -> None:
        self._shape, self._kept, self._size = shape, kept, size
        self._in_flight: deque[_Step] = deque()

    def launching(
        self,
        page: at.Page,
        receipt: tuple[int, int],
        edges: Any,
        histories: Sequence[tuple[int, Tokens]],
    ) -> None:
        if histories or self._in_flight:
            self._settle()
            self._in_flight.append(
                _Step(page, receipt, edges.tolist() if histories else [], histories)
            )
            if not any(step.histories for step in self._in_flight):
                self._in_flight.clear()

    def _settle(self) -> None:
        """A check has ended once a later one, on the same stream, has left a receipt."""
        steps = self._in_flight
        begun = [n for n, step in enumerate(steps) if step.page.proves(*step.receipt, 0, 0)]
        for page, _, edges, histories in [steps.popleft() for _ in range(max(begun, default=0))]:
            chosen = page.chosen[: edges[-1]].tolist() if histories else []
            for row, sampled in histories:
                sampled.fromlist(chosen[edges[row] : edges[row + 1]])

    def load(self, by_seat: Mapping[int, Edits]) -> None:
        """It is queued behind the steps of the rows' last holders."""
        shape, kept, width = self._shape, self._kept, self._shape.vocabulary
        if kept.edits is None:
            kept.edits = at.on_device(shape, self._size, 2, width, dtype=torch.int32)
        self._settle()
        places, values, counts_of = [], [], {}
        for seat, edits in by_seat.items():
            places.append(edits.places + 2 * seat * width)
            values.append(edits.values)
            if edits.sampled is not None:
                counts = counts_of[id(edits.sampled)] = (2 * seat + 1) * width
                places.append(_within(edits.sampled, width) + counts)
                values.append(np.full(len(places[-1]), at.SAMPLED, np.int32))
        pages, lines, starts, top = [], list[int](), list[int](), 0
        for page, _, edges, histories in self._in_flight:
            if own := [(row, counts_of[id(its)]) for row, its in histories if id(its) in counts_of]:
                for row, counts in own:
                    lines += range(top + edges[row], top + edges[row + 1])
                    starts += [counts] * (edges[row + 1] - edges[row])
                pages.append(page.chosen_tensor[: edges[-1]].to(shape.device, non_blocking=True))
                top += edges[-1]
        rests = [bits for edits in by_seat.values() for bits in (edits.rest, 0)]
        parts = [*by_seat], rests, np.concatenate(places), np.concatenate(values), lines, starts
        seats, rest, where, added, line, start = _upload(shape, *parts)
        kept.edits.index_copy_(0, seats, rest.int().view(-1, 2, 1).expand(-1, -1, width))
        kept.edits.view(-1).scatter_add_(0, where, added.int())
        if pages:
            tokens = torch.cat(pages).gather(0, line)
            known = tokens.clamp(0, width - 1)
            kept.edits.view(-1).scatter_add_(0, start + known, (known == tokens).int() * at.SAMPLED)


class Biases:
    """For a batch's rows whose only edit is a bias, and that have no row of `Kept.edits`. The check
    gets a copy of the logits with the biases added, in float32 like the sampler's own."""

    def __init__(self, shape: at.Shape, by_row: Sequence[tuple[int, Edits]]) -> None:
        self._shape, self._by_row, self._made_for = shape, by_row, (0, b"")

    def add(self, logits: Any, choices: at.Choices, edges: Any) -> tuple[Any, at.Choices]:
        width = logits.shape[1]
        if (layout := (width, edges.tobytes())) != self._made_for:
            lines = [
                (line * width + edits.places[inside], edits.values[inside])
                for row, edits in self._by_row
                for inside in [edits.places < width]
                for line in range(edges[row], edges[row + 1])
            ]
            self._where, bits = _upload(self._shape, *map(np.concatenate, zip(*lines, strict=True)))
            self._added, self._made_for = bits.int().view(torch.float32), layout
        biased = self._copy(logits)
        masked = biased if choices.masked is logits else self._copy(choices.masked)
        return biased, replace(choices, masked=masked)

    def _copy(self, logits: Any) -> Any:
        copy = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        copy.view(-1).scatter_add_(0, self._where, self._added)
        return copy


def _within(ids: Any, vocabulary: int) -> Longs:
    found: Longs = np.array(ids, np.int64)
    return found[(found >= 0) & (found < vocabulary)]


def _known(bias: Mapping[int, float], vocabulary: int) -> tuple[Longs, NDArray[np.float32]]:
    ids = _within([*bias], vocabulary)
    with np.errstate(over="ignore"):
        return ids, np.array([bias[token] for token in ids.tolist()], np.float32)


def _upload(shape: at.Shape, *parts: Any) -> list[torch.Tensor]:
    """As int64, in one copy. torch does not reuse pinned memory that a copy has yet to read."""
    sizes = [*map(len, parts)]
    staged = at.shared(shape, sum(sizes))
    for part, end in zip(parts, accumulate(sizes), strict=True):
        staged.numpy()[end - len(part) : end] = part
    return [*staged.to(shape.device, non_blocking=True).split(sizes)]
