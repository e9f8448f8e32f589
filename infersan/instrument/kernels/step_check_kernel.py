"""Launches `step_check_triton`, which does in one launch what `step_check_reference` defines.

Every argument is an unspecialised int64, addresses included, so one compiled kernel serves every
step and can be launched without Triton's dispatch.
"""

import struct
from typing import Any

import torch

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_layout import (
    Choices,
    Inputs,
    Kept,
    Page,
    Selection,
    Shape,
)
from infersan.instrument.kernels.step_check_logits import FETCHED, MOST_PARTS, STATISTICS, TILE
from infersan.instrument.kernels.step_check_triton import check_step

_PROGRAMS = 768  # that share the logits; an H100 runs half as many at once
_NO_LOGITS = (0, 0, 0, 0, 0, 1)
_NO_CHOICES = (0,) * 14
_NO_SELECTION = (0, 0, 0, 1)


class Kernel:
    def __init__(self, shape: Shape) -> None:
        self._shape, self._lanes = shape, shape.lanes
        self._partial = at.on_device(
            shape, shape.capacity + _PROGRAMS, STATISTICS, dtype=torch.float32
        )
        self._arrivals = at.on_device(shape, shape.capacity, dtype=torch.int32)
        programs = (shape.seats + 1) * shape.lanes + shape.capacity + _PROGRAMS
        self._fetched = at.on_device(shape, programs, FETCHED, dtype=torch.int32)
        self._kept: Kept | None = None
        self._compiled: Any = None
        self._direct: tuple[Any, ...] | None = None

    def go_direct(self) -> None:
        """After a first launch. This leans on Triton's internals, so the caller tests it."""
        compiled, index = self._compiled, self._shape.device.index
        index = torch.cuda.current_device() if index is None else index
        stream = torch._C._cuda_getCurrentRawStream
        self._direct = compiled.run, stream, index, compiled.function, compiled.packed_metadata

    def launch(
        self,
        page: Page,
        kept: Kept,
        inputs: Inputs,
        logits: torch.Tensor | None,
        choices: Choices | None,
        selection: Selection | None,
    ) -> None:
        slots, rows, tokens = inputs.slots, inputs.rows, inputs.tokens
        if isinstance(slots, torch.Tensor):
            where: list[object] = [slots.data_ptr(), slots.stride()]
        else:
            where = [slots[group.number].data_ptr() for group in self._shape.groups]
        for table, lengths in inputs.reads:
            where += table.data_ptr(), table.stride(), lengths.data_ptr()
        if where != page.lanes_at:
            page.lanes_at = where
            self._describe_lanes(page, kept, inputs)
        if kept is not self._kept:
            self._follow(kept)

        first_line = first_index = (rows + 1) * self._lanes
        of_logits, of_selection = _NO_LOGITS, _NO_SELECTION
        of_choices: tuple[int, ...] = _NO_CHOICES
        if logits is not None:
            lines, width = logits.shape
            parts = min(_PROGRAMS // lines or 1, MOST_PARTS, width // TILE + 1)
            kind = at.KINDS[logits.dtype]
            of_logits = logits.data_ptr(), logits.stride(0), kind, lines, width, parts
            first_index += lines * parts
        if choices is not None:
            hidden, picked, sampled = choices.hidden, choices.picked, choices.sampled
            steps, picked_steps, half = hidden.stride(), picked.stride(), hidden.element_size() // 2
            is_plain = steps[1:] == picked_steps[1:] == (1,) and steps[0] >= at.COMPARED
            of_choices = (
                *(hidden.data_ptr(), steps[0] * half, hidden.shape[0] if is_plain else 0),
                *(picked.data_ptr(), picked_steps[0] * half, choices.indices.data_ptr()),
                *(choices.masked.data_ptr(), choices.masked.stride(0)),
                *(sampled.data_ptr(), sampled.stride(0), sampled.shape[1], sampled.element_size()),
                *(choices.counts.data_ptr(), 0 if kept.edits is None else kept.edits.data_ptr()),
            )
        programs = first_index
        if selection is not None:
            indices, ratio = selection
            of_selection = indices.data_ptr(), indices.stride(0), indices.shape[1], ratio
            programs += min(tokens, indices.shape[0])
        arguments = (
            *page.addresses,
            *self._fixed,
            *(inputs.positions.data_ptr(), inputs.lengths.data_ptr(), inputs.edges.data_ptr()),
            0 if inputs.ids is None else inputs.ids.data_ptr(),
            *(rows, tokens if rows else 0, inputs.padded_rows, inputs.padded_tokens),
            *(first_line, *of_logits, *of_choices, first_index, *of_selection),
        )
        if self._direct is None:
            self._compiled = check_step[(programs,)](*arguments)
        else:
            run, stream, index, function, metadata = self._direct
            run(programs, 1, 1, stream(index), function, metadata, None, None, None, *arguments)

    def _follow(self, kept: Kept) -> None:
        shape, self._kept = self._shape, kept
        sizes = shape.capacity, shape.longest, self._lanes, shape.vocabulary, kept.owners.shape[1]
        tensors = kept.owners, kept.last, self._partial, self._arrivals, self._fetched
        self._fixed = *sizes, *(tensor.data_ptr() for tensor in tensors)

    def _describe_lanes(self, page: Page, kept: Kept, inputs: Inputs) -> None:
        for lane, group in enumerate(self._shape.groups):
            read = 0, 0, 0
            if inputs.reads and group.entries:
                table, lengths = inputs.reads[lane]
                read = table.data_ptr(), table.stride(0), lengths.data_ptr()
            written = inputs.slots[group.number].data_ptr(), group.size
            scheduled = kept.tables[lane].data_ptr(), group.entries, group.window, group.split
            offset = 8 * (at.GROUPS + at.LANE * lane)
            struct.pack_into(f"{at.LANE}q", page.bytes, offset, *written, *read, *scheduled)
