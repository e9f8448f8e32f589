"""A step's check in plain torch, for devices without Triton. It defines what the kernel does."""

import torch

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_layout import Inputs, Page, Selection, Shape


class Reference:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def launch(
        self,
        page: Page,
        owners: torch.Tensor,
        inputs: Inputs,
        logits: torch.Tensor | None,
        selection: Selection | None,
    ) -> None:
        found = self._addressing(page, owners, inputs)
        examined = {at.ROWS_SEEN: inputs.rows}
        if logits is not None and logits.numel():
            bad = ~(logits.amax(1) < torch.inf)  # a NaN spreads to the maximum
            found[at.LOGIT] = bad, bad.long()
            examined[at.LINES_SEEN] = len(bad)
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
        ticket = page.job[at.TICKET :][:1].to(self._shape.device, non_blocking=True)
        for word, count in examined.items():
            page.job[word : word + 1].copy_(ticket + count, non_blocking=True)

    def _addressing(
        self, page: Page, owners: torch.Tensor, inputs: Inputs
    ) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """By plane: which entries are suspect, and their values."""
        device, rows = self._shape.device, inputs.rows
        tokens = inputs.tokens if rows else 0
        job = page.job[page.header // 8 :].view(torch.int32)[: 4 * rows + 1]
        job = job.to(device, non_blocking=True).long()
        edges, (serials, most, slacks) = job[: rows + 1], job[rows + 1 :].view(3, rows)
        counts, positions = edges.diff(), inputs.positions[:tokens]
        starts = inputs.positions[edges[:-1]].clamp(most - slacks, most)
        row = torch.repeat_interleave(counts, output_size=tokens)
        wanted = (starts - edges[:-1])[row] + torch.arange(tokens, device=device)
        lengths, ends = inputs.lengths[: inputs.padded_rows], inputs.edges[1 : rows + 1]
        odd = (lengths[rows:] < 0) | (lengths[rows:] > self._shape.longest)
        suspect = positions != wanted
        found = {
            at.POSITION: (suspect, positions),
            at.LENGTH: (torch.cat([lengths[:rows] != starts + counts, odd]), lengths),
            at.END: (ends != edges[1:], ends),
        }
        owners = owners.to(device, non_blocking=True)
        for lane, (group, size) in enumerate(self._shape.groups):
            slots = inputs.slots[group][: inputs.padded_tokens]
            real = slots[:tokens]
            blocks = (real // size).clamp(0, owners.shape[1] - 1)
            bad = (owners[lane][blocks] != serials[row] * at.SERIAL + wanted // size) | (
                real != blocks * size + wanted % size
            )
            suspect = suspect | bad
            found[at.SLOT + lane] = torch.cat([bad, slots[tokens:] >= 0]), slots
        found[at.WANTED] = suspect, wanted
        return found
