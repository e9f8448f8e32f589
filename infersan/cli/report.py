"""Show what the runs under a path found, checked and did not cover."""

import argparse
import json
import os
import re

from infersan import catalog, settings
from infersan.cli import selection
from infersan.dashboards import story, verdict
from infersan.dashboards.report import render, summarize
from infersan.dashboards.text import printable
from infersan.errors import UsageError
from infersan.trace.reader import Run, read
from infersan.trace.span import within
from infersan.trace.story import stories

_NOT_KEPT = (
    "A request is recorded from its first step on, "
    "and the oldest give way when INFERSAN_MAX_DISK is reached."
)


def configure(parser: argparse.ArgumentParser) -> None:
    selection.add_path(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--require",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help=f"paths that must have run live: {', '.join(catalog.PATHS)}",
    )
    selection.add_span(parser)
    selection.add_run(parser)
    parser.add_argument("--request", metavar="ID", help="tell this request's story instead")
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

    found, span = read(path), selection.span(args)
    runs = selection.by_id(within(found, *span) if span else found, args.run)
    asked = [f"--{name}" for name in ("since", "until", "run") if getattr(args, name) is not None]
    where = f"{path} matches {' and '.join(asked)}" if asked else path
    if args.request is not None:
        # A span chooses among the requests that share an id. It must not hide their violations.
        whole = [run for run in found if run.id in {each.id for each in runs}]
        return _tell(whole, args.request, span, str(path), as_json=args.json)
    summary = summarize(runs)
    summary["missing_paths"] = [name for name in required if not summary["paths"].get(name)]
    summary["newest_run"] = verdict.newest(runs or found)
    sentence, code = verdict.judge(summary, where)
    sentence = " ".join([sentence, *verdict.caveats(summary)])
    if args.json:
        return json.dumps(summary | {"verdict": sentence}, indent=2), code
    return (f"{render(runs, summary)}\n\n" if runs else "") + printable(sentence, 2000), code


def _tell(
    runs: list[Run], given: str, span: tuple[int, int] | None, where: str, *, as_json: bool
) -> tuple[str, int]:
    """One request's story."""
    if not given.strip():
        raise UsageError("--request: the id is empty")
    # As it is, and then as it may have been copied from a log or a spreadsheet.
    pasted = re.sub(r"^\w*id\W*[=:]\s*", "", given.strip(" \t\r\n\"'")).strip("\"'.,;")
    for wanted in filter(None, dict.fromkeys([given, pasted])):
        if found := [each for run in runs for each in stories(run, wanted)]:
            break
    if span:
        found = [s for s in found if min(s.times) <= span[1] and span[0] <= max(s.times)]
    is_touched = any(each.victims or story.violations(each) for each in found)
    if not found:
        where += " in that span" * bool(span)
        sentence, code = f'No request "{given}" is in {where}. {_NOT_KEPT}', 3
    elif is_touched:
        sentence, code = "A violation has touched this request.", 1
    elif all(each.run.is_fully_checked for each in found):
        sentence, code = "No violation in what was checked for this request.", 0
    else:
        sentence, code = "No violation names this request, but its run was not fully checked.", 3
    if as_json:
        told = {"requests": [*map(story.summarize, found)], "verdict": sentence}
        return json.dumps(told, indent=2), code
    return "\n\n".join([*map(story.render, found), printable(sentence, 2000)]), code
