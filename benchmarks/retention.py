"""How much history a budget keeps at batch 256 and 200 steps a second, and what recording costs.

    python -m benchmarks.retention [--budget 1GiB] [--seconds 200] [--workers 8]

Made-up traffic goes through the real ledger, recorder and writer, on a made-up clock. A day of it
would take hours, so the time kept is worked out: the segments that the real expiry leaves in a full
folder, over the rate at which this traffic filled segments. What the rings hold comes on top.
"""

import argparse
import random
import statistics
import tempfile
import time
from array import array
from collections import deque
from pathlib import Path

import msgspec

from infersan import settings
from infersan.checker.steps import StepRecorder
from infersan.events import Admission, BatchUpdate, CacheGroup, CacheLayout, Origin, Schedule
from infersan.invariants.shadow.ledger import Ledger
from infersan.records import Forward, Request, Step
from infersan.trace import Writer, archive, retention
from infersan.trace.format import REQUESTS, STEPS
from infersan.trace.reader import read

BATCH, RATE, BLOCK, BLOCKS = 256, 200, 16, 60_000


def schedules(rng: random.Random, digits: int):
    """Prompts of 50 to 1,000 tokens and answers of 100 to 900, on a pool in no order."""
    free = deque(rng.sample(range(1, BLOCKS), BLOCKS - 1))
    rows: dict[str, list] = {}  # each request's next position, its last, and its blocks
    while True:
        finished = [name for name, row in rows.items() if row[0] >= row[1]]
        for name in finished:
            free.extend(rows.pop(name)[2])
        running, starts, appended = [*rows], [row[0] for row in rows.values()], []
        for row in rows.values():
            appended.append(None if row[0] % BLOCK else ([free.popleft()],))
            row[2] += appended[-1][0] if appended[-1] else ()
            row[0] += 1
        counts, admissions = dict.fromkeys(rows, 1), []
        while len(rows) < BATCH:
            name = f"chatcmpl-{rng.getrandbits(4 * digits):0{digits}x}"
            counts[name] = length = rng.randrange(50, 1000)
            table = [free.popleft() for _ in range(-(-length // BLOCK))]
            rows[name] = [length, length + rng.randrange(100, 900), [*table]]
            tokens = array("i", bytes(4 * length))
            settings = {"temperature": rng.choice([0.0, 0.7, 1.0]), "max_tokens": 4096.0 - length}
            origin = Origin(name, None, None, arrived=time.time_ns(), settings=settings)
            admissions.append(Admission(name, origin, tokens, 0, (table,)))
        update = BatchUpdate(finished, (), admissions, {}) if admissions else None
        yield Schedule(running, starts, appended, counts, {}, None, update)


def serve(core: Writer, worker: Writer, seconds: int, digits: int) -> list[float]:
    """Returns the CPU seconds that recording each step took."""
    rng, now, costs = random.Random(0), time.time_ns(), []
    ledger = Ledger(CacheLayout((CacheGroup("full", BLOCK),), BLOCKS, 0, False))
    recorder, sampled = StepRecorder(core, 0, ledger), [[1]] * BATCH
    for _, schedule in zip(range(seconds * RATE), schedules(rng, digits), strict=False):
        step, update = ledger.dispatch(schedule), schedule.batch_update
        now += rng.randrange(4_000_000, 6_000_000)
        recorder.ended(dict.fromkeys(update.finished if update else (), 0))
        began = time.thread_time()
        recorder.record(step, now, update.finished if update else ())
        costs.append(time.thread_time() - began)
        ledger.commit(step, step.rows.requests, sampled)
        ledger.retire()
        tokens, path = sum(step.counts), "piecewise" if update else "full"
        sizes = BATCH, tokens, BATCH, -(-tokens // 16) * 16
        worker.write(Forward(0, step.step, now + rng.randrange(10**6), 0, "live", path, *sizes))
    return costs


def pace(trace: Path, kind: str, record: type, field: str) -> float:
    """Bytes of archive for each second of traffic."""
    if not (chunks := list(archive.chunks(trace, kind))):
        raise SystemExit(f"no {kind} were archived: give more --seconds")
    tag, at = record.__struct_config__.tag, record.__struct_fields__.index(field) + 1
    ends = [msgspec.msgpack.decode(each) for c in (chunks[0], chunks[-1]) for each in c.records()]
    times = [fields[at] for fields in ends if fields[0] == tag]
    return sum(len(chunk.packed) for chunk in chunks) / ((times[-1] - times[0]) / 1e9)


def room(trace: Path, budget: int) -> dict[str, float]:
    """Bytes of each kind that a full folder keeps. Expiry counts empty segments as full ones."""
    folder = trace.parents[1]
    size = retention.create_segment(folder, budget, Path(f"{trace}.{STEPS}-99999998"))
    made = [
        Path(f"{trace}.{kind}-{10**7 + number}")
        for number in range(budget // size)
        for kind in (STEPS, REQUESTS)
    ]
    for path in made:
        path.touch()
    retention.create_segment(folder, budget, Path(f"{trace}.{STEPS}-99999999"))
    # On average, a segment ends half a chunk short.
    return {k: len(archive.segments(trace, k)) * (size - 16_000) for k in (STEPS, REQUESTS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", nargs="+", default=["1GiB"], help="as in INFERSAN_MAX_DISK")
    parser.add_argument("--seconds", type=int, default=200, help="of traffic")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--digits", type=int, default=16, help="random hex digits in an id")
    parser.add_argument("--keep", type=Path, help="leave the scheduler's trace in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        core = Writer(options.keep or scratch / "core", "run", {"role": "engine core"}, 1 << 30)
        # A full-size ring holds over 20 minutes of a worker, so it would archive nothing here.
        worker = Writer(scratch / "worker", "run", {"role": "worker"}, 16 << 20)
        costs = sorted(serve(core, worker, options.seconds, options.digits))
        print(
            f"recording a step: mean {statistics.mean(costs) * 1e6:.0f} µs, "
            f"99th percentile {costs[len(costs) * 99 // 100] * 1e6:.0f} µs, "
            f"at most {costs[-1] * 1e3:.1f} ms"
        )
        (process,) = read(core.path)[0].processes
        steps = sum(
            len(getattr(r, "times", [0])) for r in process.records() if hasattr(r, "starts")
        )
        requests = sum(1 for _ in process.requests())
        print(f"read back: {steps:,} of {len(costs):,} steps, {requests:,} requests")
        scheduler = pace(core.path, STEPS, Step, "time")
        forwards = pace(worker.path, STEPS, Forward, "time")
        summaries = pace(core.path, REQUESTS, Request, "last_time")
        print(
            f"archived: {scheduler / RATE:.0f} B a step, {forwards / RATE:.0f} B more a worker, "
            f"{summaries * options.seconds / requests:.0f} B a request"
        )
        for text in options.budget:
            budget = settings.read({"INFERSAN": "1", "INFERSAN_MAX_DISK": text}).max_bytes
            writers = [
                Writer(scratch / text, "run", {}, budget) for _ in range(options.workers + 1)
            ]
            kept = room(writers[0].path, budget)
            minutes = kept[STEPS] / (scheduler + options.workers * forwards) / 60
            hours = kept[REQUESTS] / summaries / 3600
            print(f"{text}: {minutes:,.0f} minutes of steps, {hours:,.1f} hours of summaries")


if __name__ == "__main__":
    main()
