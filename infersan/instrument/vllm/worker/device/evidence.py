"""Turns what a step's check wrote down into events."""

from bisect import bisect_right
from typing import Any

from infersan.events.device import Addressing, Dangling, Look, NonFinite, Sighting, Write
from infersan.instrument.kernels import step_check_layout as at

_NULL_BLOCK = 0


def of_dummies(writes: list[Write], step: int, shape: at.Shape) -> list[Sighting]:
    look = Look(step, [], False)
    return [Addressing(look, {}, {}, {}, writes, shape.longest, _NULL_BLOCK)] if writes else []


def events(
    found: list[dict[int, int]], look: Look, shape: at.Shape, logit_edges: Any, ratio: int
) -> list[Sighting]:
    """`logit_edges` is None for one row of logits a request, and empty if the host cannot tell."""
    wanted, made = found[at.WANTED], list[Sighting]()
    positions = {token: (wanted[token], seen) for token, seen in found[at.POSITION].items()}
    writes = [
        Write(group, size, token, wanted.get(token), slot)
        for lane, (group, size) in enumerate(shape.groups)
        for token, slot in found[at.SLOT + lane].items()
    ]
    if positions or writes or found[at.LENGTH] or found[at.END]:
        extents = positions, found[at.LENGTH], found[at.END]
        made.append(Addressing(look, *extents, writes, shape.longest, _NULL_BLOCK))
    if rows := [*found[at.LOGIT]]:
        if logit_edges is not None:
            owners = {bisect_right(logit_edges, row) - 1 for row in rows}
            rows = sorted(owners) if len(logit_edges) else [*range(len(look.rows))]
        made.append(NonFinite(look, rows, logit_edges is None or len(logit_edges) > 0))
    if indices := {t: (found[at.INDEXED_AT][t], index) for t, index in found[at.INDEX].items()}:
        made.append(Dangling(look, indices, ratio))
    return made
