"""`scripts/scorecard`: plays each engine's cases in its own environment, and prints the table."""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.cache import CHECKOUT
from lab.engines import environments
from lab.gpu import command as gpu
from lab.scorecard.reports import REPORTS
from lab.scorecard.rows import GPU, Row, passes, table

ENGINES = "vllm-0.36", "vllm-0.35", "vllm-0.30", environments.SGLANG


def main() -> int:
    parser = argparse.ArgumentParser(description="Scores infersan; see lab/results/scorecard.md.")
    add = parser.add_argument
    add("reports", nargs="*", type=int, metavar="REPORT", help="default: all")
    add("--engine", action="append", choices=[*ENGINES, GPU], help="default: all but gpu")
    add("--vllm", type=Path, metavar="ARCHIVE", help="for gpu: what scripts/pack-vllm packed")
    add("--save", type=Path, metavar="FILE", help="also write the rows here")
    add("--include", type=Path, action="append", default=[], metavar="FILE", help="saved rows")
    add("--no-play", action="store_true", help="only print the included rows")
    add("--verbose", action="store_true", help="show the engines' logs, and each violation")
    options = parser.parse_args()
    if unknown := set(options.reports) - set(REPORTS):
        parser.error(f"no report {min(unknown)}; choose from {', '.join(map(str, REPORTS))}")
    try:
        rows = [row for path in options.include for row in _read(path)]
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"--include needs a file that --save wrote: {error}")
    engines = () if options.no_play else options.engine or ENGINES
    try:
        with ThreadPoolExecutor(2) as pool:
            played = [row for own in pool.map(lambda e: _play(e, options), engines) for row in own]
    except environments.SetupError as error:
        parser.error(str(error))
    if options.save:
        options.save.write_text("".join(json.dumps(dataclasses.asdict(r)) + "\n" for r in played))
    rows = played + rows
    print(table(rows, options.reports or REPORTS))
    for row in rows if options.verbose else ():
        print(f"{row.report} on {row.engine}, {row.seconds} s: {row.message}")
    return 0 if passes(rows) else 1


def _play(engine: str, options: argparse.Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as site:
        output, log = Path(site, "rows"), Path(site, "log")
        output.touch()
        if engine == GPU:
            python, variables = sys.executable, gpu.variables(Path(site), options.vllm)
        else:
            python, variables = "python", environments.engine(engine)
        command = [python, "-m", "lab.scorecard.plays", engine, output, *map(str, options.reports)]
        print(f"playing on {engine}", file=sys.stderr)
        with log.open("w") as file:
            sink = sys.stderr if options.verbose else file
            code = subprocess.call(command, env=variables, cwd=CHECKOUT, stdout=sink, stderr=sink)
        if code:
            tail = log.read_text(errors="replace")[-3000:]
            raise environments.SetupError(f"the cases of {engine} exited with {code}:\n{tail}")
        return _read(output)


def _read(path: Path) -> list[Row]:
    return [Row(**json.loads(line)) for line in path.read_text().splitlines() if line.strip()]
