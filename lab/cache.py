"""Folders that are built once and shared by every checkout on the machine.

Standard library only: the scripts import this before anything is installed.
"""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def root() -> Path:
    if chosen := os.environ.get("LAB_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "infersan" / "engines"


def cached(name: str, inputs: Iterable[str], build: Callable[[Path], None]) -> Path:
    """Returns the folder that `build` filled for these inputs, building it if need be.

    A virtual environment cannot be moved, so the folder is built in place and marked when whole.
    """
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:12]
    folder = root() / f"{name}-{key}"
    ready = folder / ".ready"
    if ready.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"waiting for another process to build {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        # An installer that outlives a killed parent must keep others out of the folder.
        os.set_inheritable(lock.fileno(), True)
        if not ready.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            ready.touch()
    return folder


def progress(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)
