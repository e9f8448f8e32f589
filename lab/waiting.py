"""Waits for what another process does in its own time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(look: Callable[[], T], timeout: float = 30) -> T:
    """The first true value of `look`, or its last one."""
    deadline = time.monotonic() + timeout
    while not (value := look()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value
