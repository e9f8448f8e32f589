"""Whether a run is making progress, judged from outside by its processes' counters."""

import time
from typing import Literal, NamedTuple

from infersan.trace.pauses import PAUSES
from infersan.trace.process import CAUGHT_UP, Process
from infersan.trace.reader import Run

# These counters are set, not added to. All but the last two are nanoseconds since the epoch.
HEARTBEAT = "pulse/heartbeat"  # 0 once the watchdog has stopped
PROGRESS = "pulse/progress"
IDLE = "pulse/idle"  # when the process last had nothing to do
STALL = "pulse/stall"  # of the last stall that it announced
LIMIT = "pulse/limit"
ENGINE = "pulse/engine"  # its index plus 1, in an engine core
PULSE = (LIMIT, PROGRESS, IDLE, STALL, ENGINE, HEARTBEAT)

DAMAGED = "weights/damaged"  # set: 1 while `contain` fails every request for that reason
DISAGREES = "audit/disagrees"  # set: 1 while audits fail in spite of `contain`'s fallbacks
DEPARTS = "audit/departs"  # set: 1 under `contain`, once the reference has differed
RESTARTS = "checker/restarts"
LATE = "checker/late"  # findings that came after the engine had stopped waiting

# A watchdog beats about once a second, and a busy host may delay it.
_LEAST_SILENCE = 3.0
# By default, a frozen checker is killed after 10 s, and the next is started within 10 more.
_REPLACEMENT_SECONDS = 30.0

State = Literal["ok", "stalled", "frozen", "ended"]


class Vitals(NamedTuple):
    process: Process
    engine: int | None  # None for a rank
    state: State
    since_progress: float  # seconds
    since_heartbeat: float


def of_run(run: Run) -> list[Vitals]:
    return [each for each in map(_vitals, run.files_by_process) if each]


def is_serving(run: Run) -> bool:
    """Unlike `run.live`, this holds while its only checker is being replaced."""
    return run.live or any(each.state != "ended" for each in of_run(run))


def _vitals(files: list[Process]) -> Vitals | None:
    """None for a process that has no watchdog, or whose watchdog is off."""
    process, now = files[-1], time.time_ns()
    counters = {name: value for each in files for name, value in each.counters.items()}
    if not counters.get(LIMIT) or (process.live and not counters.get(HEARTBEAT)):
        return None
    progress = counters.get(PROGRESS, 0)
    silence = PAUSES.awake_since(counters.get(HEARTBEAT, 0))
    # The heartbeat comes through the checker, whose own trouble says nothing of the server.
    is_unheard = "checker" in process.info and (
        not (process.live and HEARTBEAT in process.counters)
        or PAUSES.awake_since(counters.get(CAUGHT_UP, 0)) > _LEAST_SILENCE / 2
    )
    is_excused = is_unheard and silence < _REPLACEMENT_SECONDS
    state: State = "ok"
    if not process.live:
        state = "ok" if is_excused else "ended"
    elif silence > max(counters[LIMIT] / 1e9, _LEAST_SILENCE) and not is_excused:
        state = "frozen"
    elif counters.get(STALL, 0) > max(progress, counters.get(IDLE, 0)):
        state = "stalled"
    engine = counters[ENGINE] - 1 if counters.get(ENGINE) else None
    return Vitals(process, engine, state, max(0, now - progress) / 1e9, silence)
