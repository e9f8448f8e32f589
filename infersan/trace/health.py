"""Whether a run is making progress, judged from outside by its processes' counters."""

import time
from typing import Literal, NamedTuple

from infersan.trace.pauses import PAUSES
from infersan.trace.process import Process
from infersan.trace.reader import Run

# These counters are set, not added to. All but the last two are nanoseconds since the epoch.
HEARTBEAT = "pulse/heartbeat"  # 0 once the watchdog has stopped
PROGRESS = "pulse/progress"
IDLE = "pulse/idle"  # when the process last had nothing to do
STALL = "pulse/stall"  # of the last stall that it announced
LIMIT = "pulse/limit"
ENGINE = "pulse/engine"  # its index plus 1, in an engine core
PULSE = (LIMIT, PROGRESS, IDLE, STALL, ENGINE, HEARTBEAT)

RESTARTS = "checker/restarts"
LATE = "checker/late"  # findings that came after the engine had stopped waiting

# A watchdog beats about once a second, and a busy host may delay it.
_LEAST_SILENCE = 3.0

State = Literal["ok", "stalled", "frozen", "ended"]


class Vitals(NamedTuple):
    process: Process
    engine: int | None  # None for a rank
    state: State
    since_progress: float  # seconds
    since_heartbeat: float


def of_run(run: Run) -> list[Vitals]:
    return [each for each in map(vitals, run.processes) if each]


def vitals(process: Process) -> Vitals | None:
    """None for a process that has no watchdog, or whose watchdog is off."""
    counters, now = process.counters, time.time_ns()
    if not counters.get(LIMIT) or (process.live and not counters.get(HEARTBEAT)):
        return None
    progress = counters.get(PROGRESS, 0)
    silence = PAUSES.awake_since(counters.get(HEARTBEAT, 0))
    state: State = "ok"
    if not process.live:
        state = "ended"
    elif silence > max(counters[LIMIT] / 1e9, _LEAST_SILENCE):
        state = "frozen"
    elif counters.get(STALL, 0) > max(progress, counters.get(IDLE, 0)):
        state = "stalled"
    engine = counters[ENGINE] - 1 if counters.get(ENGINE) else None
    return Vitals(process, engine, state, max(0, now - progress) / 1e9, silence)
