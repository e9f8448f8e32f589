"""Records and traces for the tests of the recorder and of what reads it."""

from pathlib import Path

import msgspec

from infersan.records import Record, Step, Violation
from infersan.trace import Writer

SMALL = 1 << 20  # a budget that gives files of 64 KiB
INFO = {"role": "engine", "engine": "vllm", "engine_version": "0.35.0", "mode": "contain"}


def step(number: int, rows: int = 1) -> Step:
    return Step(0, number, number, "decode", list(range(rows)), [9] * rows, [1] * rows, 0, [], [])


def violation(id: str = "v1", **changes: object) -> Violation:
    base = Violation(
        id=id,
        revision=0,
        time=1,
        invariant="kv.written",
        severity="corruption",
        run="run",
        engine=0,
        step=7,
        requests=["low"],
        ranks=[],
        message='request "low" reads positions 128-191, which no step wrote',
        expected="",
        actual="",
    )
    return msgspec.structs.replace(base, **changes)


def start(directory: Path, run: str = "run", max_bytes: int = SMALL) -> Writer:
    return Writer(directory, run, INFO, max_bytes)


def record_run(
    directory: Path, *kept: Record, run: str = "run", counters: dict[str, int] | None = None
) -> Path:
    """Writes and closes one process's trace, and returns its file."""
    writer = start(directory, run, 64 * SMALL)
    healthy = {"steps": 10, "checks/kv.written": 10, "paths/eager": 10}
    for name, number in (healthy if counters is None else counters).items():
        writer.counts[writer.counter(name)] += number
    for number in range(10):
        writer.write(step(number))
    for record in kept:
        writer.keep(record)
    writer.close()
    return writer.path
