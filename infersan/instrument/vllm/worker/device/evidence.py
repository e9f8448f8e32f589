"""Turns what a step's check wrote down into events."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from infersan.events.device import (
    Addressing,
    Dangling,
    Entry,
    Foreign,
    Look,
    Sighting,
    Write,
)
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.values.logits import Breaches, Planes, row_of
from infersan.instrument.vllm.worker.device.expectations import Expected

_NULL_BLOCK = 0


def of_dummies(writes: list[Write], step: int, shape: at.Shape) -> list[Sighting]:
    look = Look(step, [], False)
    return [Addressing(look, {}, {}, {}, writes, shape.longest, _NULL_BLOCK)] if writes else []


def of_tokens(
    expected: Expected, chosen: list[int], edges: Sequence[int], output: Any
) -> tuple[int, Breaches]:
    """Follows the tokens that the device saw sampled to the step's output, if this rank has one,
    and holds them to their limits. Returns how many the device has judged in full."""
    breaches: Breaches = {}
    judged = len(chosen) - chosen.count(-1)
    if sent := getattr(output, "sampled_token_ids", None):
        own = chosen if judged == len(chosen) else [token for token in chosen if token != -1]
        if [*chain.from_iterable(sent)] != own or output.req_ids != expected.requests:
            by_request = dict(zip(output.req_ids, sent, strict=False))
            for row, request in enumerate(expected.requests):
                tokens = by_request.get(request)
                if tokens and tokens != chosen[edges[row] : edges[row + 1]][: len(tokens)]:
                    breaches[row] = "altered", 0
    if expected.special or expected.uncounted:
        edges = np.asarray(edges).tolist()
    for row in expected.uncounted:
        own = chosen[edges[row] : edges[row + 1]]
        judged -= len(own) - own.count(-1)
    for row in expected.special:
        limits = expected.running[row].rules.limits
        for token in chosen[edges[row] : edges[row + 1]]:
            if limits and token != -1 and (breach := limits.admit(token)):
                breaches.setdefault(row, (breach, 0))
    return judged, breaches


def of_writes(found: Planes, look: Look, shape: at.Shape) -> list[Sighting]:
    wanted, made = found[at.WANTED], list[Sighting]()
    positions = {token: (wanted[token], seen) for token, seen in found[at.POSITION].items()}
    writes = [
        Write(group.number, group.size, token, wanted.get(token), slot)
        for lane, group in enumerate(shape.groups)
        for token, slot in found[at.SLOT + 2 * lane].items()
    ]
    if positions or writes or found[at.LENGTH] or found[at.END]:
        extents = positions, found[at.LENGTH], found[at.END]
        made.append(Addressing(look, *extents, writes, shape.longest, _NULL_BLOCK))
    return made


def of_reads(found: Planes, look: Look, shape: at.Shape, line_edges: Any) -> list[Sighting]:
    entries = [
        Entry(group.number, group.split, row, both // at.SERIAL, both % at.SERIAL - at.SERIAL // 2)
        for lane, group in enumerate(shape.groups)
        for row, both in found[at.SLOT + 2 * lane + 1].items()
    ]
    # The model's own copy of a length is `Addressing`'s.
    lengths = {r: n for r, n in found[at.READ_LENGTH].items() if r not in found[at.LENGTH]}
    sources = {row_of(line, line_edges): token for line, token in found[at.SOURCE].items()}
    parts = found[at.FED], entries, lengths, sources
    return [Foreign(look, *parts)] if any(parts) else []


def of_indices(found: Planes, look: Look, selection: at.Selection | None) -> list[Sighting]:
    indices = {t: (found[at.INDEXED_AT][t], index) for t, index in found[at.INDEX].items()}
    return [Dangling(look, indices, selection.ratio)] if indices and selection else []
