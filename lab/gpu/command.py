"""Runs the cases of `lab.gpu.cases` side by side, with this checkout's infersan, and judges them.

Standard library only: vLLM may still be in an archive when this starts.
"""

import argparse
import fcntl
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Semaphore
from typing import Any

import tomllib

from infersan import __version__
from lab.cache import CHECKOUT
from lab.gpu.catalog import AUDITED, AUDITS, CASES, MODES, ON_CPU, RANDOM, SERVED, SGLANG
from lab.gpu.expectations import Run, describe, problems

# Linear attention's prefill reads its lengths from the device, and the soak is not about syncs.
_SYNCS_ANYWAY = {"fresh-row", "probe-soak"}
_SYNC_ERROR = re.compile(r"Error: .*(synchroniz|sync detected)", re.IGNORECASE)
_FAULTS = {
    "vllm.general_plugins": "lab.plugin:inject",
    "sglang.srt.plugins": "lab.sglang.plugin:inject",
}
_BENCHMARKS = {"": "overhead", "serve": "serving", "sglang": "sglang"}
_DEFAULTS = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Launcher:
    def __init__(self, folder: Path, variables: dict[str, str], jobs: int, limit: float) -> None:
        self._folder = folder
        self._variables = variables | {"LAB_DEADLINE": str(time.time() + limit)}
        self._seats, self._deadline = Semaphore(jobs), time.monotonic() + limit

    def case(self, name: str) -> list[Run]:
        if name in AUDITED + SERVED:  # a stock engine has nothing to compare
            return [self._run(name, CASES[name][0], name in AUDITED and not ON_CPU)]
        # The stock run goes first, so that the others inherit its kernels and their tuning.
        stock = self._run(name, "off", not ON_CPU and name not in _SYNCS_ANYWAY)
        if stock.result is None and stock.sync_checked and _SYNC_ERROR.search(stock.log):
            stock = self._run(name, "off", False)
        if stock.result is None:
            return [stock]
        with ThreadPoolExecutor(len(MODES)) as pool:
            others = pool.map(lambda mode: self._run(name, mode, stock.sync_checked), CASES[name])
            return [stock, *others]

    def benchmark(self, name: str, seconds: str) -> bool:
        """Prints each figure as it comes."""
        way, _, shape = name.rpartition(":")
        variables = {**self._variables, "VLLM_LOGGING_LEVEL": "WARNING"}
        variables["INFERSAN_DIR"] = str(self._folder / f"benchmark-{way}{shape}")
        module = f"benchmarks.gpu_{_BENCHMARKS[way]}"
        command = [sys.executable, "-m", module, shape, "--seconds", seconds]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        others = []
        with subprocess.Popen(command, env=variables, text=True, cwd=CHECKOUT, **pipes) as process:
            for line in process.stdout or ():
                if line.startswith((name, "{", "[(")):
                    print(line, end="", flush=True)
                else:
                    others.append(line[:200])
        print(*others[-15:] * bool(process.returncode), sep="", end="", flush=True)
        return not process.returncode

    def _run(self, case: str, mode: str, sync_checked: bool) -> Run:
        folder = Path(tempfile.mkdtemp(prefix=f"{case}-{mode}-", dir=self._folder))
        log, result = folder / "log", folder / "result.json"
        variables = {**self._variables, **MODES[mode], "INFERSAN_DIR": str(folder / "runs")}
        variables["VLLM_CACHE_ROOT"] = str(self._folder / f"{case}-cache")  # warm after "off"
        if sync_checked:
            variables["VLLM_GPU_SYNC_CHECK"] = "error"
        module = "lab.gpu.sglang" if case in SGLANG else "lab.gpu.cases"
        command = [sys.executable, "-m", module, case, str(result)]
        with self._seats, log.open("a") as file:
            start = time.monotonic()
            try:
                left = self._deadline - start
                subprocess.run(command, env=variables, stdout=file, stderr=file, timeout=left)
            except subprocess.TimeoutExpired:
                file.write("out of time\n")
        found = json.loads(result.read_text()) if result.exists() else None
        seconds = time.monotonic() - start
        return Run(case, mode, sync_checked, seconds, log.read_text(errors="replace"), found)


