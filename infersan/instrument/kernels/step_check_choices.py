"""The part of `step_check_reference` that judges what was sampled.

A choice is judged by the tokens that are likelier: their number for greedy sampling and top-k, the
best of them for min-p, and their share of the whole distribution for top-p.
"""

from typing import NamedTuple

import torch

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_layout import Choices, Inputs, Kept

# By plane: which entries are suspect, and their values.
Found = dict[int, tuple[torch.Tensor, torch.Tensor]]


class Job(NamedTuple):
    records: torch.Tensor
    edges: torch.Tensor
    starts: torch.Tensor
    slacks: torch.Tensor
    given: torch.Tensor
    line_edges: torch.Tensor


def check_choices(
    job: Job, kept: Kept, inputs: Inputs, logits: torch.Tensor, choices: Choices, found: Found
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the logits that each line was judged by, and its token or -1."""
    assert inputs.ids is not None
    lines, width = logits.shape
    line = torch.arange(lines, device=logits.device)
    edges = job.line_edges if lines != inputs.rows else torch.arange(lines + 1, device=line.device)
    row = torch.repeat_interleave(edges.diff(), output_size=lines)
    depth, source = line - edges[row], job.edges[row + 1] - (edges[row + 1] - line)
    most = choices.sampled.shape[1]
    counts = choices.counts.minimum(edges.diff()).clamp(max=most)
    sampled, record = choices.sampled.int().long(), job.records[row]
    choice = sampled[row, depth.clamp(max=most - 1)].where(depth < counts[row], -1)
    flags, top_k = record[:, 3], record[:, 4]
    temperature, top_p, reach = record[:, 6:9].view(torch.float32).unbind(1)
    has_grammar = flags & at.HAS_GRAMMAR != 0
    logits = choices.masked.where(has_grammar[:, None], logits)

    values = rivals = logits.float()
    is_token, column = (choice >= 0) & (choice < width), choice.clamp(0, width - 1)[:, None]
    is_free = torch.zeros_like(is_token)
    if kept.edits is not None:
        earlier = sampled[row].where(torch.arange(most, device=line.device) < depth[:, None], -1)
        values, marks = _edited(values, kept.edits, record, earlier, inputs.positions[source])
        rivals = values.where(marks & at.MAY_BE_BAD == 0, -torch.inf)
        # A grammar that leaves nothing else may stop its request early.
        is_free = marks.gather(1, column)[:, 0] & (at.MAY_BE_FORCED + has_grammar * at.STOPS) != 0
        is_counted = (record[:, 2] >= 0) & (choice >= 0) & (choice < kept.edits.shape[2])
        where = record[:, 2].long(), choice.where(is_counted, 0)
        kept.edits[:, 1].index_put_(where, is_counted.int() * at.SAMPLED, accumulate=True)
    logit = values.gather(1, column)[:, 0].where(~is_free, torch.inf).where(is_token, -torch.inf)
    bar = (logit + (logit.abs() + 1) * at.LOGIT_MARGIN).where(logit.isfinite(), logit)
    is_likelier, best = rivals > bar[:, None], rivals.amax(1)
    likelier = is_likelier.sum(1)
    odds = ((values - logit[:, None]) / temperature[:, None]).clamp(max=at.LONGEST_ODDS).exp()
    room = (logit.abs() + best.abs() + reach + 1) * at.LOGIT_MARGIN
    # The next line was computed on the assumption that this draft is the choice.
    draft = inputs.ids[(source + 1).clamp(max=inputs.tokens - 1)]
    fault = torch.zeros_like(likelier)
    for kind, is_so in (
        (at.NO_DRAFT, (depth + 1 < counts[row]) & (draft != choice)),
        (at.MIN_P, best - logit > reach + room),
        (at.TOP_P, (odds * is_likelier).sum(1) > (top_p + at.MASS_MARGIN) * odds.sum(1)),
        (at.TOP_K, likelier >= top_k),
        (at.MASKED, logit == -torch.inf),
        (at.NO_TOKEN, ~is_token),
    ):
        fault = fault.masked_fill(is_so, kind)
    is_judged = (depth < counts[row]) & (flags & at.JUDGED != 0) & (logits.amax(1) < torch.inf)
    # A request's own masks may leave it nothing to choose.
    found[at.CHOICE] = is_judged & (best > -torch.inf) & (fault > 0), fault * at.SERIAL + likelier
    found[at.SOURCE] = _sources(choices, source)
    _follow(job, kept, inputs, sampled, counts, source[edges[:-1]], found)
    return logits, choice


def _edited(
    values: torch.Tensor,
    edits: torch.Tensor,
    record: torch.Tensor,
    earlier: torch.Tensor,
    positions: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits after each request's biases, penalties and masks, and the tokens' marks."""
    own = edits[record[:, 2].long()] * (record[:, 2] >= 0)[:, None, None]
    bias, marks = torch.nn.functional.pad(own, (0, values.shape[1] - own.shape[2])).unbind(1)
    is_draft = (earlier >= 0) & (earlier < values.shape[1]) & (record[:, 2:3] >= 0)
    marks = marks.scatter_add(1, earlier.where(is_draft, 0), is_draft.int() * at.SAMPLED)
    repetition, frequency, presence = record[:, 9:].view(torch.float32)[:, :, None].unbind(1)
    bias, times = bias.view(torch.float32), marks // at.SAMPLED
    taken = frequency * times + presence * (times > 0)
    subtracts_first = record[:, 3:4] & at.SUBTRACTS_FIRST != 0
    values = values + bias.where(~subtracts_first, -taken)
    repeated = torch.where(values > 0, values / repetition, values * repetition)
    values = repeated.where((marks & at.IN_PROMPT != 0) | (times > 0), values)
    values = values + bias.where(subtracts_first, -taken)
    is_early = (positions + 1 < record[:, 5])[:, None]
    return values.masked_fill((marks & at.STOPS != 0) & is_early, -torch.inf), marks


def _sources(choices: Choices, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A head may change its input in place, so a state is foreign only if it is another's."""
    hidden, picked, twin = choices.hidden, choices.picked, torch.full_like(source, -1)
    if hidden.stride()[1:] == picked.stride()[1:] == (1,) and hidden.stride(0) >= at.COMPARED:
        hidden, picked = (each.view(torch.int16)[:, : at.COMPARED] for each in (hidden, picked))
        differs = (picked != hidden[source]).any(1)
        if not differs.is_cpu or differs.any():
            is_same = (picked[:, None] == hidden).all(2) & differs[:, None]
            twin = torch.arange(len(hidden), device=twin.device).where(is_same, -1).amax(1)
    is_other = choices.indices != source
    return is_other | (twin >= 0), choices.indices.where(is_other, twin)


def _follow(
    job: Job,
    kept: Kept,
    inputs: Inputs,
    sampled: torch.Tensor,
    counts: torch.Tensor,
    source: torch.Tensor,
    found: Found,
) -> None:
    """A row is fed the token that was last sampled for it. `source` is that of its first line.

    Rows without a seat use the spare one, in which no key is ever kept."""
    assert inputs.ids is not None
    key, seats, begin = job.records[:, 0].long() * at.SERIAL, job.records[:, 1].long(), job.edges
    last, position = kept.last[seats], inputs.positions[begin[:-1]]
    is_other = (last[:, 0] == key + position) & (last[:, 1] != inputs.ids[begin[:-1]])
    bad, wanted = found[at.FED]
    found[at.FED] = bad.index_put((begin[:-1],), bad[begin[:-1]] | is_other), wanted
    token = sampled.gather(1, (counts - 1).clamp(min=0)[:, None])[:, 0]
    new = torch.stack([key + inputs.positions[source] + counts, token], 1)
    kept.last[seats] = new.where(((counts > 0) & (seats >= 0))[:, None], last)
