"""The Unix socket beside a scheduler's trace, through which `infersan control` reaches it."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec

from infersan.trace.format import CONTROL

EVICT = "evict"  # the other commands are the names of modes
_MOST_BYTES = 1 << 16


class Reply(msgspec.Struct):
    is_done: bool
    lines: list[str]


def listen(trace: Path) -> socket.socket:
    with contextlib.ExitStack() as undo, _address(trace) as address:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(address)
        undo.callback(remove, trace)
        os.chmod(address, 0o600)  # nobody can connect before it listens
        listener.listen()
        listener.setblocking(False)
        undo.pop_all()
    return listener


def remove(trace: Path) -> None:
    with contextlib.suppress(OSError):
        _path(trace).unlink()


def ask(trace: Path, command: str, seconds: float) -> Reply:
    """Raises OSError, which is a TimeoutError if the command was sent and may yet be obeyed."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line, _address(trace) as address:
        line.settimeout(seconds)
        line.connect(address)
        line.send(command.encode())
        if not (answer := line.recv(_MOST_BYTES)):
            raise ConnectionResetError(0, "its checker hung up before it answered")
    return msgspec.json.decode(answer, type=Reply)


def _path(trace: Path) -> Path:
    """Named by the end of the trace's name, which is random."""
    return trace.with_name(trace.stem[-8:] + CONTROL)


@contextlib.contextmanager
def _address(trace: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and a folder's may be longer."""
    folder = os.open(trace.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{_path(trace).name}"
    finally:
        os.close(folder)
