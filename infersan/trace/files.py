"""Makes a trace's files and folders, for their owner alone whatever the umask."""

import contextlib
import fcntl
import os
import re
import socket
from pathlib import Path
from typing import BinaryIO

from infersan.trace.format import SUFFIX


def new_path(directory: Path, run: str, ending: str = SUFFIX) -> Path:
    name = f"{_file_name(socket.gethostname())}-{os.getpid()}-{os.urandom(4).hex()}{ending}"
    return directory / _file_name(run) / name


def make_folder(folder: Path) -> None:
    """With its missing parents. One that exists keeps its mode."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        if not folder.is_dir():
            raise
    else:
        with contextlib.suppress(OSError):  # some file systems have no modes
            folder.chmod(0o700)


def create(path: Path) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags, 0o600)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o600)
        return descriptor

    return open(path, "x+b", opener=opener)


def replace(path: Path, parts: list[bytes]) -> None:
    """A reader sees the old file or the new one, whole."""
    draft = path.with_name(path.name + ".tmp")
    file = create(draft)
    try:
        with file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def create_locked(path: Path, undo: contextlib.ExitStack) -> BinaryIO:
    """A live process's file. `undo` removes it, and its folder if that is then empty."""
    make_folder(path.parent)
    undo.callback(_remove, path)
    file = undo.enter_context(create(path))
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()


def _file_name(text: str) -> str:
    return re.sub(r"^\.|[^\w.-]", "_", text, flags=re.ASCII)[:100] or "_"
