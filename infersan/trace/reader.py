"""Finds the runs under a path, and joins the processes of each."""

import os
import socket
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from infersan.records import (
    Audit,
    Control,
    Decodes,
    Duty,
    FixState,
    Gap,
    InternalError,
    Record,
    Request,
    Victim,
    Violation,
)
from infersan.trace.duties import neglected
from infersan.trace.format import CLOSED, DELETED, RETIRED, SUFFIX, VICTIMS, TraceError
from infersan.trace.incidents import Incident, group
from infersan.trace.process import CAUGHT_UP, CORE, Process, read_process

__all__ = ["Process", "Run", "TraceError", "read"]

_R = TypeVar("_R", bound=Record)
_UNCLOSED = Gap(
    "checker",
    "it never closed its trace, as when it is killed together with its engine, "
    "so the last moments were not checked",
    missed=True,
)
_UNSUCCEEDED = Gap("checker", "it was given up, and no other has taken its place", missed=True)


@dataclass
class Run:
    """One start of a server, with all its processes."""

    id: str
    processes: list[Process] = field(default_factory=list)
    left_out: list[Violation] = field(default_factory=list)  # by a span of time

    @property
    def started(self) -> int:
        return min((process.started for process in self.processes if process.started), default=0)

    @property
    def live(self) -> bool:
        return any(process.live for process in self.processes)

    @property
    def files_by_process(self) -> list[list[Process]]:
        """Each checker that a process has had wrote a file. The oldest comes first."""
        files: dict[object, list[Process]] = {}
        for each in self.processes:
            files.setdefault(each.info.get("journal", each.path), []).append(each)
        return [*files.values()]

    @property
    def cores(self) -> list[Process]:
        """The latest file of each engine core."""
        return [its[-1] for its in self.files_by_process if its[-1].info.get("role") == CORE]

    @property
    def violations(self) -> list[Violation]:
        """Each violation once, at its highest revision, oldest first."""
        revisions = sorted(self._kept(Violation), key=lambda violation: violation.revision)
        latest = {violation.id: violation for violation in revisions}
        return sorted(latest.values(), key=lambda violation: (violation.time, violation.step))

    @property
    def incidents(self) -> list[Incident]:
        """Their ids are the same whatever is left out."""
        found, left_out = group([*self.violations, *self.left_out]), {v.id for v in self.left_out}
        for incident in found:
            incident.violations = [v for v in incident.violations if v.id not in left_out]
        return [incident for incident in found if incident.violations]

    @property
    def counters(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for process in self.processes:
            total.update(process.counters)
        return total

    @property
    def gaps(self) -> list[Gap]:
        """With those that a process was killed too soon to notice itself."""
        gaps = self._kept(Gap)
        if any(_is_unclosed(files[-1]) for files in self.files_by_process):
            gaps.append(_UNCLOSED)
        if any(files[-1].counters.get(RETIRED) for files in self.files_by_process):
            gaps.append(_UNSUCCEEDED)
        for process in self.processes:
            duties = [each for each in process.kept if isinstance(each, Duty)]
            excused = {each.invariant for each in process.kept if isinstance(each, Gap)}
            gaps += [gap for gap in neglected(duties, process.counters, excused) if gap not in gaps]
        return [g for g in gaps if g.missed or Gap(g.invariant, g.reason, True) not in gaps]

    @property
    def rules(self) -> list[str]:
        """Those that it was meant to run. Empty for a trace of a release that did not say."""
        return list(dict.fromkeys(duty.invariant for duty in self._kept(Duty)))

    @property
    def is_fully_checked(self) -> bool:
        """The counters stand in for notes that found no room."""
        counters = self.counters
        failures = counters["internal_errors"] or counters["missed"] or self.errors
        return not (failures or any(gap.missed for gap in self.gaps))

    @property
    def errors(self) -> list[InternalError]:
        return self._kept(InternalError)

    @property
    def fixes(self) -> list[FixState]:
        """A deferred fix counts as such only if no process went on to probe it."""
        states = self._kept(FixState)
        probed = {state.name for state in states if not state.is_deferred}
        return [state for state in states if not (state.is_deferred and state.name in probed)]

    @property
    def controls(self) -> list[Control]:
        return sorted(self._kept(Control), key=lambda control: control.time)

    def info(self, key: str) -> str:
        """Of the first process that has it."""
        return next((str(each.info[key]) for each in self.processes if key in each.info), "")

    @property
    def mode(self) -> str:
        """As it is now. Engines that differ are joined by commas."""
        return ",".join(sorted({each.mode for each in self.cores})) or self.info("mode")

    @property
    def problems(self) -> list[str]:
        return [f"{each.path}: {problem}" for each in self.processes for problem in each.problems]

    def records(self) -> Iterator[Record]:
        """The history of each process in turn, oldest first within each."""
        for process in self.processes:
            for record in process.records():
                yield from record.steps() if isinstance(record, Decodes) else (record,)

    def requests(self) -> Iterator[Request]:
        """The summaries of each scheduler's requests in turn. They outlive the steps."""
        return (r for each in self.processes for r in each.requests() if isinstance(r, Request))

    def audits(self) -> Iterator[Audit]:
        records = (record for each in self.processes for record in each.requests("audit"))
        return (record for record in records if isinstance(record, Audit))

    def victims(self) -> tuple[list[Victim], int]:
        """Each at its last revision, and how many more were written and are gone."""
        latest, gone = {}, 0
        for process in self.processes:
            written, numbers = process.counters.get(VICTIMS, 0), set()
            for v in process.victims():
                latest[v.violation, v.request, v.serial, v.role] = v
                numbers.add(v.number)
            # The last may have been counted a moment before it was written.
            gone += max(0, written - process.live - sum(0 < n <= written for n in numbers))
        return [*latest.values()], gone

    def _kept(self, kind: type[_R]) -> list[_R]:
        """The records of one kind; once each, though every rank may have written the same."""
        kept = (record for process in self.processes for record in process.kept)
        return list({repr(each): each for each in kept if isinstance(each, kind)}.values())


def read(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], patience: float = 2.0
) -> list[Run]:
    """The runs in a file, or at any depth under a folder, oldest first.

    With `more` paths, such as the folders of several hosts, the parts of a run are joined.
    This host's live checkers get `patience` seconds to catch up with what their engines have done.
    Raises TraceError if a path itself cannot be opened. Damage further in is in `Run.problems`.
    """
    processes: dict[tuple[str, str], Process] = {}
    asked, deadline = time.time_ns(), time.monotonic() + patience
    for root in (path, *more):
        for process in _processes(Path(root)):
            while _lags(process, asked) and time.monotonic() < deadline:
                time.sleep(0.01)
                process = read_process(process.path)
            # A run that was also copied elsewhere under the paths counts once.
            processes.setdefault((process.run, process.path.name), process)
    return join(processes.values())


