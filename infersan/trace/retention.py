"""Keeps a trace folder under its budget, across restarts and across servers that share it.

Each process's own file has a fixed size, and comes first. The segments of all archives share the
rest, so a scheduler gets more of it than a worker simply by writing more.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from infersan.trace import files, sockets
from infersan.trace.format import REQUESTS, STEPS, SUFFIX, VICTIMS, is_live
from infersan.trace.process import read_process
from infersan.trace.reader import Run

_FULL_SIZE = 20 << 20
_LEAST_SIZE = 64 << 10
_EMPTY_SIZE = 4 << 10  # what an empty file counts for, or a crash loop could leave any number
_SHARES = {STEPS: 3, REQUESTS: 7, VICTIMS: 10}  # of the segments' room, of which none is left idle
_OWN_FILES_SHARE = 3 / 8  # of the budget; past it, ended runs with no finding give way to segments
_WORTH = ("clean", "not fully checked", "hazard", "unreadable", "stall", "contained", "corruption")
_OUR_NAME = re.compile(
    rf".+-\d+-[0-9a-f]{{8}}(?:\.untraced)?{re.escape(SUFFIX)}(?:\.tmp|\.({'|'.join(_SHARES)})-\d+)?"
)


class _File(NamedTuple):
    modified: int
    path: str
    size: int  # what it counts for
    archive: str | None  # None unless it is a segment


_Runs = dict[Path, list[_File]]


@contextlib.contextmanager
def reserve(directory: Path, run_folder: Path, max_bytes: int) -> Iterator[int]:
    """Makes room and yields the size for a new file, to be allocated before the block ends."""
    wanted = max(min(_FULL_SIZE, max_bytes // 16), _LEAST_SIZE)
    with _turn(directory, 5.0):
        # Taking half of what is free leaves something for the processes that start next.
        runs = _survey(directory, max_bytes)
        free = max_bytes - _prune(runs, run_folder, max_bytes - 2 * wanted, _WORTH[-1])
        _expire(runs, free - wanted)
        if free < _LEAST_SIZE:
            raise OSError(errno.EDQUOT, "runs in use fill INFERSAN_MAX_DISK", str(directory))
        # The server's own logs and caches may need the rest of a disk that is nearly full.
        disk = shutil.disk_usage(directory)
        if disk.total:  # some network file systems give no size
            free = min(free, disk.free)
        if free < _LEAST_SIZE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield max(min(wanted, free // 2), _LEAST_SIZE)


def create_segment(directory: Path, max_bytes: int, path: Path) -> int:
    """Makes room for a segment, makes it, and returns how large it may get: 0 if there is none."""
    size = _segment_size(max_bytes)
    with _turn(directory, 0.1):
        runs = _survey(directory, max_bytes)
        total = sum(file.size for found in runs.values() for file in found)
        most = int(max_bytes * _OWN_FILES_SHARE) if total + size > max_bytes else max_bytes
        room = max_bytes - _prune(runs, path.parent, most, "not fully checked")
        # The server's own logs and caches need the disk too, whatever the budget.
        disk, held = shutil.disk_usage(directory), sum(f.size for f in _segments(runs))
        spare = (held + disk.free) // 2 if disk.total else room
        _expire(runs, min(room, spare) - size)
        if room < size:
            return 0
        if spare < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        files.create(path).close()
    return size


def _segment_size(max_bytes: int) -> int:
    return max(min(max_bytes // 512, 16 << 20), min(max_bytes // 64, 64 << 10))


@contextlib.contextmanager
def _turn(directory: Path, seconds: float) -> Iterator[None]:
    """Lets processes count the folder one at a time.

    Only the budget's accuracy depends on it, so a frozen holder, or a file system that cannot
    lock a folder, does not hold up a server.
    """
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.005)
                continue
            except OSError:
                pass
            break
        yield
    finally:
        os.close(descriptor)


def _survey(directory: Path, max_bytes: int) -> _Runs:
    """Our files, by their run's folder. A segment counts for all that it may grow to."""
    runs: _Runs = {}
    for folder in directory.iterdir():
        with contextlib.suppress(OSError):
            for entry in [] if folder.is_symlink() else list(os.scandir(folder)):
                name = _OUR_NAME.fullmatch(entry.name)
                if name and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    least = _segment_size(max_bytes) if name[1] else 0
                    size = max(status.st_size, least) or _EMPTY_SIZE
                    file = _File(status.st_mtime_ns, entry.path, size, name[1])
                    runs.setdefault(folder, []).append(file)
    return runs


def _segments(runs: _Runs) -> list[_File]:
    return [file for found in runs.values() for file in found if file.archive]


def _expire(runs: _Runs, room: int) -> None:
    """Deletes segments until they fit, the oldest of the kind that is furthest over its share."""
    newest_first = sorted(_segments(runs), reverse=True)
    kinds = {kind: [file for file in newest_first if file.archive == kind] for kind in _SHARES}
    used = {kind: sum(file.size for file in found) for kind, found in kinds.items()}
    while sum(used.values()) > max(room, 0):
        kind = max(used, key=lambda kind: used[kind] / _SHARES[kind])
        oldest = kinds[kind].pop()
        used[kind] -= oldest.size
        with contextlib.suppress(OSError):
            os.unlink(oldest.path)


def _prune(runs: _Runs, run_folder: Path, most: int, dearest: str) -> int:
    """Deletes ended runs that are worth no more than `dearest`, until the processes' own files
    take at most `most` bytes. Returns how many they take."""
    own = {folder: [file for file in found if not file.archive] for folder, found in runs.items()}
    used = sum(file.size for found in own.values() for file in found)
    if used <= most:
        return used
    ended = [
        (worth, folder)
        for folder, found in own.items()
        if found and folder != run_folder and (worth := _worth(found)) is not None
    ]
    for (rank, _), folder in sorted(ended):
        if used <= most or rank > _WORTH.index(dearest):
            break
        with contextlib.suppress(OSError):
            for file in runs.pop(folder):
                Path(file.path).unlink(missing_ok=True)
                sockets.remove(Path(file.path))  # of a checker that was killed
                used -= 0 if file.archive else file.size
            folder.rmdir()  # fails, as it should, if someone left a file of their own there
    return used


def _worth(found: list[_File]) -> tuple[int, int] | None:
    """The rank of the worst that a run shows, and when it started. None if it must stay."""
    processes, is_unreadable = [], False
    for path in (Path(file.path) for file in found):
        try:
            with path.open("rb") as file:
                if is_live(file):
                    return None
                processes.append(process := read_process(path, file))
                is_unreadable |= not process.complete and path.stat().st_size > 0
        except OSError:
            return None
    run = Run("", processes)
    shown = {"clean" if run.is_fully_checked else "not fully checked"}
    for violation in run.violations:
        is_contained = violation.severity == "corruption" and violation.action != "reported"
        shown.add("contained" if is_contained and not violation.escaped else violation.severity)
    # A severity may have been counted and found no room.
    counted = {name.split("/")[-1] for name in run.counters if name.startswith("violations/")}
    shown |= counted - {violation.severity for violation in run.violations}
    if is_unreadable:
        shown.add("unreadable")  # damaged, or from a newer version: it may hold anything
    return max(_WORTH.index(each) for each in shown if each in _WORTH), run.started
