"""The counters that audits leave in a trace, and what follows from them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from infersan.trace.counters import family

COMPARED = "audit/"  # by the outcome: clean, inconclusive or mismatched
DROPPED = "audit/dropped/"  # by the reason
TOKENS = "audit/tokens/"  # by path
ERROR = "audit/error/"  # by path: each request's median error times its tokens, in parts of WHOLE
WORST = "audit/worst"  # set: the highest score of a window over its limit, in parts of WHOLE
REFERENCE = "audit/reference"  # set: the last error over the reference's yardstick, likewise
BUSY = "audit/busy-microseconds"  # taken from an engine that had other work
WHOLE = 10**9
_LOG_OF_20 = 2.996


def summary(counters: Counter[str], own: Sequence[Mapping[str, int]] = ()) -> dict[str, Any]:
    """`own` has each process's counters, for those that cannot be summed."""

    def highest(name: str) -> float:
        return max((each.get(name, 0) for each in own), default=0) / WHOLE

    outcomes = "clean", "inconclusive", "mismatched"
    clean, doubtful, bad = (counters[COMPARED + outcome] for outcome in outcomes)
    tokens, compared = family(counters, TOKENS), clean + doubtful + bad
    return {
        "clean": clean,
        "inconclusive": doubtful,
        "mismatched": bad,
        "inconclusive_share": doubtful / compared if compared else None,
        # With 95% confidence: had more requests been wrong, one of the sample would have been.
        "rules_out": min(1.0, _LOG_OF_20 / clean) if clean and not bad else None,
        "tokens": tokens,
        "drift": {path: counters[ERROR + path] / WHOLE / n for path, n in tokens.items() if n},
        "worst_score": highest(WORST),
        "reference_ratio": highest(REFERENCE) or None,
        "dropped": family(counters, DROPPED),
        "busy_seconds": counters[BUSY] / 1e6,
    }
