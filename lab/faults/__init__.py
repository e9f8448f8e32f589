"""Defects to put into the real engine. Each is a function that patches the current process.

They strike requests whose id contains "victim" (and "neighbour", where it takes two), once,
unless `LAB_FAULT_TIMES` says how often. `fired` shows that a fault really struck.
"""

import os
from collections import Counter
from typing import Any

import wrapt

fired: Counter[str] = Counter()


def strikes(name: str) -> bool:
    if fired[name] >= int(os.environ.get("LAB_FAULT_TIMES", "1")):
        return False
    fired[name] += 1
    return True


def named(ids: Any, name: str = "victim") -> str | None:
    return next((request for request in ids if request and name in request), None)


def patch(target: str) -> Any:
    """Decorates a wrapt wrapper, and puts it around `module:Class.method`."""
    return wrapt.patch_function_wrapper(*target.split(":"))
