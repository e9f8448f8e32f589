"""Show what the runs under a path found, checked and did not cover."""

import argparse
import json
import os

from infersan import catalog, settings
from infersan.cli.times import moment
from infersan.dashboards import verdict
from infersan.dashboards.report import render, summarize
from infersan.dashboards.text import printable
from infersan.errors import UsageError
from infersan.trace.reader import Run, read
from infersan.trace.span import within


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
    parser.add_argument(
        "--since", metavar="TIME", help="leave out what is older: 10m, an ISO date or epoch seconds"
    )
    parser.add_argument("--until", metavar="TIME", help="leave out what is newer")
    parser.add_argument("--run", metavar="ID", help="only this run: its id, or `latest`")
    parser.epilog = (
        "Exit codes: 0 clean; 1 violations; 2 bad usage or unreadable; "
        "3 nothing or not all was checked, or a required path never ran live."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    path, names = args.path, list(args.require)
    # In `--require eager traces`, argparse hands the folder to --require.
    if path is None and len(names) > 1 and (os.sep in names[-1] or os.path.exists(names[-1])):
        path = names.pop()
    path = os.path.expanduser(path or settings.directory())
    required = dict.fromkeys(" ".join(names).lower().replace(",", " ").split())

    found = read(path)
    runs = _chosen(found, args)
    summary = summarize(runs)
    summary["missing_paths"] = [name for name in required if not summary["paths"].get(name)]
    summary["newest_run"] = verdict.newest(runs or found)
    asked = [f"--{name}" for name in ("since", "until", "run") if getattr(args, name) is not None]
    where = f"{path} matches {' and '.join(asked)}" if asked else path
    sentence, code = verdict.judge(summary, where)
    sentence = " ".join([sentence, *verdict.caveats(summary)])
    if args.json:
        return json.dumps(summary | {"verdict": sentence}, indent=2), code
    return (f"{render(runs, summary)}\n\n" if runs else "") + printable(sentence, 2000), code


def _chosen(runs: list[Run], args: argparse.Namespace) -> list[Run]:
    if args.since is not None or args.until is not None:
        since = 0 if args.since is None else moment("--since", args.since)
        until = 1 << 64 if args.until is None else moment("--until", args.until, is_end=True)
        if until < since:
            raise UsageError("--until is before --since")
        runs = within(runs, since, until)
    if args.run is None:
        return runs
    if not (name := args.run.strip()):
        raise UsageError("--run: the id is empty")
    named = [run for run in runs if run.id == name]
    return named or (runs[-1:] if name.lower() in ("latest", "last", "newest") else [])
