"""Keeps a trace folder under its budget, across restarts and across servers that share it."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from infersan.trace.format import SUFFIX, is_live
from infersan.trace.process import read_process
from infersan.trace.reader import Run

_FULL_SIZE = 20 << 20
_LEAST_SIZE = 64 << 10
_EMPTY_SIZE = 4 << 10  # what an empty file counts for, or a crash loop could leave any number
_LOCK_SECONDS = 5.0
_WORTH = ("clean", "not fully checked", "hazard", "unreadable", "stall", "contained", "corruption")
_OUR_NAME = re.compile(rf".+-\d+-[0-9a-f]{{8}}(\.untraced)?{re.escape(SUFFIX)}(\.tmp)?")


@contextlib.contextmanager
def reserve(directory: Path, run_folder: Path, max_bytes: int) -> Iterator[int]:
    """Makes room and yields the size for a new file, to be allocated before the block ends."""
    wanted = max(min(_FULL_SIZE, max_bytes // 16), _LEAST_SIZE)
    with _turn(directory):
        # Taking half of what is free leaves something for the processes that start next.
        free = _prune(directory, run_folder, max_bytes, 2 * wanted)
        if free < _LEAST_SIZE:
            raise OSError(errno.EDQUOT, "runs in use fill INFERSAN_MAX_DISK", str(directory))
        # The server's own logs and caches may need the rest of a disk that is nearly full.
        disk = shutil.disk_usage(directory)
        if disk.total:  # some network file systems give no size
            free = min(free, disk.free)
        if free < _LEAST_SIZE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield max(min(wanted, free // 2), _LEAST_SIZE)


@contextlib.contextmanager
def _turn(directory: Path) -> Iterator[None]:
    """Lets starting processes count the folder one at a time.

    Only the budget's accuracy depends on it, so a frozen holder, or a file system that cannot
    lock a folder, does not hold up a server.
    """
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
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


def _prune(directory: Path, run_folder: Path, max_bytes: int, needed: int) -> int:
    """Deletes ended runs until `needed` bytes are free, and returns how many are."""
    runs = {folder: _our_files(folder) for folder in directory.iterdir()}
    free = max_bytes - sum(
        size or _EMPTY_SIZE for files in runs.values() for size in files.values()
    )
    if free >= needed:
        return free
    ended = [
        (worth, folder)
        for folder, files in runs.items()
        if files and folder != run_folder and (worth := _worth(files)) is not None
    ]
    for _, folder in sorted(ended):
        if free >= needed:
            break
        with contextlib.suppress(OSError):
            for path, size in runs[folder].items():
                path.unlink(missing_ok=True)
                free += size or _EMPTY_SIZE
            folder.rmdir()  # fails, as it should, if someone left a file of their own there
    return free


def _our_files(folder: Path) -> dict[Path, int]:
    """The trace files in a run's folder, and their sizes."""
    sizes = {}
    with contextlib.suppress(OSError):
        for path in () if folder.is_symlink() else folder.iterdir():
            if _OUR_NAME.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                sizes[path] = status.st_size
    return sizes


def _worth(files: dict[Path, int]) -> tuple[int, int] | None:
    """The rank of the worst that a run shows, and when it started. None if it must stay."""
    processes = []
    for path in files:
        try:
            with path.open("rb") as file:
                if is_live(file):
                    return None
                processes.append(read_process(path, file))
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
    if any(files[process.path] and not process.complete for process in processes):
        shown.add("unreadable")  # damaged, or from a newer version: it may hold anything
    return max(_WORTH.index(each) for each in shown if each in _WORTH), run.started
