"""Keeps up with the live runs under a path."""

import contextlib
import copy
import os
import threading
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from infersan.records import Violation
from infersan.trace.format import KEPT, SUFFIX
from infersan.trace.health import is_serving
from infersan.trace.pauses import PAUSES
from infersan.trace.process import Process, read_counters, read_process
from infersan.trace.reader import Run, join


@dataclass
class Totals:
    """Sums over runs that only grow."""

    counters: Counter[str] = field(default_factory=Counter)
    violations: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and severity
    actions: Counter[str] = field(default_factory=Counter)
    tokens_escaped: int = 0
    affected: int = 0
    last_violation: int = 0  # its time

    def add(self, run: Run) -> None:
        """A violation may be counted and not kept, or kept and not counted: a worker's, whose
        step never ended."""
        counters, kept = run.counters, run.violations
        counted, actions = Counter[tuple[str, str]](), Counter[str]()
        for name, number in counters.items():
            match name.split("/"):
                case ["violations", rule, severity]:
                    counted[rule, severity] = number
                case ["actions", action]:
                    actions[action] = number
        revisions = (r for each in run.processes for r in each.kept if isinstance(r, Violation))
        taken = {(each.id, each.action) for each in revisions if each.action != "reported"}
        self.counters.update(counters)
        self.violations += counted | Counter((each.invariant, each.severity) for each in kept)
        self.actions += actions | Counter(action for _, action in taken)
        self.tokens_escaped += sum(each.tokens_escaped for each in kept)
        self.affected += sum(each.request_count for each in kept if each.severity != "hazard")
        self.last_violation = max([self.last_violation, *(each.time for each in kept)])


class Follower:
    """Thread-safe. Runs that had ended before the first look are left out, unless `past`."""

    def __init__(self, root: Path, *, past: bool = False) -> None:
        self.root = root
        self._skips_ended = not past
        self._lock = threading.Lock()
        self._processes: dict[Path, Process] = {}
        self._ignored: set[Path] = set()
        # A live process's file stays open, so that deleting it does not make a server look down.
        self._held: dict[Path, BinaryIO] = {}
        weakref.finalize(self, _close, self._held)
        self._gone = Totals()  # of runs that retention has deleted
        PAUSES.follow()

    def look(self) -> tuple[list[Run], Totals]:
        """The runs as they are now, oldest first. Never raises: the path may not exist yet."""
        with self._lock:
            paths = self._paths() | self._held.keys()
            self._ignored &= paths
            for path in paths - self._ignored:
                self._refresh(path)
            for path in self._processes.keys() - paths:
                self._processes[path].live = False
            if self._skips_ended:
                self._skips_ended = False
                # A file that is being made has no header yet, and may have no lock.
                for run in join(self._processes.values()):
                    if run.started and not is_serving(run):
                        self._ignored.update(process.path for process in run.processes)
                        self._drop(run)
            for run in join(self._processes.values()):
                if not any(process.path in paths for process in run.processes):
                    self._gone.add(run)
                    self._drop(run)
            runs, totals = join(self._processes.values()), copy.deepcopy(self._gone)
            for run in runs:
                totals.add(run)
            return runs, totals

    def _paths(self) -> set[Path]:
        found = (
            Path(folder, name)
            for folder, _, names in os.walk(self.root)
            for name in names
            if name.endswith(SUFFIX)
        )
        return {path for path in found if os.path.isfile(path)}  # opening a pipe would block

    def _refresh(self, path: Path) -> None:
        known = self._processes.get(path)
        if known and not known.live and (known.started or _is_old(path)):
            return
        file = self._held.pop(path, None)
        if file and known:
            counters = read_counters(file)
            # A trace of an earlier release does not count what it keeps.
            if KEPT in counters and counters[KEPT] == known.counters.get(KEPT):
                self._processes[path] = replace(known, counters=counters)
                self._held[path] = file
                return
        if file is None:
            with contextlib.suppress(OSError):  # the reader says why
                file = path.open("rb", buffering=0)
        fresh = read_process(path, file)
        if file and fresh.live:
            self._held[path] = file
        elif file:
            file.close()
        if fresh.started or not (known and known.started):  # or counters would fall
            self._processes[path] = fresh

    def _drop(self, run: Run) -> None:
        for process in run.processes:
            del self._processes[process.path]


def _close(held: dict[Path, BinaryIO]) -> None:
    for file in held.values():
        file.close()


def _is_old(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime > 60
    except OSError:
        return True
