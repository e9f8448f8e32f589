"""Host time of the device rules in a steady decode step, with the CUDA launch itself left out.

scripts/engine vllm-0.35 python benchmarks/device_host.py
"""

import statistics
import time
from functools import partial

import torch

from infersan.instrument.kernels import step_check_layout
from infersan.instrument.kernels.step_check_kernel import Kernel
from infersan.instrument.vllm.worker import steps as worker
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.scenarios.defects import prompt
from lab.trial import trial

REPEATS = 200


def measure(rows: int, context: int) -> float:
    llm = driver.start(models.tiny("llama"), max_num_seqs=64, max_num_batched_tokens=2048)
    driver.run(llm, [Job(str(n), prompt(n, context), 4) for n in range(rows)])
    (watch,) = (each._device for each in worker._watches)
    steps, look = [], watch._look

    def keep(logits: torch.Tensor) -> None:
        steps.append((watch._books._orders, watch._batches.seen, logits, {**watch._books._stays}))
        look(logits)

    watch._look = keep
    driver.run(llm, [Job(f"again-{n}", prompt(n, context), 4) for n in range(rows)])
    orders, seen, logits, watch._books._stays = steps[-2]

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(REPEATS):
            watch.begin(None, orders)
            watch._batches.seen = seen
            watch._guard(look, logits)
            watch.end()()
        return (time.perf_counter() - start) / REPEATS * 1e6

    batch()  # which leaves a receipt on every page, and with one ticket those stay valid
    step_check_layout._NEXT_TICKET = 0
    watch._screen = kernel = Kernel(watch._shape)
    kernel._direct = (lambda *_: None), int, 0, None, None
    return statistics.median(batch() for _ in range(50))


if __name__ == "__main__":
    for rows, context in ((1, 20), (1, 460), (64, 20)):
        micros = trial(partial(measure, rows, context), "1").value
        print(f"batch {rows}, context {context}: {micros:.1f} us a step")
