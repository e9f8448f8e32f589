"""One verdict on the servers that write to a folder."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from infersan.dashboards.text import counted, printable
from infersan.trace.health import DAMAGED, DEPARTS, DISAGREES, Vitals, is_serving, of_run
from infersan.trace.reader import Run

_DAMAGES = {
    DAMAGED: "the weights of run {} are damaged",
    DISAGREES: "the answers of run {} keep failing audits",
    DEPARTS: "run {} does not compute the model in its checkpoint",
}


class Health(NamedTuple):
    status: Literal["ok", "stalled", "frozen", "damaged", "down"]
    reason: str
    culprit: Vitals | None = None


def judge(runs: Sequence[Run]) -> Health:
    """A stall ends with the next step, or when no work is left. An idle server is healthy."""
    serving = {r.id: of_run(r) for r in runs if is_serving(r) and not _has_lost_its_engines(r)}
    found = [each for its in serving.values() for each in its]
    for each in found:
        if each.state == "frozen":
            silence = f"has shown no sign of life for {each.since_heartbeat:.0f} s"
            return Health("frozen", f"{_name(each)} {silence}", each)
    for each in found:
        if each.state == "stalled":
            return Health("stalled", f"{_name(each)} has work and makes no progress", each)
    for run in runs:
        for counter, reason in _DAMAGES.items():
            if run.id in serving and run.counters[counter]:
                return Health("damaged", printable(reason.format(run.id)))
    if not serving:
        return Health("down", "no server with INFERSAN on is writing here")
    return Health("ok", counted(len(serving), "live run"))


def _has_lost_its_engines(run: Run) -> bool:
    """Its other processes may linger."""
    return {each.state for each in of_run(run) if each.engine is not None} == {"ended"}


def _name(each: Vitals) -> str:
    what = "a rank" if each.engine is None else f"engine {each.engine}"
    return printable(f"{what} of run {each.process.run} (pid {each.process.info.get('pid')})")
