"""Write the runs under some paths for Perfetto, or as JSON Lines."""

import argparse
import sys
from pathlib import PurePath
from typing import get_args

from infersan import settings
from infersan.cli.output import STANDARD_OUTPUT, read_all, writing
from infersan.dashboards import jsonl, perfetto
from infersan.dashboards.text import counted, printable
from infersan.errors import UsageError

_WRITERS = {"perfetto": (perfetto.write, "event"), "jsonl": (jsonl.write, "line")}
_EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".json", ".pftrace", ".perfetto", ".perfetto-trace"), "perfetto"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a trace folder, a parent of one, a run or a file (default: INFERSAN_DIR)",
    )
    parser.add_argument(
        "-f",
        "--format",
        type=str.lower,
        choices=list(_WRITERS),
        help="default: perfetto for FILE.json, and jsonl for FILE.jsonl and standard output",
    )
    parser.add_argument(
        "-o",
        "--output",
        default="-",
        metavar="FILE",
        help="compressed if it ends in .gz (default: -, standard output)",
    )
    parser.add_argument(
        "--records",
        choices=get_args(jsonl.Extent),
        help="all (the default for jsonl), which can take gigabytes; recent (the default for "
        "perfetto): the newest steps and those around violations; or requests: no steps, but "
        "the summary of each request and each violation's victims, as jsonl",
    )
    parser.epilog = "Exit codes: 0 written; 2 bad usage, no run, unreadable or unwritable."


def run(args: argparse.Namespace) -> tuple[str, int]:
    form = args.format or _guess(args.output)
    extent: jsonl.Extent = args.records or ("all" if form == "jsonl" else "recent")
    if extent == "requests" and form != "jsonl":
        raise UsageError("--records requests needs the format jsonl")
    runs = read_all(args.paths)
    if not runs:
        where = ", ".join(args.paths) or settings.directory()
        raise UsageError(f"no run in {where}. Was the server started with INFERSAN=1?")
    write, unit = _WRITERS[form]
    count = 0
    with writing(args.output) as file:
        count = write(runs, file, extent)
    for problem in (problem for each in runs for problem in each.problems):
        print(f"infersan: {printable(problem)}", file=sys.stderr)
    if args.output in STANDARD_OUTPUT:
        return "", 0
    done = f"Wrote {counted(count, unit)} of {counted(len(runs), 'run')} to {args.output}."
    if extent == "recent" and any(p.has_older_steps for each in runs for p in each.processes):
        done += " Older steps are left out; --records all has them."
    return printable(done) + (" Open it in ui.perfetto.dev." if form == "perfetto" else ""), 0


def _guess(output: str) -> str:
    if output in STANDARD_OUTPUT:
        return "jsonl"
    if form := _EXTENSIONS.get(PurePath(output.lower().removesuffix(".gz")).suffix):
        return form
    raise UsageError(
        f"cannot tell the format from the name {output!r}: "
        "give --format perfetto or --format jsonl, or end it in .json or .jsonl"
    )