def variables(site: Path, archive: Path | None) -> dict[str, str]:
    """The engines' environment, in which vLLM finds infersan's entry point without an install."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    info = site / f"infersan-{__version__}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: infersan\nVersion: {__version__}\n"
    )
    with (info / "entry_points.txt").open("w") as file:
        for group, own in project["entry-points"].items():
            entries = {"lab": _FAULTS[group], **own} if group in _FAULTS else own
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)
    if archive:
        subprocess.run(["tar", "-xf", archive, "-C", site], check=True)
    # Left out: the caller's settings for infersan, and what would make each engine compile vLLM.
    unwanted = "INFERSAN", "LAB_FAULT", "VLLM_GPU_SYNC_CHECK", "PYTHONDONTWRITEBYTECODE"
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    if ON_CPU:  # the lab has declared both plugins, in the order that it needs
        return kept
    paths = [str(CHECKOUT), str(site), *filter(None, [kept.get("PYTHONPATH")])]
    return {
        **_DEFAULTS,
        **kept,
        "PYTHONPATH": os.pathsep.join(paths),
        "VLLM_PLUGINS": "lab,infersan",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks infersan on a GPU; see lab/README.md.")
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"may repeat; default: {', '.join(CASES)}")
    add("--vllm", type=Path, metavar="ARCHIVE", help="use the vLLM that scripts/pack-vllm packed")
    add("--sglang", type=Path, metavar="ARCHIVE", help="the same for scripts/pack-sglang")
    add("--jobs", type=int, default=os.cpu_count(), help="engines at a time")
    add("--limit", type=float, default=900, metavar="SECONDS", help="time for all engines together")
    add("--logs", type=Path, metavar="FOLDER", help="keep each engine's log, result and trace here")
    add("--verbose", action="store_true", help="show the tokens, checks and gaps of every run")
    add("--benchmark", nargs="+", metavar="SHAPE", help="then time [serve:|sglang:]8b or 0.6b")
    add("--seconds", default="30", help="for each concurrency of a benchmark")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(CASES)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if (archive := options.vllm or options.sglang) and not archive.is_file():
        parser.error(f"no archive at {archive}")

    verdicts, judged, audited = [], [], 0
    with tempfile.TemporaryDirectory() as site, ThreadPoolExecutor(len(CASES)) as pool:
        folder = (options.logs or Path(site, "logs")).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        engines = variables(Path(site), archive)
        launcher = Launcher(folder, engines, options.jobs, options.limit)
        its_own = [name for name in CASES if (name in SGLANG) == bool(options.sglang)]
        cases = options.cases or ([] if options.benchmark else its_own)
        # A benchmark starts beside the cases, and takes this lock before it times anything.
        fcntl.flock(lock := (folder / "benchmark.lock").open("w"), fcntl.LOCK_SH)
        shapes = options.benchmark or ()
        timed = [pool.submit(launcher.benchmark, shape, options.seconds) for shape in shapes]
        for done in as_completed([pool.submit(launcher.case, name) for name in cases]):
            for run in (runs := done.result()):
                wrong = problems(run, runs[0])
                print(describe(run, wrong, options.verbose), flush=True)
                verdicts.append(not wrong)
                if run.case in RANDOM and run.result:
                    judged.append(run.result["seen"]["judged"])
                if run.case in AUDITS and run.result:
                    audited += run.result["seen"]["clean"] + run.result["seen"]["inconclusive"]
        lock.close()
        verdicts += [each.result() for each in timed]
    if judged:
        print(f"{sum(judged):,} tokens sampled with random settings were judged")
    if audited:
        print(f"{audited:,} healthy requests were audited")
    print(f"{sum(verdicts)} of {len(verdicts)} runs were as expected")
    return 0 if all(verdicts) else 1
