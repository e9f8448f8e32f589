"""What the cases over NCCL share, whichever engine they serve: limits, a freeze and the verdict."""

import contextlib
import time
from typing import Any

import psutil

Outcome = tuple[bool, str]

LIMIT, FAULT_SECONDS = 5, 8
PROMISED = LIMIT + 2
STALL, SEQUENCE = "collective.stall", "collective.sequence"
DEVICE = "its device has stopped"
ENV = {
    "INFERSAN_STALL_SECONDS": str(LIMIT),
    "LAB_FAULT_SECONDS": str(FAULT_SECONDS),
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def freeze(server: int) -> int:
    """Stops the children of that process for a while, wherever they are, and returns when."""
    processes = psutil.Process(server).children(recursive=True)
    began = time.time_ns()
    for act in psutil.Process.suspend, psutil.Process.resume:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
        time.sleep(FAULT_SECONDS * (act is psutil.Process.suspend))
    return began


def judged(found: list[dict[str, Any]], rule: str, word: str, rank: int, at: int) -> Outcome:
    if not (named := of(found, rule)):
        return False, described(found)
    delay = (named[0]["time"] - at) / 1e9
    passed = word in named[0]["message"] and delay <= PROMISED
    culprits = (each["ranks"] for each in found if each["invariant"] in (STALL, SEQUENCE))
    passed &= all(ranks == [rank] for ranks in culprits)
    return passed, f"after {delay:.1f} s: {described(found, details=not passed)}"


def of(found: list[dict[str, Any]], rule: str) -> list[dict[str, Any]]:
    return [each for each in found if each["invariant"] == rule]


def described(found: list[dict[str, Any]], *, details: bool = False) -> str:
    said = (
        f"{each['invariant']} {each['ranks']} {each['action']}: {each['message']}"
        + "".join(f" | {line[:240]}" for line in each["details"] * details)
        for each in found
    )
    return " || ".join(said) or "no violation"
