"""The engine core's time for a step while a spoiled block stays in a hot prefix.

    scripts/engine vllm-0.36 python benchmarks/incident.py

Two engines in report mode take turns, and one of them has the fault. Answers are 1 to 32 tokens
long, and a new request replaces each that ends.
"""

import itertools
import os
import statistics
import tempfile
import time

from lab.scenarios import crowds

_TURNS = 12


def _measure(batch: int) -> str:
    pair = [crowds.Crowd(batch, 64, 32, token_budget=32768) for _ in range(2)]
    work = [crowd.turn_over() for crowd in pair]
    for steps in work:
        list(itertools.islice(steps, 4))
    crowds.stray_write(pair[1])
    times: list[list[float]] = [[], []]
    length = max(3, 2048 // batch)
    for _ in range(_TURNS):
        for steps, taken in zip(work, times, strict=True):
            began = time.thread_time()
            list(itertools.islice(steps, length))
            taken.append(1e3 * (time.thread_time() - began) / length)
    sound, spoiled = map(statistics.median, times)
    ratio = statistics.median(b / a for a, b in zip(*times, strict=True))
    return f"| {batch:,} | {sound:.1f} | {spoiled:.1f} | {ratio:.2f} |"


def main() -> None:
    print("| Batch | Sound, ms | Spoiled, ms | Ratio |\n|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(INFERSAN="report", INFERSAN_DIR=folder)
        for batch in (256, 2048):
            print(_measure(batch), flush=True)


if __name__ == "__main__":
    main()
