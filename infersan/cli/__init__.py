"""The `infersan` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from infersan import __version__
from infersan.cli import (
    affected,
    alert,
    assets,
    control,
    doctor,
    export,
    listing,
    probe,
    report,
    runbook,
    verify,
    view,
    watch,
)
from infersan.dashboards.text import printable
from infersan.errors import UsageError
from infersan.instrument.topology import TopologyError
from infersan.settings import SettingsError
from infersan.trace.reader import TraceError

_COMMANDS = {
    "report": report,
    "affected": affected,
    "control": control,
    "view": view,
    "export": export,
    "watch": watch,
    "list": listing,
    "doctor": doctor,
    "probe": probe,
    "verify": verify,
    "runbook": runbook,
    "alert": alert,
    "assets": assets,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="infersan",
        description="Reads what infersan recorded. To record, run: INFERSAN=1 vllm serve MODEL",
    )
    parser.add_argument("--version", action="version", version=f"infersan {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)

    # A command returns its text, so that its exit code stands even if nobody reads to the end.
    try:
        output, code = _COMMANDS[args.command].run(args)
    except (TraceError, TopologyError, UsageError, SettingsError) as error:
        print(f"infersan: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(output, end="\n" if output else "", flush=True)
    except OSError as error:
        # Otherwise the interpreter's own flush at exit fails again, aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"infersan: cannot write the output: {error.strerror}", file=sys.stderr)
            return 2
    return int(code)
