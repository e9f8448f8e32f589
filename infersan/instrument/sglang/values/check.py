"""Launches the shared check of a step's logits and choices on SGLang's tensors.

The check is told of a batch in which each row has one token for each of its lines of logits, at
positions from 0. It so reads none of the scheduler's tensors, which may be rewritten by then.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from infersan.instrument.kernels import step_check
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.sglang.values.requests import Requests
from infersan.instrument.values.choices import Judging

_PAGES, _RESTING = 10, 4  # `Judging` reads a page's tokens until a later step's check has ended


class Sampled(NamedTuple):
    """What a step made of its logits. Each row has the same number of lines."""

    masked: Any  # the logits once grammars have been applied
    tokens: Any  # [rows, lines of a row]
    counts: Any = None  # int32 [rows]: how many of those are real, unless all are
    drafts: Any = None  # int32 [lines]: the token from which each line was computed
    positions: Any = None  # int64 [lines], if a request has a minimum of tokens


class Launched(NamedTuple):
    page: at.Page
    ticket: int
    edges: Any  # of the rows' lines of logits
    has_choices: bool


class _Layout(NamedTuple):
    inputs: at.Inputs
    indices: Any
    edges: Any
    job: bytes  # what follows the records


class Check:
    def __init__(self, shape: at.Shape, note: Callable[[str], None]) -> None:
        """Compiles, and waits for the device."""
        self.shape, self.kept = shape, at.Kept(shape, 1)
        self._zeros = at.on_device(shape, shape.capacity, dtype=torch.int32)
        self._no_hidden = at.on_device(shape, 1, 1, dtype=torch.float32)
        self._numbers = torch.arange(shape.capacity + 1, device=shape.device)
        self._widths: dict[int, tuple[Any, Any, Any]] = {}
        self._layouts: dict[tuple[int, int], _Layout] = {}
        self._free = deque(at.Page(shape) for _ in range(_PAGES))
        self.way, self._check = step_check.choose(shape, note)

    def can_read(self, logits: Any, lines: int) -> bool:
        if not isinstance(logits, torch.Tensor) or logits.dtype not in at.KINDS:
            return False
        is_plain = logits.stride()[1:] == (1,) and logits.device == self.shape.device
        return is_plain and logits.shape[0] == lines <= self.shape.capacity

    def launch(
        self, requests: Requests, judging: Judging | None, logits: Any, sampled: Sampled | None
    ) -> Launched:
        rows = len(requests.rows)
        if not self.can_read(logits, len(logits)):
            raise ValueError("the check was not made for these logits")
        inputs, indices, edges, job = self._layout(rows, logits.shape[0] // rows)
        page = self._free.popleft() if len(self._free) > _RESTING else at.Page(self.shape)
        ticket = page.fill(b"".join([each.record for each in requests.rows]) + job)
        choices = None
        if sampled:
            counts = inputs.lengths if sampled.counts is None else sampled.counts
            none = self._no_hidden
            choices = at.Choices(none, indices, none, sampled.masked, sampled.tokens, counts)
            if sampled.drafts is not None:
                inputs = replace(inputs, ids=sampled.drafts)
            if sampled.positions is not None:  # the check's doubts of them are not looked at
                inputs = replace(inputs, positions=sampled.positions)
        if judging:
            launched = page, (ticket, rows), requests.names, edges
            logits, choices = judging.launching(*launched, logits, choices)
        self._check.launch(page, self.kept, inputs, logits, choices, None)
        return Launched(page, ticket, edges, choices is not None)

    def release(self, page: at.Page) -> None:
        self._free.append(page)

    def _layout(self, rows: int, width: int) -> _Layout:
        if layout := self._layouts.get((rows, width)):
            return layout
        if width not in self._widths:
            numbers = self._numbers
            self._widths[width] = numbers % width, self._zeros + width, (numbers * width).int()
        positions, lengths, ends = self._widths[width]
        lines, edges = rows * width, np.arange(rows + 1, dtype=np.int32) * width
        tensors = positions[:lines], lengths[:rows], ends[: rows + 1]
        inputs = at.Inputs(*tensors, {}, rows, lines, rows, lines, self._zeros[:lines])
        job = edges.tobytes() + bytes(3 * 4 * rows) + edges.tobytes()
        layout = self._layouts[rows, width] = _Layout(inputs, self._numbers[:lines], edges, job)
        return layout
