"""The checker's processor time and memory over a long run in which requests come and go.

    scripts/engine vllm-0.36 python benchmarks/checker.py

vLLM's scheduler runs over a stand-in for the workers, so the checker gets no worker's events.
Memory leaves out the ring, which the two processes share. Exits with 1 if the memory of the checker
or what infersan adds to the engine's, grows in the second half of the run.
"""

import argparse
import collections
import itertools
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.sides import sides
from benchmarks.workloads import churn
from infersan.trace.reader import read
from lab.standin import Setup

_SAMPLES = 10
_IDLE_SECONDS = 10
_TOLERANCE_MIB = 2  # allocators take memory from the system a mebibyte at a time


def _slices(steps: int, batch: int) -> Iterator[None]:
    work = churn(Setup(blocks=20_000, max_sequences=batch), batch)
    while True:
        collections.deque(itertools.islice(work, steps), maxlen=0)
        yield


def _resident(pid: int | None) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()

    stride, memories, used = options.steps // _SAMPLES, [], 0.0
    print("| Steps | Checker, µs a step | Checker, MiB | Added to the engine, MiB |")
    print("|--:|--:|--:|--:|", flush=True)
    with sides(partial(_slices, stride, options.batch), "report") as (off, on):
        for sample in range(1, _SAMPLES + 1):
            off.advance(), on.advance()
            checker = psutil.Process(int(read(on.folder)[0].processes[0].info["checker"]))
            before, used = used, sum(checker.cpu_times()[:2])
            added = _resident(on.process.pid) - _resident(off.process.pid)
            memories.append((_resident(checker.pid), added))
            cells = f"{1e6 * (used - before) / stride:.0f} | {memories[-1][0]:.1f} | {added:.1f}"
            print(f"| {sample * stride:,} | {cells} |", flush=True)
        time.sleep(_IDLE_SECONDS)
        print(f"\nIdle: {(sum(checker.cpu_times()[:2]) - used) / _IDLE_SECONDS:.1%} of a core")
    halfway = memories[_SAMPLES // 2 - 1]
    return int(any(a - b > _TOLERANCE_MIB for a, b in zip(memories[-1], halfway, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
