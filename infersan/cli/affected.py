"""List every response that a violation has touched, one a line."""

import argparse
import os
import sys

from infersan import settings
from infersan.cli import selection
from infersan.dashboards import affected as formats
from infersan.errors import UsageError
from infersan.trace.affected import affected
from infersan.trace.reader import read


def configure(parser: argparse.ArgumentParser) -> None:
    selection.add_path(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet")
    selection.add_span(parser)
    parser.add_argument(
        "--violation", metavar="ID", help="only this violation, or all of the incident with this id"
    )
    selection.add_run(parser)
    parser.epilog = (
        "Exit codes: 0 none is affected; 1 some are; 2 bad usage or unreadable; "
        "3 there is no run. The totals and any warning go to stderr."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    path, span = os.path.expanduser(args.path or settings.directory()), selection.span(args)
    runs = selection.by_id(read(path), args.run)
    only = "" if args.violation is None else args.violation.strip().strip("\"'")
    listing = affected(runs, only)
    is_known = listing.responses or any(v.id == only for each in runs for v in each.violations)
    if args.violation is not None and not (only and is_known):
        raise UsageError(f"no violation {only!r} in {path}; `infersan report` gives their ids")
    if span:
        within = [
            each for each in listing.responses if span[0] <= each.last and each.time <= span[1]
        ]
        listing = listing._replace(responses=within)

    is_readable = all(process.complete for each in runs for process in each.processes)
    said = formats.conclusion(listing, runs) if runs else f"Nothing was checked: no run in {path}."
    code = 1 if listing.responses or listing.lost else 2 if not is_readable else 0 if runs else 3
    if args.json:
        return formats.as_json(listing, said), code
    print(said, file=sys.stderr)
    return (formats.as_csv if args.csv else formats.as_text)(listing.responses), code
