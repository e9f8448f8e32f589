"""Lines up the ranks' calls in a group by sequence number, and marks where they part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from infersan.dashboards.viewer.columns import Column, Table, locate, take
from infersan.dashboards.viewer.gather import Member
from infersan.events import calls

# What is known of one rank at one sequence number. `page/data.js` has the same list.
SAME, DIFFERS, MISSING, UNKNOWN = range(4)
MOST_ABSENT = 64  # lanes of a group for ranks whose traces are not here
Kind = tuple[str, str, tuple[int, ...], str, int]


@dataclass
class Alignment:
    """All its columns have one entry for each sequence number that some rank holds."""

    calls: Table  # sequence; and engine, step, stage and time by the first rank that made the call
    ranks: dict[int, Table]  # state; and kind (-1 for none), step, stage and time


def align(
    name: str,
    ranks: Sequence[int],
    members: Mapping[int, Member],
    kinds: Sequence[Kind],
    *,
    settled: bool,
) -> Alignment:
    """Unless `settled`, a rank that is behind is not held to have missed a call."""
    tables = {rank: member.calls.table() for rank, member in members.items()}
    tables = {r: take(t, np.argsort(t["sequence"], kind="stable")) for r, t in tables.items()}
    sequence = np.unique(np.concatenate([table["sequence"] for table in tables.values()]))
    fields = "step", "stage", "time"
    first = {field: np.zeros_like(sequence) for field in ("engine", *fields)}
    aligned: dict[int, Table] = {}
    hidden = {*[rank for rank in dict.fromkeys(ranks) if rank not in tables][MOST_ABSENT:]}
    for rank in reversed([rank for rank in dict.fromkeys([*ranks, *tables]) if rank not in hidden]):
        cells = aligned[rank] = {field: np.zeros_like(sequence) for field in fields}
        cells |= {"kind": np.full_like(sequence, -1), "state": np.full_like(sequence, UNKNOWN)}
        if (table := tables.get(rank)) is None:
            continue
        index, held = locate(table["sequence"], sequence)
        for field in (*fields, "kind"):
            cells[field][held] = table[field][index[held]]
        for field in fields:
            first[field][held] = cells[field][held]
        first["engine"][held] = members[rank].engine
        cells["state"][held] = SAME
        # A hole further back was overwritten, or lies inside a graph's one entry.
        if settled:
            cells["state"][sequence > table["sequence"][-1]] = MISSING
    _mark_differences([aligned[rank] for rank in tables], kinds, lockstep=name.startswith("tp:"))
    return Alignment({"sequence": sequence, **first}, dict(reversed(aligned.items())))


def _mark_differences(ranks: list[Table], kinds: Sequence[Kind], *, lockstep: bool) -> None:
    """Marks those outside the majority, or all where there is none."""
    kind, stage, step = (np.stack([rank[f] for rank in ranks]) for f in ("kind", "stage", "step"))
    # The last entry of each answers for kind -1.
    code: Column = np.array([*map(_code, kinds), -1])[kind]
    is_staged = np.array([*(op in ("sent", "sliced") for op, *_ in kinds), False])[kind]
    compared = code >= 0
    code = code + ((stage * is_staged + (step << 8) * lockstep) << 29)
    for index, rank in enumerate(ranks):
        agreeing = ((code == code[index]) & compared).sum(axis=0)
        rank["state"][compared[index] & (2 * agreeing <= compared.sum(axis=0))] = DIFFERS


def _code(kind: Kind) -> int:
    """What ranks must agree on. -1 for a graph, which its peers may have run call by call."""
    op, dtype, shape, _, _ = kind
    return calls.signature(op, shape, dtype)[0] if op in calls.OPS and op != "graph" else -1
