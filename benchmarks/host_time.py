"""The engine core's host time per step, with infersan on against off.

    scripts/engine vllm-0.36 python benchmarks/host_time.py [CASE...]

The sides take turns, a slice each, so that drift and noisy neighbours affect both alike. A ratio is
the median over those pairs, with its 95% interval. Exits with 1 if a median is over its limit.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.sides import sides
from benchmarks.workloads import Slice, admit, decode
from lab.standin import Group, Setup

_SERVING = Setup(blocks=50_000, max_length=65_536)
_SLIDING = replace(_SERVING, groups=(Group("full"), Group("sliding", span=128)))
_SMALL_POOL = replace(_SERVING, blocks=2_000, max_length=4096)
_LARGE_POOL = replace(_SERVING, blocks=500_000, max_length=4096)
_WARM_UP_SLICES = 8  # enough admissions to fill the pool, after which each one evicts


class Case(NamedTuple):
    title: str
    workload: Callable[[], Iterator[Slice]]
    limit: float | None = None


CASES = {
    "decode-1": Case("Decode, batch 1", partial(decode, _SERVING, 1, 256), 1.08),
    "decode-64": Case("Decode, batch 64", partial(decode, _SERVING, 64, 256), 1.04),
    "decode-256": Case("Decode, batch 256", partial(decode, _SERVING, 256, 256), 1.04),
    "admit": Case("Admit 64 prompts of 2048 tokens", partial(admit, _SERVING, 64, 2048, 0), 1.08),
    "admit-shared": Case(
        "The same, 1536 tokens shared", partial(admit, _SERVING, 64, 2048, 1536), 1.08
    ),
    "context-256": Case("Decode, batch 8, context 256", partial(decode, _SERVING, 8, 256)),
    "context-32k": Case("Decode, batch 8, context 32k", partial(decode, _SERVING, 8, 32_768)),
    "pool-2k": Case("Decode, batch 8, 2k blocks", partial(decode, _SMALL_POOL, 8, 256)),
    "pool-500k": Case("Decode, batch 8, 500k blocks", partial(decode, _LARGE_POOL, 8, 256)),
    "speculation": Case(
        "Decode, batch 64, 3 drafts", partial(decode, replace(_SERVING, drafts=3), 64, 256)
    ),
    "sliding": Case("Decode, batch 64, full + sliding window", partial(decode, _SLIDING, 64, 256)),
}


def measure(
    case: Case, mode: str, clock: str, rounds: int, pairs: int
) -> list[tuple[float, float]]:
    """Microseconds a step, (off, on), for each pair of slices."""
    times = []
    # Fresh processes each round: one's memory layout alone can be worth a percent or two.
    for _ in range(rounds):
        with sides(case.workload, mode) as (off, on):
            for index in range(-_WARM_UP_SLICES, pairs):
                order = (off, on) if index % 2 else (on, off)
                slices = {side: getattr(side.advance(), clock) for side in order}
                if index >= 0:
                    times.append((slices[off], slices[on]))
    return times


def median_interval(values: list[float]) -> tuple[float, float]:
    """The order statistics that enclose the median 95% of the time, for independent values."""
    ranked = sorted(values)
    outside = max(0, math.floor(len(ranked) / 2 - 0.98 * math.sqrt(len(ranked))) - 1)
    return ranked[outside], ranked[-1 - outside]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5, help="pairs of processes for each case")
    parser.add_argument("--pairs", type=int, default=100, help="pairs of slices in each round")
    parser.add_argument(
        "--mode",
        choices=["report", "contain", "0"],
        default="report",
        help="INFERSAN on the second side; 0 shows the method's own noise",
    )
    parser.add_argument(
        "--clock",
        choices=Slice._fields,
        default="wall",
        help="cpu is steadier on a busy machine, but does not see blocking",
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")

    print("| Case | Off, µs/step | On, µs/step | Added, µs | Ratio | 95% interval | Limit |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    failed = False
    for name in options.cases or CASES:
        case = CASES[name]
        times = measure(case, options.mode, options.clock, options.rounds, options.pairs)
        off, on = (statistics.median(side) for side in zip(*times, strict=True))
        added = statistics.median(on - off for off, on in times)
        ratios = [on / off for off, on in times]
        ratio, (low, high) = statistics.median(ratios), median_interval(ratios)
        over = case.limit is not None and ratio > case.limit
        limit = f"{case.limit:.2f}{' (over)' if over else ''}" if case.limit else ""
        print(
            f"| {case.title} | {off:.0f} | {on:.0f} | {added:.1f} | {ratio:.3f} "
            f"| {low:.3f} to {high:.3f} | {limit} |",
            flush=True,
        )
        failed |= over
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
