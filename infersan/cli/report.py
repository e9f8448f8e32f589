"""Show what the runs under a path found, checked and did not cover."""

import argparse
import json
import os
from typing import Any

from infersan import catalog, settings
from infersan.dashboards.report import render, summarize
from infersan.dashboards.text import counted, printable
from infersan.trace.reader import read


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a trace folder, a parent of one, a run or a file (default: INFERSAN_DIR)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--require",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help=f"paths that must have run live: {', '.join(catalog.PATHS)}",
    )
    parser.epilog = (
        "Exit codes: 0 clean; 1 violations; 2 bad usage or unreadable; "
        "3 nothing was checked, or a required path never ran live."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    path, names = args.path, list(args.require)
    # In `--require eager traces`, argparse hands the folder to --require.
    if path is None and len(names) > 1 and (os.sep in names[-1] or os.path.exists(names[-1])):
        path = names.pop()
    path = os.path.expanduser(path or settings.directory())
    required = dict.fromkeys(" ".join(names).lower().replace(",", " ").split())

    runs = read(path)
    summary = summarize(runs)
    summary["missing_paths"] = [name for name in required if not summary["paths"].get(name)]
    verdict, code = _judge(summary, path)
    if args.json:
        return json.dumps(summary | {"verdict": verdict}, indent=2), code
    return (f"{render(runs, summary)}\n\n" if runs else "") + printable(verdict), code


def _judge(summary: dict[str, Any], path: str) -> tuple[str, int]:
    if summary["violations_seen"]:
        return f"Found {counted(summary['violations_seen'], 'violation')}.", 1
    if not summary["complete"]:
        return "No violation in what could be read, but what could not may hold some.", 2
    if not summary["runs"]:
        doubt = "Was the server started with INFERSAN=1? Its log says if it could keep no trace."
        return f"Nothing was checked: no run in {path}. {doubt}", 3
    if not any(summary["checks"].values()):
        return "Nothing was checked: no rule made a check in these runs.", 3
    if summary["missing_paths"]:
        return f"Required, but never ran live: {', '.join(summary['missing_paths'])}.", 3
    return "No violation in what was checked.", 0
