"""A step's check in plain torch, for devices without Triton. It defines what the kernel does."""

import torch

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_choices import Found, Job, check_choices
from infersan.instrument.kernels.step_check_layout import (
    Choices,
    Inputs,
    Kept,
    Page,
    Selection,
    Shape,
)


class Reference:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def launch(
        self,
        page: Page,
        kept: Kept,
        inputs: Inputs,
        logits: torch.Tensor | None,
        choices: Choices | None,
        selection: Selection | None,
    ) -> None:
        device, rows, capacity = self._shape.device, inputs.rows, self._shape.capacity
        words = page.job[page.header // 8 - capacity :].view(torch.int32)
        own = words[2 * capacity :][: (at.WORDS + 5) * rows + 2].to(device, non_blocking=True)
        numbers = own[at.WORDS * rows :].long().split([rows + 1, rows, rows, rows, rows + 1])
        job = Job(own[: at.WORDS * rows].view(rows, at.WORDS), *numbers)
        found = self._addressing(job, words[:capacity], kept, inputs)
        examined = {at.ROWS_SEEN: rows}
        if logits is not None:
            if choices is not None:
                logits, chosen = check_choices(job, kept, inputs, logits, choices, found)
                words[capacity:][: len(chosen)].copy_(chosen, non_blocking=True)
            highest, unmasked = logits.amax(1), logits > -torch.inf  # a NaN spreads to the maximum
            is_flat = logits.where(unmasked, torch.inf).amin(1) == highest
            flaws = (is_flat & (2 * unmasked.sum(1) > logits.shape[1])) * at.FLAT
            flaws = flaws.where(highest < torch.inf, at.NOT_FINITE)
            found[at.LOGIT], examined[at.LINES_SEEN] = (flaws > 0, flaws), len(flaws)
        if selection is not None:
            indices = selection.indices[: inputs.tokens].long()
            positions, examined[at.TOKENS_SEEN] = inputs.positions[: len(indices)], len(indices)
            outside = (indices < -1) | (indices >= ((positions + 1) // selection.ratio)[:, None])
            bad = outside.any(1)
            found[at.INDEX] = bad, indices.where(outside, at.UNSEEN).amax(1)
            found[at.INDEXED_AT] = bad, positions
        flag = torch.cat([bad for bad, _ in found.values()]).any()[None]
        if not flag.is_cpu or flag:
            found[at.FLAG] = flag, flag.long()
            for plane, (bad, values) in found.items():
                evidence = values.long().where(bad, at.UNSEEN)
                page.evidence[plane, : len(bad)].copy_(evidence, non_blocking=True)
        ticket = page.job[at.TICKET :][:1].to(device, non_blocking=True)
        for word, count in examined.items():
            page.job[word : word + 1].copy_(ticket + count, non_blocking=True)

    def _addressing(self, job: Job, prompt: torch.Tensor, kept: Kept, inputs: Inputs) -> Found:
        device, rows, edges = self._shape.device, inputs.rows, job.edges
        tokens = inputs.tokens if rows else 0
        counts, positions = edges.diff(), inputs.positions[:tokens]
        starts = inputs.positions[edges[:-1]].clamp(job.starts - job.slacks, job.starts)
        row = torch.repeat_interleave(counts, output_size=tokens)
        offsets = torch.arange(tokens, device=device) - edges[row]
        wanted = starts[row] + offsets
        lengths, ends = inputs.lengths[: inputs.padded_rows], inputs.edges[1 : rows + 1]
        odd = (lengths[rows:] < 0) | (lengths[rows:] > self._shape.longest)
        suspect = positions != wanted
        found = {
            at.POSITION: (suspect, positions),
            at.LENGTH: (torch.cat([lengths[:rows] != starts + counts, odd]), lengths),
            at.END: (ends != edges[1:], ends),
        }
        if inputs.ids is not None:
            own = prompt[:tokens].to(device, non_blocking=True)
            is_known = (offsets < job.given[row]) & (own >= 0)
            found[at.FED] = is_known & (inputs.ids[:tokens] != own), wanted
        owners, serials = kept.owners.to(device, non_blocking=True), job.records[:, 0].long()
        for lane, (group, size, entries, *_) in enumerate(self._shape.groups):
            slots = inputs.slots[group][: inputs.padded_tokens]
            real = slots[:tokens]
            blocks = (real // size).clamp(0, owners.shape[1] - 1)
            bad = (owners[lane][blocks] != serials[row] * at.SERIAL + wanted // size) | (
                real != blocks * size + wanted % size
            )
            suspect = suspect | bad
            found[at.SLOT + 2 * lane] = torch.cat([bad, slots[tokens:] >= 0]), slots
            if rows and entries and inputs.reads:
                self._reads(job, kept, inputs, lane, starts, found)
        found[at.WANTED] = suspect, wanted
        return found

    def _reads(
        self, job: Job, kept: Kept, inputs: Inputs, lane: int, starts: torch.Tensor, found: Found
    ) -> None:
        device, (_, size, entries, window, split) = self._shape.device, self._shape.groups[lane]
        table, lengths = (tensor[: inputs.rows] for tensor in inputs.reads[lane])
        seats, ends = job.records[:, 1].long(), starts + job.edges.diff()
        bad = (lengths != ends) & (seats >= 0)
        earlier, values = found.get(at.READ_LENGTH, (bad, lengths))
        found[at.READ_LENGTH] = bad | earlier, lengths.where(bad, values)
        small, width = size // split, min(table.shape[1], entries * split)
        if ends.is_cpu:  # where it costs no wait to leave out what no row reaches
            width = min(width, int(ends.max()) // small + 1)
        entry = torch.arange(width, device=device)
        scheduled = kept.tables[lane].to(device, non_blocking=True)[seats[:, None], entry // split]
        first = (starts - window + 1) // small if window else starts * 0
        is_read = (entry >= first[:, None]) & (entry * small < ends[:, None])
        differs = is_read & (table[:, :width] != scheduled * split + entry % split)
        wrong = (entry * at.SERIAL + table[:, :width] + at.SERIAL // 2).where(differs, -1).amax(1)
        found[at.SLOT + 2 * lane + 1] = (wrong >= 0) & (seats >= 0), wrong
