"""The host time of infersan's hooks in a step of real SGLang, on a CPU with a tiny model.

usage: scripts/engine sglang-1.0 python -m benchmarks.sglang_host

The model's own time on a CPU would drown a comparison of on and off. So the scheduler's thread
times infersan's entry points themselves, and the median over decode steps is shown.
"""

import re
import statistics
import tempfile
import time
from pathlib import Path

from lab.faults import patch
from lab.models import prompt
from lab.sglang.server import serve

_HOOKS = "infersan.instrument.sglang"
_ENTRY_POINTS = (
    *(
        f"scheduler.steps:SchedulerWatch.{name}"
        for name in ("_launch", "_begin", "_end", "_expect")
    ),
    *(f"worker.runner:RunnerWatch.{n}" for n in ("_before", "_after", "_sampled", "_record")),
    "scheduler.settlement:Settlement.settle",
    "scheduler.slots:SlotWatch._grant",
)


def install() -> None:
    spent = [0]

    def timed(call, _, args, kwargs):
        start = time.thread_time_ns()
        try:
            return call(*args, **kwargs)
        finally:
            spent[0] += time.thread_time_ns() - start

    for entry_point in _ENTRY_POINTS:
        patch(f"{_HOOKS}.{entry_point}")(timed)

    @patch("sglang.srt.managers.scheduler:Scheduler.run_batch")
    def _(call, _, args, kwargs):
        if args[0].forward_mode.is_decode():
            print(f"STEP {len(args[0].reqs)} {spent[0]}", flush=True)
        spent[0] = 0
        return call(*args, **kwargs)


def main() -> None:
    env = {"INFERSAN": "1", "LAB_FAULT": "benchmarks.sglang_host:install"}
    print("page size  batch  µs a step")
    for page in (1, 16):
        flags = f"--page-size={page}", "--max-total-tokens=65536", "--max-running-requests=256"
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(Path(folder), *flags, env=env) as server,
        ):
            for batch in (1, 64, 256):
                server.together({f"{batch}-{i}": prompt(i, 20) for i in range(batch)}, 80)
                times = re.findall(rf"STEP {batch} (\d+)", server.log.read_text())
                print(f"{page:9}  {batch:5}  {statistics.median(map(int, times)) / 1e3:9.0f}")


if __name__ == "__main__":
    main()
