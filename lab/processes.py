"""Ends what is left of an engine's process group."""

import contextlib
import os
import signal
import time


def end_group(leader: int, grace: float = 10) -> None:
    # SIGTERM first: Python's resource tracker survives it and unlinks vLLM's shared memory.
    deadline = time.monotonic() + grace
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            os.killpg(leader, 0)
        os.killpg(leader, signal.SIGKILL)
