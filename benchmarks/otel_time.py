"""What OpenTelemetry adds to a batch-1 decode step, on the step's thread and on the export threads.

    scripts/engine vllm-0.35 python benchmarks/otel_time.py

The replica is real and no engine drives it. The sides take turns, and each figure is a minimum.
"""

import logging
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from unittest.mock import Mock

from infersan.checker import step_spans
from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.checker.telemetry import Telemetry
from infersan.dashboards.otel import config
from infersan.events import (
    Admission,
    BatchUpdate,
    CacheGroup,
    CacheLayout,
    Origin,
    PoolJournal,
    Schedule,
)
from infersan.settings import Mode, Settings
from lab.collector import collector

STEPS, ROUNDS = 1000, 300


def side(folder: Path, env: dict[str, str]) -> tuple[Callable[[], float], Telemetry | None]:
    """A function that runs `STEPS` steps and returns the microseconds of one."""
    monitor = Monitor(Settings(Mode.REPORT, folder), "run", {}, logging.getLogger("infersan"))
    layout = CacheLayout((CacheGroup("full", 2 * STEPS * ROUNDS),), 4, 0, False)
    replica = Replica(monitor, 0, layout, Mock(), relayed=True)
    wanted, _ = config.read(env)
    telemetry = wanted and Telemetry(monitor, wanted, "benchmark")
    if telemetry:
        step_spans.follow(telemetry, replica, list)

    def step(schedule: Schedule) -> None:
        replica.sampled(replica.dispatch(schedule), ["a"], [[1]], None)
        replica.ledger.retire()

    def run() -> float:
        first, before = replica.ledger.step, time.perf_counter()
        for position in range(first, first + STEPS):
            step(Schedule(["a"], [position], [None], {"a": 1}, {}, None))
        return (time.perf_counter() - before) / STEPS * 1e6

    admission = Admission("a", Origin("a", None, None), array("i", [1]), 0, ([1],))
    step(Schedule([], [], [], {"a": 1}, {}, PoolJournal([1]), BatchUpdate((), (), [admission], {})))
    return run, telemetry


def main() -> None:
    with tempfile.TemporaryDirectory() as name, collector(Path(name)) as otlp:
        on = otlp.env("http/protobuf") | {"OTEL_METRICS_EXPORTER": "none"}
        envs = {"off": {}} | {s: on | {"OTEL_TRACES_SAMPLER_ARG": s} for s in ("0", "0.01", "1")}
        sides = {share: side(Path(name, share), env) for share, env in envs.items()}
        rounds = [{share: run() for share, (run, _) in sides.items()} for _ in range(ROUNDS)]
        least = {share: min(each[share] for each in rounds) for share in sides}
        for share in list(sides)[1:]:
            print(f"sampling {share}: {least[share] - least['off']:+.2f} µs a step")

        run, telemetry = sides["1"]
        telemetry.start()
        costs = []
        for _ in range(10):
            telemetry.flush(30)
            before = time.process_time() - time.thread_time()
            run()
            telemetry.flush(30)
            costs.append(time.process_time() - time.thread_time() - before)
        print(f"export threads: {min(costs) / STEPS * 1e6:.0f} µs of CPU a span")


if __name__ == "__main__":
    main()
