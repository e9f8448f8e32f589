"""List the rules, the fixes and the recorded runs."""

import argparse
import json
import os
from collections.abc import Sequence
from typing import Any

from infersan import catalog, settings
from infersan.dashboards.report import summarize_run
from infersan.dashboards.text import printable
from infersan.trace.reader import read


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="where to look for runs (default: INFERSAN_DIR)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> tuple[str, int]:
    path = os.path.expanduser(args.path or settings.directory())
    # The default folder does not exist before the first run, and the catalog is still of use.
    found = read(path) if args.path or os.path.exists(path) else []
    runs = [summarize_run(each) for each in found]
    problems = [f"rule {name}: {reason}" for name, reason in catalog.UNLOADED_RULES.items()]
    problems += [problem for each in found for problem in each.problems]
    rules = [{"name": name, "holds_when": rule.holds_when} for name, rule in catalog.RULES.items()]
    fixes = [
        {"name": name, "defect": fix.defect, "cost": fix.cost}
        for name, fix in catalog.FIXES.items()
    ]
    if args.json:
        listing = {"rules": rules, "fixes": fixes, "runs": runs, "problems": problems}
        return json.dumps(listing, indent=2), 0

    fix_rows = []
    for fix in fixes:
        fix_rows += [[fix["name"], fix["defect"]], ["", f"Cost: {fix['cost']}"]]
    heading = ["RUN", "STARTED", "ENGINE", "MODE", "STEPS", "VIOLATIONS", "STATE"]
    tables = [
        _table("Rules (INFERSAN_SKIP switches them off)", [list(rule.values()) for rule in rules]),
        _table("Fixes (INFERSAN_FIXES switches them on)", fix_rows),
        _table(f"Runs in {path}", [heading, *map(_row, runs)] if runs else [["none"]]),
    ]
    if problems:
        tables.append(_table("Damaged or unreadable", [[problem] for problem in problems]))
    return "\n\n".join(tables), 0


def _row(run: dict[str, Any]) -> list[str]:
    def info(key: str) -> str:
        return next((str(process[key]) for process in run["processes"] if key in process), "")

    return [
        run["id"],
        run["started"] or "?",
        f"{info('engine')} {info('engine_version')}".strip() or "?",
        run["mode"] or "?",
        f"{run['steps']:,}",
        f"{run['violations']:,}",
        "live" if run["live"] else "ended",
    ]


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n  ".join([printable(title), *lines])
