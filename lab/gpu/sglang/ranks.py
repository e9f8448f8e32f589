"""Two ranks on one card, over NCCL. The healthy control comes first, and last a fault that the
server does not survive."""

import os
import re
import time
from functools import partial
from pathlib import Path
from typing import Any

from lab.engines.processes import free_port
from lab.gpu import hangs
from lab.gpu.catalog import ON_CPU, PROGRESS
from lab.gpu.hangs import DEVICE, SEQUENCE, STALL, Outcome, described, judged
from lab.gpu.sglang.faults import struck
from lab.gpu.sglang.sides import CONTAIN, FAULTS, Seen, servers
from lab.models import prompt, wide
from lab.sglang.server import TP, Server, reply
from lab.waiting import eventually

_COLLECTIVES = "lab.sglang.faults.collectives"
# With the word that the stall's message must have.
_HANGS = {
    "slow": "slow",
    "stuck-decoding": DEVICE,
    "stuck_inside-decoding": DEVICE,
    "skipped": "skipped",
}


def two_ranks() -> Seen:
    folder = Path(os.environ["INFERSAN_DIR"]).parent
    patches = [FAULTS["LAB_FAULT"], f"{_COLLECTIVES}:install"]
    patches += [f"{_COLLECTIVES}:on_device"] * (not ON_CPU)
    env = {**CONTAIN, **FAULTS, **hangs.ENV, "LAB_FAULT": ",".join(patches), "LAB_FAULT_RANK": "1"}
    env |= {"INFERSAN_DIR": str(folder / "0/trace"), "LAB_STORE": str(folder / "store")}
    env["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"  # others use the card too
    flags = TP, "--nnodes=2", f"--dist-init-addr=127.0.0.1:{free_port()}"
    # A prefill that is slow, or skips a call, cannot be a graph's.
    flags += f"--nccl-port={free_port()}", "--disable-prefill-cuda-graph"
    nodes = {n: ((*flags, f"--node-rank={n}"), env | {"NCCL_HOSTID": f"host-{n}"}) for n in "01"}
    with servers(wide.llama(), **nodes) as started:
        head, other = started.values()
        seen: Seen = {"healthy": _healthy(head)}
        print(PROGRESS, seen, flush=True)
        seen |= struck(head, {"foreign_input": "device.inputs"})
        hung = {name: partial(_hang, name) for name in _HANGS if not (ON_CPU and "stuck" in name)}
        for name, act in {"frozen": _frozen, **hung}.items():
            seen[name] = act(head, other)
            print(PROGRESS, name, seen[name], flush=True)
        errors = head.report()["errors"]
    return seen | {"no internal error": (not errors, errors)}


def _healthy(head: Server) -> Outcome:
    """Overlapping requests, and then more than the limit of idleness."""
    crowd = {f"healthy-{n}": prompt(0, 40) + prompt(n, 9 * n) for n in range(1, 6)}
    statuses = {each.status for each in head.together(crowd, 24).values()}
    time.sleep(hangs.PROMISED)

    def missing() -> list[str]:
        checks = head.report()["checks"]
        return [each for each in (SEQUENCE, STALL, "model.replay") if not checks.get(each)]

    is_covered, found = eventually(lambda: not missing(), 20), head.report()["violations"]
    said = f"statuses {statuses}, unchecked {missing()}, {described(found)}"
    return statuses == {200} and is_covered and not found, said


def _since(head: Server, began: int) -> list[dict[str, Any]]:
    time.sleep(0.3)  # reading traces takes a core from the ranks
    return [each for each in head.report()["violations"] if each["time"] > began]


def _frozen(head: Server, other: Server) -> Outcome:
    """In the middle of an answer, when both ranks have work queued."""
    with head.sent("frozen", prompt(3, 20), 480, stream=True) as connection:
        connection.getresponse().readline()
        began = hangs.freeze(other.process.pid)
    time.sleep(2)
    return judged(_since(head, began), STALL, "frozen", 1, began)


def _hang(fault: str, head: Server, other: Server) -> Outcome:
    name, began = f"victim-{fault}", time.time_ns()
    with head.sent(name, prompt(fault, 100), 6) as connection:
        eventually(lambda: hangs.of(_since(head, began), STALL), 30)
        is_served = fault == "skipped" or reply(connection).status == 200
    if not (strike := re.search(rf"{name} at (\d+)", other.log.read_text(errors="replace"))):
        return False, "the fault did not strike"
    passed, said = judged(_since(head, began), STALL, _HANGS[fault], 1, int(strike[1]))
    return passed and is_served, said
