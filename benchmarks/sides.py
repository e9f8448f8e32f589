"""Runs one workload in two processes, with infersan off and on, a slice at a time."""

import contextlib
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from infersan.dashboards.report import summarize
from infersan.trace.reader import read


class Side:
    """A forked process that advances the workload only when asked, so two never run at once."""

    def __init__(self, workload: Callable[[], Iterator[Any]], mode: str, folder: Path) -> None:
        self.folder = folder
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(workload, mode, folder, theirs))
        self.process.start()
        theirs.close()

    def advance(self) -> Any:
        self._pipe.send(True)
        return self._pipe.recv()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(False)
        self.process.join()


@contextlib.contextmanager
def sides(workload: Callable[[], Iterator[Any]], mode: str) -> Iterator[tuple[Side, Side]]:
    """Yields (off, on). Afterwards, raises unless the second really checked, and cleanly."""
    gc.freeze()  # or each child's collector would copy every page of the imported modules
    with tempfile.TemporaryDirectory() as folder:
        with (
            contextlib.closing(Side(workload, "0", Path(folder, "off"))) as off,
            contextlib.closing(Side(workload, mode, Path(folder, "on"))) as on,
        ):
            yield off, on
        if mode != "0":
            _require_checks(summarize(read(on.folder)))


def _require_checks(report: dict[str, Any]) -> None:
    idle = [rule for rule in ("kv.written", "kv.ownership") if not report["checks"].get(rule)]
    is_whole = not any(gap["invariant"] == "checker" for gap in report["not_covered"])
    if idle or report["violations"] or report["internal_errors"] or not is_whole:
        raise RuntimeError(
            f"not a measurement of a working infersan. Rules that checked nothing: {idle}; "
            f"violations: {report['violations'][:3]}; internal errors: {report['errors']}; "
            f"one checker saw it all: {is_whole}"
        )


def _serve(
    workload: Callable[[], Iterator[Any]], mode: str, folder: Path, pipe: Connection
) -> None:
    os.environ.update(INFERSAN=mode, INFERSAN_DIR=str(folder))
    # Both sides get the same core, as cores differ in speed and in their neighbours.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    slices = workload()
    while pipe.recv():
        pipe.send(next(slices))
