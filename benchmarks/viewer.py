"""How long a large trace takes to write as a viewer, and to open in headless Chromium.

The records are generated, and go through the real trace writer. Needs playwright and Chromium.
"""

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from infersan.events import calls
from infersan.events.channel import JOURNAL_BYTES
from infersan.events.collectives import Group
from infersan.records import Admitted, Decodes, Forward, Step, Violation
from infersan.trace import Writer, journal

BATCH, PERIOD, PROMPT, CALLS = 60, 16, 300, 65  # a request is replaced every PERIOD steps
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
HELD = """[trace.engines[0].steps, ...trace.runs[0].workers.map((worker) => worker.forwards)]
    .map((table) => table.x.length)"""


def record(folder: Path, steps: int, ranks: int) -> None:
    rng, now = random.Random(0), time.time_ns()
    times = [now := now + rng.randrange(8_000_000, 12_000_000) for _ in range(steps + 1)]

    def writer(role: str) -> Writer:
        return Writer(folder, "benchmark", {"role": role, "host": "node-a"}, 1 << 32)

    core, positions, sizes = writer("engine core"), {}, {}
    for serial, step in enumerate(range(1, steps + 1, PERIOD), 1):
        released = [min(positions)] if len(positions) == BATCH else []
        positions = {s: at for s, at in positions.items() if s not in released} | {serial: 0}
        counts = [1] * (len(positions) - 1) + [rng.randrange(32, PROMPT)]
        rows, blocks = list(positions), [(serial, (rng.sample(range(8192), 10),))]
        core.write(
            Admitted(0, step, serial, f"chatcmpl-{rng.getrandbits(128):032x}", counts[-1], 0)
        )
        starts = list(positions.values())
        core.write(Step(0, step, times[step], "mixed", rows, starts, counts, 0, blocks, released))
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
        core.write(Decodes(0, step + 1, times[step + 1 : step + PERIOD], rows, starts, []))
        positions = {s: start + PERIOD - 1 for s, start in zip(rows, starts, strict=True)}
        sizes |= dict.fromkeys(range(step, step + PERIOD), (len(rows), len(rows)))
        sizes[step] = len(rows), sum(counts)
    core.counts[core.counter("steps")] = steps
    where = "kv.written", "corruption", "benchmark", 0, steps // 2, [], []
    core.keep(Violation("v", 0, times[steps // 2], *where, "a generated violation", "", ""))
    core.close()

    group = Group("tp:0", tuple(range(ranks)))
    for rank in range(ranks):
        worker = writer("worker")
        memory = memoryview(bytearray(JOURNAL_BYTES))
        own = journal.Journal(memory)
        lane = own.lane("world", rank, group, lockstep=True)
        for step in range(1, steps + 1):
            (rows, tokens), at = sizes[step], times[step] + rng.randrange(900_000)
            path, padded = "full" if rows == tokens else "piecewise", -(-tokens // 16) * 16
            worker.write(Forward(0, step, at, rank, "live", path, rows, tokens, rows, padded))
            if step > steps - 100:  # enough to fill the journal, which keeps only the last calls
                own.context.set(step, tokens, 0, "decode")
                for _ in range(CALLS):
                    lane.record(calls.signature("all_reduce", (padded, 4096), "bfloat16"))
        worker.copy_journal(journal.contents(memory))
        worker.close()


def browse(file: Path, steps: int, ranks: int) -> dict[str, float]:
    """In a new browser. Each time ends when the next frame has been painted."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})

        def search() -> None:
            page.evaluate("go(['search', allStays()[1000 % allStays().length].request.slice(9)])")

        def load() -> None:
            page.goto(file.as_uri())
            page.wait_for_selector("body[data-state=ready]")

        actions = {
            "open": load,
            "zoom out to all steps": lambda: page.evaluate("$('fit').click()"),
            "search for a request": search,
        }
        seconds = {}
        for name, action in actions.items():
            began = time.perf_counter()
            action()
            page.evaluate(PAINTED)
            seconds[name] = time.perf_counter() - began
        held = page.evaluate(HELD)
        if held != [steps] * (ranks + 1):
            raise SystemExit(f"the rings did not hold every step: {held}")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="copy the page here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        traces, file = Path(folder, "traces"), Path(folder, "view.html")
        record(traces, options.steps, options.ranks)
        size = sum(path.stat().st_size for path in traces.rglob("*.infersan"))
        began = time.perf_counter()
        command = [sys.executable, "-m", "infersan", "view", traces, "-o", file]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"write: {time.perf_counter() - began:.1f} s")
        print(f"size: {size / 2**20:.0f} MiB of traces, {file.stat().st_size / 2**20:.1f} MiB page")
        if options.keep:
            shutil.copy(file, options.keep)
        trials = [browse(file, options.steps, options.ranks) for _ in range(options.repeats)]
    for name in trials[0]:
        seconds = [trial[name] for trial in trials]
        print(f"{name}: median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
