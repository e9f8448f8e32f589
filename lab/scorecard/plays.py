"""Inside an engine's environment: plays each of its cases several times, and prints a row for it.

python -m lab.scorecard.plays ENGINE OUTPUT [REPORT...]
"""

import dataclasses
import importlib
import json
import multiprocessing
import os
import pkgutil
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersan.records import Step, Violation
from infersan.trace.reader import Run, read
from lab.isolate import isolated
from lab.scorecard.case import DTYPE, FOLDER, Case, Seen
from lab.scorecard.rows import GPU, Row

# The value of INFERSAN, and whether the defect is in.
_PLAYS = ("0", True), ("1", True), ("contain", True), ("1", False)
_SECONDS = 240
_MODULE = re.compile(r"(?:departs is|first differ in) (?:model\.)?([^;\n]+)")


@dataclass(frozen=True)
class Played:
    seen: Seen
    violations: list[Violation]
    steps: int | None  # from the defect's first effect to the first violation
    checks: int
    errors: list[str]
    scored: int  # tokens that `model.reference` judged


_controls: dict[tuple[str, str], Played] = {}


def cases(engine: str, reports: Collection[int] = ()) -> list[Case]:
    package = importlib.import_module(f"lab.scorecard.on_{engine.partition('-')[0]}")
    names = [f"{package.__name__}.{each.name}" for each in pkgutil.iter_modules(package.__path__)]
    found = [case for name in names for case in getattr(importlib.import_module(name), "CASES", ())]
    chosen = [c for c in found if c.engine == engine and (not reports or c.report in reports)]
    return sorted(chosen, key=lambda case: case.report)


def play(case: Case, mode: str, defective: bool) -> Played:
    with tempfile.TemporaryDirectory() as name:
        env = {**case.env, "INFERSAN": mode, "INFERSAN_DIR": f"{name}/trace", FOLDER: name}
        run = _spawned if case.engine == GPU else isolated
        seen = run(case.play, defective, env=env, timeout=_SECONDS)
        runs, marks = read(name), Path(name, "struck")
        struck = min(map(int, marks.read_text().split())) if marks.exists() else None
        if defective and struck is None:
            raise RuntimeError("the defect never struck")
        found = sorted((v for run in runs for v in run.violations), key=lambda v: v.time)
        counters = (item for run in runs for item in run.counters.items())
        return Played(
            seen,
            found,
            _steps_between(runs, struck, found[0]) if found and struck else None,
            sum(count for counter, count in counters if counter.startswith("checks/")),
            [f"{error.where}: {error.error}" for run in runs for error in run.errors],
            sum(run.counters.get("checks/model.reference", 0) for run in runs),
        )


def _spawned(fn: Callable[[bool], Seen], defective: bool, env: dict, timeout: float) -> Seen:
    """CUDA does not survive a fork."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, _set_variables, (env,)) as pool:
        return pool.apply_async(fn, (defective,)).get(timeout)


def _set_variables(env: dict[str, str]) -> None:
    os.environ.update(env)


def _steps_between(runs: list[Run], struck: int, found: Violation) -> int:
    """The steps with work that its engine dispatched after the strike, up to the one named."""
    (run,) = (run for run in runs if run.id == found.run)
    steps = (record for record in run.records() if isinstance(record, Step))
    return len(
        {
            step.step
            for step in steps
            if step.engine == found.engine and step.counts and struck < step.time <= found.time
            if step.step <= found.step
        }
    )


def score(case: Case) -> Row:
    row = Row(case.report, case.engine, case.how, case.stand_in, case.note)
    row.expected, row.first_try = case.module, case.first_try
    start = time.monotonic()
    try:
        off = play(case, *_PLAYS[0])
        if case.module and not off.seen.wrong:
            raise RuntimeError("the defect changed no logprob")
        # The first play leaves the kernels compiled for the others.
        report = (_score_model if case.module else _score_containment)(case, row)
    except Exception as error:
        cause = str(error.__cause__ or "").strip().splitlines()[-12:]
        row.problems = ["\n".join([f"{type(error).__name__}: {error}", *cause])]
        return row
    finally:
        row.seconds = round(time.monotonic() - start)
    row.output, row.noticed = _effect(off.seen), _notice(off.seen)
    if report.violations:
        first = report.violations[0]
        row.rule, row.severity, row.steps = first.invariant, first.severity, report.steps
        row.message = first.message
    return row


def _score_containment(case: Case, row: Row) -> Played:
    report, contain, control = _each(case.engine, lambda each: play(case, *each), _PLAYS[1:])
    row.contained = _containment(contain)
    row.problems = [*report.errors, *contain.errors, *_unsound(control, is_exact=True)]
    return report


def _score_model(case: Case, row: Row) -> Played:
    """No request can be saved from a wrong model, so this plays bfloat16 in place of `contain`."""
    reports = []
    for dtype in "float32", "bfloat16":
        typed = dataclasses.replace(case, env={**case.env, DTYPE: dtype})
        reports.append(report := play(typed, "1", True))
        if (key := (case.control or case.how, dtype)) not in _controls:
            _controls[key] = play(typed, "1", False)
        control = _controls[key]
        row.problems += [*report.errors, *_unsound(control, is_exact=dtype == "float32")]
        if not control.scored or not (report.scored or report.violations):
            row.problems.append(f"the reference gave no verdict in {dtype}")
    (row.module, row.size), (row.coarse_module, row.coarse_size) = map(_blame, reports)
    return reports[0]


def _blame(played: Played) -> tuple[str, str]:
    """The module that the first violation names, and how far off it says the answer is."""
    if not played.violations:
        return "", ""
    first = played.violations[0]
    found = _MODULE.search("\n".join(first.details))
    return found[1].strip() if found else "none", first.actual.partition(", ")[0]


def _unsound(control: Played, *, is_exact: bool) -> list[str]:
    problems = [f"the control raised {v.invariant}: {v.message}" for v in control.violations]
    if (control.seen.wrong and is_exact) or control.seen.hung:
        problems.append(f"the control's output was {_effect(control.seen)}")
    if not control.checks:
        problems.append("the control was not checked")
    return control.errors + problems


def _each(engine: str, fn: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Side by side on a GPU, whose plays mostly wait for a compiler. A fork needs one thread."""
    if engine != GPU:
        return [fn(item) for item in items]
    with ThreadPoolExecutor(len(items) or 1) as pool:
        return list(pool.map(fn, items))


def _effect(seen: Seen) -> str:
    return "wrong" if seen.wrong else "hang" if seen.hung else "error" if seen.failed else "right"


def _notice(seen: Seen) -> str:
    return "error" if seen.failed else "log" if seen.logged else "no"


def _containment(played: Played) -> str:
    if played.seen.wrong or played.seen.hung or not played.violations:
        return "no"
    if played.seen.failed:
        return "failed"
    return "recomputed" if any(v.action != "reported" for v in played.violations) else "no"


def main(engine: str, output: str, *reports: str) -> None:
    chosen = cases(engine, [int(report) for report in reports])

    def keep(case: Case) -> None:
        line = json.dumps(dataclasses.asdict(score(case)))
        with Path(output).open("a") as file:
            print(line, file=file)
        print(line, flush=True)

    _each(engine, keep, chosen)


if __name__ == "__main__":
    main(*sys.argv[1:])
