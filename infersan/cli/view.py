"""Write the runs under some paths as one HTML file that opens offline."""

import argparse
import os

from infersan.cli import output
from infersan.dashboards.text import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="trace folders, runs or files, from any hosts and servers (default: INFERSAN_DIR)",
    )
    parser.add_argument(
        "-o",
        "--output",
        default="infersan.html",
        metavar="FILE",
        help="where to write, or - for standard output (default: %(default)s)",
    )
    parser.epilog = "Exit codes: 0 written, whatever the runs hold; 2 bad usage or unreadable."


def run(args: argparse.Namespace) -> tuple[str, int]:
    from infersan.dashboards import viewer

    runs = output.read_all(args.paths)
    with output.writing(args.output) as file:
        file.write(viewer.render(runs))
    if args.output in output.STANDARD_OUTPUT:
        return "", 0
    found = sum(len(run.violations) for run in runs)
    holds = f"{counted(len(runs), 'run')}, {counted(found, 'violation')}"
    if (incidents := sum(len(run.incidents) for run in runs)) < found:
        holds += f" in {counted(incidents, 'incident')}"
    if not runs:
        holds = "no run. Was the server started with INFERSAN=1?"
    elif any(run.problems for run in runs):
        holds += "; some files are damaged or unreadable"
    if any(process.has_older_steps for run in runs for process in run.processes):
        holds += (
            ". It shows the newest steps and those around violations; "
            "`infersan export` has the older steps and the summaries of requests"
        )
    return printable(f"Wrote {os.path.abspath(os.path.expanduser(args.output))}: {holds}"), 0
