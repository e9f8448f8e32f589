"""The host time of infersan's hooks in a decode step of real SGLang, on a CPU with a tiny model.

usage: scripts/engine sglang-1.0 python -m benchmarks.sglang_host

The model's own time on a CPU would drown a comparison of on and off. So the scheduler's thread
times each guarded call of a hook, less the sums and checks that on a GPU are kernels. A
request arrives whenever another finishes, and its prefill counts towards the next decode step.
"""

import random
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import traffic
from lab.faults import patch
from lab.models import prompt
from lab.sglang.server import serve

_GUARD, _KERNELS = "infersan.instrument.hooks:Guard", "infersan.instrument.kernels"
_LEFT_OUT = (
    "step_check_reference:Reference.launch",
    "checksums:BlockChecksums.start",
    "weight_sums:Batch.__init__",
)
_WARM_UP = 10  # steps


class Clock:
    """Of the main thread. It runs in hooks, and stands still in what they leave to a device."""

    def __init__(self) -> None:
        self.spent, self._since, self._runs = 0, 0, False

    def during(self, runs, call, /, *args, **kwargs):
        if runs == self._runs or threading.current_thread() is not threading.main_thread():
            return call(*args, **kwargs)
        self._switch()
        try:
            return call(*args, **kwargs)
        finally:
            self._switch()

    def _switch(self) -> None:
        now = time.thread_time_ns()
        self.spent += (now - self._since) * self._runs
        self._since, self._runs = now, not self._runs


def install() -> None:
    clock = Clock()

    def timed(observer):
        return lambda *args, **kwargs: clock.during(True, observer, *args, **kwargs)

    patch(f"{_GUARD}.__call__")(lambda call, _, args, __: clock.during(True, call, *args))
    for name in "before", "after":
        patch(f"{_GUARD}.{name}")(lambda call, _, args, kwargs: call(timed(args[0]), **kwargs))
    for name in _LEFT_OUT:
        patch(f"{_KERNELS}.{name}")(lambda call, _, a, kw: clock.during(False, call, *a, **kw))

    @patch("sglang.srt.managers.scheduler:Scheduler.run_batch")
    def _(call, _, args, kwargs):
        if args[0].forward_mode.is_decode():
            print(f"STEP {len(args[0].reqs)} {clock.spent}", flush=True)
            clock.spent = 0
        return call(*args, **kwargs)


def measure(batch: int, faults: str = "benchmarks.sglang_host:install") -> list[int]:
    """Nanoseconds from each decode step to the next, while the batch is about full."""
    env = {"INFERSAN": "1", "INFERSAN_AUDIT": "0", "LAB_FAULT": faults}
    flags = "--max-total-tokens=131072", f"--max-running-requests={batch}"
    draw, count = random.Random(0), 2 * batch + 6
    prompts = [prompt(n, draw.randrange(*traffic.PROMPTS)) for n in range(count)]
    answers = [draw.randrange(*traffic.ANSWERS) for _ in prompts]
    sampling = [{"max_new_tokens": n, "temperature": 0.7, "ignore_eos": True} for n in answers]
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder), *flags, env=env) as server:
        server.call("/generate", {"input_ids": prompts, "sampling_params": sampling}, 900)
        report, steps = server.report(), re.findall(r"STEP (\d+) (\d+)", server.log.read_text())
    assert not (report["violations"] or report["errors"]), report
    return [int(spent) for rows, spent in steps if int(rows) >= 0.9 * batch][_WARM_UP:]


def main() -> None:
    print("batch  steps  µs a step")
    for batch in (1, 16, 128, 256):
        times = measure(batch)
        print(f"{batch:5}  {len(times):5}  {statistics.mean(times) / 1e3:9.0f}", flush=True)


if __name__ == "__main__":
    main()
