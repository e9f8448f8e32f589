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
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore
from typing import Any

import tomllib

from infersan import __version__
from lab.cache import CHECKOUT

# As under scripts/engine.
ON_CPU = os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or "SGLANG_USE_CPU_ENGINE" in os.environ
MODES = {
    "off": {"INFERSAN": "0"},
    "report": {"INFERSAN": "1"},
    "contain": {"INFERSAN": "contain"},
    "fixed": {
        "INFERSAN": "1",
        "INFERSAN_FIXES": "preemption-cache,draft-padding,fresh-request-prefill",
    },
    "deep": {"INFERSAN": "contain", "INFERSAN_DEEP": "1"},
    "gated": {"INFERSAN": "1", "INFERSAN_FIXES": "layer-gate"},
}
_LATE = ("block-overwritten", "block-bit-flipped", "kv-never-stored", "layer-never-stored")
_AT_A_HIT = ("cached-block-overwritten", "damaged-offload")
# With the rule that must name the victim.
DEFECTS = {
    "padded-prompt": "state.continuity",
    "fresh-row": "state.continuity",
    "damaged-load": "transfer.content",
    "swapped-layers": "transfer.content",
    "priority-preemption": "kv.written",
    "lost-cache": "kv.written",
    "damaged-weight": "weights.content",
    "frozen-branch": "graph.shadow",
    "moved-weight": "graph.addresses",
    "prefill-in-decode-graph": "graph.batch",
    "fresh-row-in-decode-graph": "graph.batch",
    **dict.fromkeys(("padding-write", "device-position", "negative-length"), "device.slots"),
    "stale-dummy-tables": "device.slots",
    "nan-in-cache": "device.finite",
    "dangling-index": "device.indices",
    **dict.fromkeys(("gathered-table", "foreign-input-token"), "device.inputs"),
    **dict.fromkeys(("foreign-sample", "zero-noise", "outside-the-grammar"), "sampler.choice"),
    **dict.fromkeys(_LATE + _AT_A_HIT, "kv.content"),
}
# The tiny model's kernels do not read what these get wrong.
HARMLESS = ("negative-length", "dangling-index", "prefill-in-decode-graph", "block-bit-flipped")
RANDOM = ("random-sampling", "random-drafts")
AUDITS = tuple(
    f"audit-{each}"
    for each in ("bfloat16", "fp8-kv", "fp8-weights", "drafts", "experts", "fp8-experts")
)
FEATURES = ("healthy-mla", "healthy-mtp", "healthy-eagle")
# With the rule that must fire.
MISMATCHES = {
    **dict.fromkeys(("replay-not-causal", "replay-rotary", "replay-drift"), "model.replay"),
    "replay-frozen-branch": "model.replay",
    "reference-misread": "model.reference",
    **dict.fromkeys(("damaged-int4", "damaged-int8", "damaged-fp8"), "weights.content"),
}
AUDITED = (*AUDITS, *FEATURES, *MISMATCHES, "verify-8b")
_LAYOUTS = "tp tp-deep past-the-communicator pp dp overlap drafts padding audit"
SGLANG = tuple(
    f"sglang-{each}"
    for each in ["healthy", "window", "drafts", "faults", "audits", "graphs", "host-tier"]
)
# These judge their own servers.
SERVED = (*(f"nccl-{each}" for each in _LAYOUTS.split()), "healthy-nixl", *SGLANG)
PROGRESS = "so far:"  # the last such line of a log is shown if its run gives no result
OFFLOADING = ("healthy-offloading", "healthy-simple-offloading")
# For each layer-wise case: the path that it must take, and whether its race is lost often enough
# to insist on a wrong answer.
RACES = {
    "layer-race": ("eager", True),
    "layer-race-doubled": ("eager", True),
    "layer-race-compiled": ("piecewise", True),
    "layer-late-wait": ("eager", False),
    "layer-full-graph": ("full", False),
}
CASES = {
    **dict.fromkeys(DEFECTS, ("contain",)),
    **dict.fromkeys(("padded-prompt", "fresh-row"), ("report", "contain", "fixed")),
    "priority-preemption": ("contain", "fixed"),
    "frozen-branch": ("deep",),
    **dict.fromkeys(("healthy-hybrid", "healthy-gdn", "healthy-llama"), ("fixed", "deep")),
    "healthy-compiled": ("report", "deep"),
    "healthy-invariant": ("deep",),
    "healthy-breakable": ("report",),
    "healthy-idle": ("contain",),
    **dict.fromkeys(_LATE, ("report",)),
    "healthy-same-bytes": ("contain",),
    **dict.fromkeys(("collectives-in-a-graph", "fix-probes", "fix-sparse-indices"), ()),
    **dict.fromkeys(("drafter-graphs", "fix-drafter-graphs"), ()),
    "probe-soak": (),
    **dict.fromkeys(RANDOM, ("report", "contain")),
    "damaged-weight": ("report",),
    "weight-sums": (),
    "damaged-load": ("deep",),
    **dict.fromkeys(AUDITED, ("report",)),
    **dict.fromkeys(("replay-frozen-branch", *FEATURES, *SERVED), ("contain",)),
    **dict.fromkeys(OFFLOADING, ("contain",)),
    **dict.fromkeys(RACES, ("report", "gated")),
    "layer-race-doubled": ("report", "contain", "gated"),
}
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


