"""The engine core's resident memory and the trace's size over a long run with request churn.

    scripts/engine vllm-0.35 python benchmarks/memory.py

Memory leaves out mapped files: the trace is one, and has its own column.
Exits with 1 if what infersan adds, in memory or on disk, grows in the second half of the run.
"""

import argparse
import collections
import itertools
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.sides import sides
from benchmarks.workloads import churn
from lab.standin import Setup

_MIB = 1 << 20
_SAMPLES = 10
_TOLERANCE_MIB = 2  # allocators take memory from the system a mebibyte at a time


def _resident_after(steps: int, batch: int) -> Iterator[float]:
    work = churn(Setup(), batch)
    while True:
        collections.deque(itertools.islice(work, steps), maxlen=0)
        status = Path("/proc/self/status").read_text()
        yield int(status.partition("RssAnon:")[2].split()[0]) / 1024


def _on_disk(folder: Path) -> float:
    return sum(path.stat().st_blocks for path in folder.rglob("*")) * 512 / _MIB


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument(
        "--mode",
        choices=["report", "contain", "0"],
        default="report",
        help="INFERSAN on the second side; 0 shows the method's own noise",
    )
    options = parser.parse_args()

    stride = options.steps // _SAMPLES
    print("| Steps | Off, MiB | On, MiB | Added, MiB | Trace, MiB |")
    print("|--:|--:|--:|--:|--:|", flush=True)
    added, traces = [], []
    with sides(partial(_resident_after, stride, options.batch), options.mode) as (off, on):
        for sample in range(1, _SAMPLES + 1):
            without, resident = off.advance(), on.advance()
            added.append(resident - without)
            traces.append(_on_disk(on.folder))
            print(
                f"| {sample * stride:,} | {without:.1f} | {resident:.1f} | {added[-1]:.1f} "
                f"| {traces[-1]:.1f} |",
                flush=True,
            )
    growth = [series[-1] - series[_SAMPLES // 2 - 1] for series in (added, traces)]
    print(
        f"\nGrowth in the second half: {growth[0]:.1f} MiB resident, {growth[1]:.1f} MiB of trace"
    )
    return int(max(growth) > _TOLERANCE_MIB)


if __name__ == "__main__":
    sys.exit(main())
