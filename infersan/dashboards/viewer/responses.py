"""The affected responses, packed for the page. `page/responses.js` is the other end."""

from collections.abc import Sequence
from typing import Any

from infersan.dashboards.viewer.columns import Numbering
from infersan.trace.affected import affected
from infersan.trace.reader import Run

MOST_RESPONSES = 200_000
_SHARED = "run", "incident", "violation", "rule", "role", "action"


def pack_responses(runs: Sequence[Run]) -> dict[str, Any]:
    """The newest, if there are too many."""
    listing = affected(runs)
    kinds: Numbering[tuple[str, ...]] = Numbering()
    rows = [
        (
            *(each.id, each.time // 1000, kinds[tuple(getattr(each, name) for name in _SHARED)]),
            *(each.position, each.tokens_escaped, each.tokens_escaped_so_far),
            # Nearly always the response's id and a suffix.
            [
                name.removeprefix(each.id) if name.startswith(each.id) else [name]
                for name in each.requests
            ],
        )
        for each in listing.responses[-MOST_RESPONSES:]
    ]
    return {
        "rows": rows,
        "kinds": [dict(zip(_SHARED, kind, strict=True)) for kind in kinds],
        # A response has a row for each incident and role.
        "total": len({each.id for each in listing.responses}),
        "cut": len({each.id for each in listing.responses[:-MOST_RESPONSES]}),
        "lost": listing.lost,
        "sampled": listing.sampled,
        "doubts": listing.doubts,
    }