def seconds_left() -> float:
    """For a case that serves for as long as it may. Some are kept back for its end."""
    return float(os.environ.get("LAB_DEADLINE", "inf")) - time.time() - 25


@dataclass(frozen=True)
class Run:
    case: str
    mode: str
    sync_checked: bool
    seconds: float
    log: str
    result: dict[str, Any] | None  # None if the engine died or ran out of time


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


def problems(run: Run, stock: Run) -> list[str]:
    """How `run` differs from what is expected of it."""
    if run.result is None or stock.result is None:
        return ["the engine gave no result"]
    result, report, is_defect = run.result, run.result["report"], run.case in DEFECTS
    expected = {f"there were {what}": n > 0 for what, n in result.get("exercised", {}).items()}
    if run.case in SERVED:
        return ["an act failed"] * (not result["passed"])
    if "passed" in result:
        expected["the check passes"] = result["passed"]
    elif run.case in RACES:
        expected |= _expected_of_race(run, result)
    elif (run.case, run.mode) == ("fresh-row", "contain"):
        # Recomputing a one-token prompt meets the defect again, until the request is failed.
        tokens, oracle = result["tokens"]["victim"], result["oracle"]["victim"]
        expected["no wrong token leaves"] = tokens == oracle[: len(tokens)]
    elif is_defect:
        cured, right = (
            run.mode in ("contain", "fixed", "deep"),
            result["tokens"] == result["oracle"],
        )
        cured |= run.case in HARMLESS
        expected[f"the tokens are {'right' if cured else 'wrong'}"] = right == cured
    if run.case not in RACES and (run.mode == "report" or not is_defect):
        expected["the tokens are stock vLLM's"] = result["tokens"] == stock.result["tokens"]
    expected["infersan leaves CUDA uninitialised"] = result["cuda"] == stock.result["cuda"]
    expected["infersan ran only if asked to"] = bool(report) == (run.mode != "off")
    if report:
        expected |= _expected_of_report(run, report)
    return [f"expected: {what}" for what, holds in expected.items() if not holds]


def _expected_of_race(run: Run, result: dict[str, Any]) -> dict[str, bool]:
    if run.mode in ("contain", "gated"):
        return {"every answer is right": not result["wrong"]}
    if run.mode == "off" and RACES[run.case][1]:
        return {"some answers are wrong": bool(result["wrong"])}
    return {}


def _is_ungated(run: Run) -> bool:
    no_graph = ON_CPU and run.case == "layer-full-graph"
    return run.case in RACES and run.mode != "gated" and not no_graph


