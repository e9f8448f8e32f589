"""Turns what a step's check wrote down of the logits and the choices into events."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from infersan.events import Tokens
from infersan.events.device import Breach, Disallowed, Look, NonFinite, Sighting
from infersan.instrument.kernels import step_check_layout as at

Planes = list[dict[int, int]]
Breaches = dict[int, tuple[Breach, int]]  # by row
_BREACHES: dict[int, Breach] = {
    at.NO_TOKEN: "no token",
    at.MASKED: "masked",
    at.TOP_K: "top-k",
    at.TOP_P: "top-p",
    at.MIN_P: "min-p",
    at.NO_DRAFT: "no draft",
}
_LEAST_VARIETY = 4


def of_logits(
    found: Planes,
    look: Look,
    prompts: Sequence[Tokens | None],
    line_edges: Any,
    *,
    may_be_flat: bool,
) -> list[Sighting]:
    """`line_edges` is None for one line of logits a request, and empty if the host cannot tell."""
    made, by_row = list[Sighting](), line_edges is None or len(line_edges) > 0
    for flaw in (at.NOT_FINITE,) if may_be_flat else (at.NOT_FINITE, at.FLAT):
        if not (lines := [line for line, its in found[at.LOGIT].items() if its == flaw]):
            continue
        rows = sorted({row_of(n, line_edges) for n in lines} if by_row else range(len(look.rows)))
        if flaw == at.FLAT:
            varied = [row for row in rows if _is_varied(prompts[row])]
            rows = varied if by_row or varied == rows else []
        if rows:
            made.append(NonFinite(look, rows, by_row, flaw == at.FLAT))
    return made


def of_choices(found: Planes, on_host: Breaches, look: Look, line_edges: Any) -> list[Sighting]:
    seen = {
        row_of(line, line_edges): (_BREACHES[both // at.SERIAL], both % at.SERIAL)
        for line, both in reversed(found[at.CHOICE].items())
    }
    return [Disallowed(look, seen | on_host)] if seen or on_host else []


def row_of(line: int, line_edges: Any) -> int:
    return line if line_edges is None else bisect_right(line_edges, line) - 1


def _is_varied(prompt: Tokens | None) -> bool:
    """A sound model gives equal logits for input that is all zeros, as a padding token's embedding
    or a client's own may be."""
    return prompt is not None and len({*prompt[-1024:]}) >= _LEAST_VARIETY
