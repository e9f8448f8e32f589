"""Show a live server's state, change its mode, or evict what is known to be spoiled."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from infersan import settings
from infersan.cli.selection import add_run, by_id
from infersan.dashboards import status
from infersan.dashboards.text import printable
from infersan.errors import UsageError
from infersan.settings import Mode
from infersan.trace import sockets
from infersan.trace.health import is_serving
from infersan.trace.process import Process
from infersan.trace.reader import read
from infersan.trace.sockets import EVICT, Reply

_SECONDS = 15.0


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    helps = {
        "status": "the mode, version, fixes, coverage and last violation",
        "mode": "switch between `report` and `contain`",
        EVICT: "take all that is known to be spoiled out of the prefix cache",
    }
    for name, text in helps.items():
        command = commands.add_parser(name, help=text, description=text)
        if name == "mode":
            command.add_argument("mode", metavar="MODE", help="report or contain")
        where = "the servers' trace folder (default: INFERSAN_DIR)"
        command.add_argument("path", nargs="?", metavar="PATH", help=where)
        add_run(command)
        command.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = (
        "Exit codes: 0 done; 1 a server refused or could not be reached; 2 bad usage; "
        "3 no server is live."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    command = _mode(args.mode) if args.action == "mode" else args.action
    path = os.path.expanduser(args.path or settings.directory())
    found = read(path)
    runs = by_id([each for each in found if is_serving(each)], args.run)
    cores = [core for each in runs for core in each.cores]
    if not (runs if command == "status" else cores):
        if problems := [problem for each in found for problem in each.problems if not each.started]:
            raise UsageError(f"cannot read {problems[0]}; run this as the server's user")
        said = f"No live server with INFERSAN on is writing to {printable(str(path))}."
        return "[]" if args.json else said, 3
    if command == "status":
        if args.json:
            return json.dumps([*map(status.summarize, runs)], indent=2), 0
        return "\n\n".join(map(status.render, runs)), 0

    with ThreadPoolExecutor(len(cores)) as pool:
        replies = [*zip(cores, pool.map(partial(_ask, command), cores), strict=True)]
    code = int(not all(reply.is_done for _, reply in replies))
    if args.json:
        rows = [{"run": core.run, "done": r.is_done, "said": r.lines} for core, r in replies]
        return json.dumps(rows, indent=2), code
    lines = (
        f"Run {core.run}, {line}" if reply.is_done else f"Run {core.run}: not done: {line}"
        for core, reply in replies
        for line in reply.lines
    )
    return "\n".join(map(printable, lines)), code


def _mode(word: str) -> str:
    mode = settings.MODES.get(word.strip().lower()) if word.strip() else None
    if mode is None:
        raise UsageError(f"{word!r} is not a mode. Use report or contain")
    if mode not in (Mode.REPORT, Mode.CONTAIN):
        raise UsageError(f"`{mode.value}` takes a restart. A live server can report or contain")
    return str(mode.value)


def _ask(command: str, core: Process) -> Reply:
    where = f"pid {core.info.get('pid')} on {core.info.get('host')}"
    try:
        return sockets.ask(core.path, command, _SECONDS)
    except TimeoutError:
        why = f"{where} gave no answer in {_SECONDS:.0f} s. It may still obey: see `control status`"
    except PermissionError:
        why = f"only the user of {where} may control it"
    except FileNotFoundError:
        why = f"{where} has no socket: it is starting, or its infersan is older, or see its log"
    except OSError as error:
        why = f"cannot reach {where}: {error.strerror}. Run this on that host, or try again"
    return Reply(False, [why])
