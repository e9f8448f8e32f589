"""What the marks of collectives add to CUDA graphs: python -m benchmarks.gpu_marks

A link of the chain is two matrix products of a decode step, and then a kernel that stands in for an
all-reduce. Its mark is the real one.
"""

import statistics
import time
from types import SimpleNamespace

import torch

from infersan.events import calls
from infersan.events.collectives import Group
from infersan.instrument.collectives.marks import Marks
from infersan.instrument.torch import graphs
from infersan.trace import journal

LINKS, WIDTH, ROUNDS = 64, 4096, 101
LAYOUTS = {"one full graph": LINKS, "piecewise graphs": 2}  # links in a graph


def main() -> None:
    kept = journal.Journal(memoryview(bytearray(2 * journal.SMALLEST)))
    row = torch.randn(1, WIDTH, device="cuda", dtype=torch.bfloat16)
    weights = torch.randn(16, WIDTH, WIDTH, device="cuda", dtype=row.dtype) / WIDTH**0.5
    marks, signature = Marks(0, print, in_graphs=True), calls.signature("all_reduce")
    marks.follow(lane := kept.lane("w", 0, Group("tp", (0, 1)), lockstep=False))
    graphs.follow(SimpleNamespace(context=kept.context), marks.branch)

    def capture(links: range, *, is_marked: bool) -> torch.cuda.CUDAGraph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for link in links:
                result = row @ weights[2 * link % 16] @ weights[(2 * link + 1) % 16]
                if is_marked:
                    lane.record(signature)
                result += 1
        return graph

    row @ weights[0]  # cuBLAS must not start inside a capture
    for name, size in LAYOUTS.items():
        pieces = [range(first, first + size) for first in range(0, LINKS, size)]
        sides = [[capture(piece, is_marked=on) for piece in pieces] for on in (False, True)]
        rounds = [[timed(side) for side in sides] for _ in range(ROUNDS)]
        assert not marks.read().behind, "the device has left out a mark"
        for what, index in ("device", 0), ("host", 1):
            off, on = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
            print(f"{name}, {what}: {off:.0f} µs, and {on - off:+.0f} µs with {LINKS} marks")


def timed(step: list[torch.cuda.CUDAGraph]) -> tuple[float, float]:
    """Microseconds of the device and of the host, for a step that is queued behind another."""
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for graph in step:
        graph.replay()
    first.record()
    began = time.perf_counter()
    for graph in step:
        graph.replay()
    launched = time.perf_counter() - began
    last.record()
    last.synchronize()
    return 1e3 * first.elapsed_time(last), 1e6 * launched


if __name__ == "__main__":
    main()
