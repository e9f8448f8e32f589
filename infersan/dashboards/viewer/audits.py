"""A run's audits, packed for the page."""

import math
from collections import deque
from typing import Any

import msgspec

from infersan.records import Audit
from infersan.trace.reader import Run

MOST_AUDITS = 20_000  # of mismatches, and as many of the others
_COUNTERS = "audit/", "checks/model."


def pack_audits(run: Run) -> dict[str, Any]:
    """The newest, if there are too many. Clean ones never push a mismatch out."""
    mismatches, others = deque[Audit](maxlen=MOST_AUDITS), deque[Audit](maxlen=MOST_AUDITS)
    seen = 0
    # Finding none would take a pass over the whole archive of requests.
    was_audited = any(n for name, n in run.counters.items() if name.startswith(_COUNTERS))
    for audit in run.audits() if was_audited else ():
        (mismatches if audit.outcome == "mismatched" else others).append(audit)
        seen += 1
    kept = sorted([*mismatches, *others], key=lambda audit: audit.time)
    return {"audits": [_packed(audit) for audit in kept], "auditsCut": seen - len(kept)}


def _packed(audit: Audit) -> dict[str, Any]:
    return msgspec.structs.asdict(audit) | {
        "time": audit.time // 1000,
        "errors": [(path, _short(error)) for path, error in audit.errors.items()],
        "noise": _short(audit.noise),
        "limit": _short(audit.limit),
        "modules": [(name, _short(error)) for name, error in audit.modules],
    }


def _short(number: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return float(f"{number:.4g}") if math.isfinite(number) else None
