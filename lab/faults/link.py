"""A bad network under NIXL's Python agent, for the reads of chosen requests.

Loopback delivers within a millisecond, so a link is slowed by posting the real read late. All that
is above NIXL's bindings sees a handle that is in progress, and then bytes that arrive unasked.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STRUCK = "lab fault struck:"
OPEN = "open-links"  # a file in LAB_LINK, with one request id a line
SLOW_SECONDS = 2

# Gives the link and the request of the read that is being posted, if its link is bad.
Condition = Callable[[], tuple[str, str] | None]


def strike(fault: str, request: str) -> None:
    """Faults strike in a server's processes, so the proof goes to its log."""
    print(STRUCK, fault, request, file=sys.stderr, flush=True)


def install(condition: Condition) -> None:
    from vllm.distributed.nixl_utils import NixlWrapper

    bindings = sys.modules[NixlWrapper.__module__].nixlBind
    compiled = bindings.nixlAgent

    def agent(name: str, config: Any) -> _Network:
        # In microseconds. At 0, NIXL's progress threads spin and starve a small machine.
        config.pthrDelay = 5000
        return _Network(compiled(name, config), condition)

    bindings.nixlAgent = agent


def await_unseen(agent: Any, handle: Any) -> None:
    """Waits for a read without a call to the Python agent, so that no hook sees a wait."""
    while agent.agent.getXferStatus(handle._handle).name == "NIXL_IN_PROG":
        time.sleep(0.001)


class _Network:
    """Stands in for the compiled agent, whose method names these are."""

    def __init__(self, real: Any, condition: Condition) -> None:
        self._real = real
        self._condition = condition
        self._bindings = sys.modules[type(real).__module__]
        self._lock = threading.Lock()  # the agent is not made for two threads
        self._unposted: dict[int, tuple[str, str]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def postXferReq(self, handle: int, *rest: Any) -> Any:
        with self._lock:
            if not (bad := self._condition()):
                return self._real.postXferReq(handle, *rest)
            if bad[0] == "prompt_link":  # NIXL may finish in this call, and then there is no race
                self._real.postXferReq(handle, *rest)
                return self._bindings.NIXL_IN_PROG
            self._unposted[handle] = bad
        strike(*bad)
        if bad[0] in ("slow_link", "held_link"):
            threading.Thread(target=self._post_late, args=(bad, handle, rest), daemon=True).start()
        return self._bindings.NIXL_IN_PROG

    def getXferStatus(self, handle: int) -> Any:
        with self._lock:
            if handle not in self._unposted:
                return self._real.getXferStatus(handle)
            if self._unposted[handle][0] == "broken_link":
                raise self._bindings.nixlBackendError("NIXL_ERR_BACKEND")
            return self._bindings.NIXL_IN_PROG

    def releaseXferReq(self, handle: int) -> Any:
        with self._lock:
            self._unposted.pop(handle, None)  # releasing a handle cancels its read
            return self._real.releaseXferReq(handle)

    def _post_late(self, bad: tuple[str, str], handle: int, rest: tuple[Any, ...]) -> None:
        link, request = bad
        if link == "slow_link":
            time.sleep(SLOW_SECONDS)
        else:
            opened = Path(os.environ["LAB_LINK"], OPEN)
            while not (opened.exists() and request.startswith(tuple(opened.read_text().split()))):
                time.sleep(0.01)
        with self._lock:
            if self._unposted.get(handle) is bad:  # a released handle's address may be used again
                del self._unposted[handle]
                self._real.postXferReq(handle, *rest)
        strike("late_read", request)