def join(processes: Iterable[Process]) -> list[Run]:
    """Oldest first."""
    runs: dict[str, Run] = {}
    for process in sorted(processes, key=lambda process: process.started):
        runs.setdefault(process.run, Run(process.run)).processes.append(process)
    return sorted(runs.values(), key=lambda run: run.started)


def _is_unclosed(process: Process) -> bool:
    """An earlier release had no checker, and so no backlog. The copy of a deleted trace is not
    locked even while its checker runs, and has a gap of its own."""
    is_over = "checker" in process.info and not process.live
    is_closed = process.ended or process.counters.get(CLOSED)
    return is_over and not is_closed and DELETED not in process.kept


def _lags(process: Process, moment: int) -> bool:
    is_here = process.info.get("host") == socket.gethostname()
    is_other = process.info.get("checker", os.getpid()) != os.getpid()
    return process.live and is_here and is_other and process.counters.get(CAUGHT_UP, 0) < moment


def _processes(root: Path) -> Iterator[Process]:
    try:
        if root.is_file():
            yield read_process(root)
            return
        os.scandir(root).close()
    except OSError as error:
        raise TraceError(f"cannot read {root}: {error.strerror}") from None

    refused: list[OSError] = []
    for folder, subfolders, names in os.walk(root, onerror=refused.append):
        subfolders.sort()
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(SUFFIX)):
            # Opening a pipe would block. A file that is listed but cannot be examined is reported.
            if os.path.isfile(path) or not os.path.exists(path):
                process = read_process(path)
                # A starting server may have deleted an old run since it was listed.
                if process.complete or path.name in _names(folder):
                    yield process
    for failure in refused:
        path = Path(failure.filename)
        # Another user's run could hold violations. The root of a volume always has lost+found.
        if isinstance(failure, PermissionError) and path.name != "lost+found":
            yield Process(path, path.name, problems=[str(failure.strerror)], complete=False)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
