"""Closes the traces of processes that could not. On SIGTERM, vLLM kills its own at once."""

import contextlib
import os
import re
import signal
import socket
import time
from pathlib import Path

from infersan.trace import files
from infersan.trace.format import SUFFIX, TraceError, is_live, lay_out, pack_header, read_header

_PATIENCE_SECONDS = 3.0
_MARGIN = 4096  # a frame or a journal's entry may itself end in zeros


def close_all(folder: Path) -> None:
    """For a run's first process as it exits. Leaves alone whatever is live or on another host."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        with contextlib.suppress(OSError, TraceError):  # then it stays, and reads as well
            _close(path, deadline)


def _close(path: Path, deadline: float) -> None:
    with path.open("rb") as file:
        header = read_header(file)
        if header.ended or header.info.get("host") != socket.gethostname():
            return
        while True:
            is_dying = _is_dying(header.info.get("pid"))
            if not is_live(file):
                break
            if not is_dying or time.monotonic() > deadline:
                return
            time.sleep(0.02)
        body = file.read()
        is_replaced = not os.path.samestat(os.fstat(file.fileno()), path.stat())
    if is_replaced or len(body) < sum(length for _, length in header.regions.values()):
        return  # it has closed its own meanwhile; or the damage must stay visible
    parts = {}
    for name, (offset, length) in header.regions.items():
        region = body[offset : offset + length]
        parts[name] = region[: (len(region.rstrip(b"\0")) + _MARGIN) // 8 * 8]
    header.regions = lay_out({name: len(part) for name, part in parts.items()})
    header.ended, header.info["closed_by"] = time.time_ns(), os.getpid()
    files.replace(path, [pack_header(header), *parts.values()])


def _is_dying(pid: object) -> bool:
    """A killed process keeps its lock until the kernel has taken its memory back."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    pending = re.findall(r"(?:SigPnd|ShdPnd):\s*(\w+)", status)
    is_killed = any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending)
    return is_killed or "VmSize" not in status
