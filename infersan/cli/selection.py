"""The options that narrow a command to some runs, or to a span of time."""

import argparse

from infersan.cli.times import moment
from infersan.errors import UsageError
from infersan.trace.reader import Run


def add_path(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a trace folder, a parent of one, a run or a file (default: INFERSAN_DIR)",
    )


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", metavar="ID", help="only this run: its id, or `latest`")


def add_span(parser: argparse.ArgumentParser) -> None:
    times = "14:02, 10m, an ISO date or epoch seconds"
    parser.add_argument("--since", metavar="TIME", help=f"leave out what is older: {times}")
    parser.add_argument("--until", metavar="TIME", help="leave out what is newer")


def span(args: argparse.Namespace) -> tuple[int, int] | None:
    if args.since is None and args.until is None:
        return None
    since = 0 if args.since is None else moment("--since", args.since)
    until = (
        1 << 64 if args.until is None else moment("--until", args.until, is_end=True, after=since)
    )
    if until < since:
        raise UsageError("--until is before --since")
    return since, until


def by_id(runs: list[Run], given: str | None) -> list[Run]:
    if given is None:
        return runs
    if not (name := given.strip()):
        raise UsageError("--run: the id is empty")
    named = [run for run in runs if run.id == name]
    return named or (runs[-1:] if name.lower() in ("latest", "last", "newest") else [])
