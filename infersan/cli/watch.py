"""Follow a trace folder: print violations as they come, and serve /metrics and /health."""

import argparse
import contextlib
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

from infersan import settings
from infersan.dashboards.alerts.announcer import Announcer
from infersan.dashboards.metrics import health
from infersan.dashboards.text import as_json, conclusion, describe, printable
from infersan.errors import UsageError
from infersan.records import Violation
from infersan.trace.follower import Follower
from infersan.trace.reader import Run

_HOST, _PORT = "127.0.0.1", 9464
_PERIOD_SECONDS = 0.25
# A worker's own record is followed within a step by the scheduler's, which has the action.
_GRACE_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a trace folder, which need not exist yet (default: INFERSAN_DIR)",
    )
    parser.add_argument(
        "--listen",
        default=f"{_HOST}:{_PORT}",
        metavar="[HOST:]PORT",
        help="where to serve, or `off` (default: %(default)s)",
    )
    parser.add_argument("--all", action="store_true", help="include runs that have already ended")
    parser.add_argument("--json", action="store_true", help="print violations as JSON Lines")
    parser.epilog = "/health answers 503 while a server is stalled or frozen, or none is live."


def run(args: argparse.Namespace) -> tuple[str, int]:
    from infersan.dashboards.metrics.sidecar import Sidecar

    root = _folder(args.path)
    follower = Follower(root, past=args.all)
    printer = _Printer(root, args.json)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if address := _address(args.listen):
        try:
            sidecar = Sidecar(*address, follower)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot listen on {args.listen}: {cause}") from None
        threading.Thread(target=sidecar.serve_forever, daemon=True).start()
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        _say(f"serving /health and /metrics on http://{host}:{sidecar.server_address[1]}")
    _say(f"watching {root}" + ("" if root.exists() else ", which does not exist yet"))
    while True:
        last = stop.is_set()  # before the look, which must see all that came before the signal
        printer.show(follower.look()[0], last=last)
        if last:
            printer.announcer.flush(3)
            return "", 0
        stop.wait(_PERIOD_SECONDS)


class _Printer:
    def __init__(self, root: Path, as_lines: bool) -> None:
        log = logging.getLogger("infersan.watch")
        # Violations are printed. Only the announcer's own warnings go to the log.
        log.addFilter(lambda record: record.levelno == logging.WARNING)
        self.announcer = Announcer.from_environment(log, root)
        self._as_lines = as_lines
        self._shown: dict[str, dict[str, bool]] = {}  # by run and id: whether it had its count
        self._status = ""
        self._problems: dict[str, int] = {}  # with the looks in a row that saw each

    def show(self, runs: list[Run], *, last: bool) -> None:
        self._shown = {run.id: self._shown.get(run.id, {}) for run in runs}
        now = time.time_ns()
        for run in runs:
            for violation in run.violations:
                is_due = (
                    violation.revision
                    or abs(now - violation.time) > _GRACE_SECONDS * 1e9
                    or last
                    or not run.live
                )
                shown, is_counted = self._shown[run.id], violation.escaped is not None
                if is_due and violation.id not in shown:
                    shown[violation.id] = is_counted
                    self._print(violation)
                elif is_counted and shown.get(violation.id) is False:
                    shown[violation.id] = True
                    _say(conclusion(violation))
        # A file that is being made passes for a damaged one, for a moment.
        self._problems = {p: self._problems.get(p, 0) + 1 for run in runs for p in run.problems}
        for problem, looks in self._problems.items():
            if looks == 2 or (last and looks == 1):
                _say(problem)
        verdict = health.judge(runs)
        if verdict.status != self._status:
            self._status = verdict.status
            _say(f"{verdict.status}: {verdict.reason}")
            if verdict.status == "frozen":  # which cannot raise an alert itself
                self._print(frozen := _as_violation(verdict))
                assert verdict.culprit is not None
                self.announcer.announce(frozen, str(verdict.culprit.process.info.get("host")))

    def _print(self, violation: Violation) -> None:
        text = f"run {printable(violation.run)}: {describe(violation)}"
        # The routes go on being served though nobody reads the output.
        with contextlib.suppress(OSError):
            line = json.dumps(as_json(violation)) if self._as_lines else text
            os.write(sys.stdout.fileno(), f"{line}\n".encode(errors="backslashreplace"))


def _as_violation(verdict: health.Health) -> Violation:
    assert verdict.culprit is not None
    process, now = verdict.culprit.process, time.time_ns()
    return Violation(
        id=f"frozen-{process.info.get('pid')}-{now}",
        revision=1,
        time=now,
        invariant="step.progress",
        severity="stall",
        run=process.run,
        engine=verdict.culprit.engine or 0,
        step=process.counters.get("steps", 0),
        requests=[],
        ranks=[],
        message=verdict.reason,
        expected="a heartbeat about every second",
        actual="none",
        details=["the process is stopped, or a call in it holds Python's interpreter lock"],
    )


def _folder(path: str | None) -> Path:
    root = Path(os.path.expanduser(path)) if path else settings.directory()
    try:
        os.scandir(root).close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UsageError(f"cannot watch {root}: {error.strerror}") from None
    return root


def _address(text: str) -> tuple[str, int] | None:
    word = text.strip().lower().removeprefix("http://").rstrip("/")
    if word in ("off", "none", "no"):
        return None
    match = re.fullmatch(r"(?:(?:\[([0-9a-f:.]+)\]|([^:\s]*)):)?([0-9]{1,5})", word)
    if not match or int(match[3]) > 65535:
        raise UsageError(
            f"--listen: {text!r} is not valid. Use PORT, HOST:PORT, [IPV6]:PORT or off."
        )
    return match[1] or match[2] or _HOST, int(match[3])


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"infersan: {printable(text)}", file=sys.stderr, flush=True)