def _expected_of_report(run: Run, report: dict[str, Any]) -> dict[str, bool]:
    found = {(each["invariant"], *each["requests"]) for each in report["violations"]}
    expected = {"no internal error": not report["internal_errors"]}
    if run.case in AUDITED:
        rules = {MISMATCHES[run.case]} if run.case in MISMATCHES else set()
        expected[f"{''.join(rules) or 'no rule'} fires"] = {rule for rule, *_ in found} == rules
        return expected | {"full graphs ran live": ON_CPU or "full" in report["paths"]}
    if run.case in DEFECTS and run.mode != "fixed":
        rule = DEFECTS[run.case]
        expected[f"{rule} names the victim"] = any(
            each[0] == rule and "victim" in each for each in found
        )
    elif run.result and _is_ungated(run):
        racers = {("transfer.order", name) for name in run.result["tokens"]}
        expected["transfer.order fires on each race, and only then"] = racers == {
            each[:2] for each in found
        }
    elif run.case == "healthy-invariant":
        expected["only graph.invariance fires"] = {rule for rule, *_ in found} == {
            "graph.invariance"
        }
    else:
        expected["no violation"] = not found
    if run.case in ("healthy-llama", "healthy-compiled", "healthy-invariant") and not ON_CPU:
        for rule in ("graph.batch", "graph.addresses", *["graph.shadow"] * (run.mode == "deep")):
            expected[f"{rule} was checked"] = bool(report["checks"].get(rule))
    elif run.case == "healthy-same-bytes":
        expected["kv.content was checked"] = bool(report["checks"].get("kv.content"))
    elif run.case not in ("healthy-llama", "healthy-breakable", *RANDOM):
        transfers = run.case in RACES or run.case in OFFLOADING
        rule = "transfer.order" if transfers else DEFECTS.get(run.case, "state.continuity")
        expected[f"{rule} was checked"] = bool(report["checks"].get(rule))
    if run.mode in ("fixed", "gated"):
        applied = [fix["applied"] for fix in report["fixes"]]
        expected["the fixes were applied and stayed on"] = bool(applied) and all(applied)
    falls_back = run.case == "frozen-branch"
    if not (ON_CPU or falls_back):
        usual = "breakable" if run.case == "healthy-breakable" else "full"
        wanted = RACES[run.case][0] if run.case in RACES else usual
        expected[f"the {wanted} path ran live"] = any(wanted in path for path in report["paths"])
    return expected


def describe(run: Run, wrong: list[str], verbose: bool) -> str:
    check = "syncs forbidden" if run.sync_checked else "syncs not checked"
    title = (
        f"{'FAILED' if wrong else 'passed'}  {run.case} {run.mode} ({run.seconds:.0f} s, {check})"
    )
    if run.result is None:
        lines = run.log.splitlines()
        errors = [line for line in lines[:-8] if "Error" in line]
        progress = [line for line in lines[:-8] if PROGRESS in line]
        shown = *progress[-1:], *errors[:4], *lines[-8:]
        return "\n    ".join([title, *(line[:200] for line in shown)])
    if run.case in SERVED:
        acts = (f"{act}: {said}" for act, said in run.result["seen"].items())
        return "\n    ".join([title, *wrong, *acts])
    if not (wrong or verbose or run.case in RANDOM + AUDITED):
        found = run.result["report"]["violations"][:1] if run.result["report"] else []
        return "\n    ".join(
            [title, *(f"{v['invariant']}, {v['action']}: {v['message']}" for v in found)]
        )
    facts = {key: run.result.get(key) for key in ("oracle", "exercised", "seen")}
    answers = run.result["tokens"]
    if run.case in RACES:
        facts["wrong answers"] = f"{len(run.result['wrong'])} of {len(answers)}"
    else:
        facts["last tokens"] = {name: tokens[-8:] for name, tokens in answers.items()}
    facts["CUDA initialised"] = [when for when, was in run.result["cuda"].items() if was]
    if report := run.result["report"]:
        facts[f"violations ({len(report['violations'])})"] = [
            f"{each['invariant']} {each['requests']} {each['action']}: {each['message']}"
            + "".join(f"; {detail}" for detail in each.get("details", ()))
            for each in report["violations"][: 1 if run.case in RACES else None]
        ]
        facts |= {key: report[key] for key in ("checks", "paths", "errors")}
        facts["gaps"] = [f"{gap['invariant']}: {gap['reason']}" for gap in report["not_covered"]]
        facts["fixes not applied"] = [fix for fix in report["fixes"] if not fix["applied"]]
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    return "\n    ".join([title, *wrong, *lines])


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
