"""Starts and ends an engine's process group, and finds it a port."""

import contextlib
import faulthandler
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path


def end_group(leader: int, grace: float = 10) -> None:
    # SIGTERM first: Python's resource tracker survives it and unlinks vLLM's shared memory.
    deadline = time.monotonic() + grace
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            os.killpg(leader, 0)
        os.killpg(leader, signal.SIGKILL)


def detach(log: Path) -> None:
    """In a forked server: a group of its own, which writes to `log` and ends with the parent."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Under pytest, the streams that loggers hold are not descriptors 1 and 2.
    with log.open("ab") as file:
        for descriptor in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(2)  # pytest's would write to its own terminal
    threading.excepthook = threading.__excepthook__  # pytest's would keep errors out of the log


def _end_with_parent() -> None:
    """A test run that is killed would leave servers behind, and they are never idle."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def free_port() -> int:
    """Below the ports that the kernel hands out: others take many before a server binds it."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10000, 32000)))
            return probe.getsockname()[1]
