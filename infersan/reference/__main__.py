"""The process that `background.Pass` starts."""

import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy

from infersan import errors
from infersan.reference import headroom
from infersan.reference.background import MODULE_ROWS, Job, Outcome
from infersan.reference.settings import NotCoveredError

_MARGIN_BYTES = 1 << 30  # that the container must have beyond the pass's peak
_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    Path("/proc/self/oom_score_adj").write_text("1000")
    # While it is paused, it could not see its caller die, and would keep its memory and its turn.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a model's code may print
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_caller, daemon=True).start()
    with _turn():
        pickle.dump(_attempt(job)._replace(seconds=time.process_time()), answers)
        answers.flush()
        os._exit(0)


def _follow_caller() -> None:
    os.read(0, 1)
    os._exit(0)


def _turn() -> socket.socket:
    """One pass at a time in a pod, however many engines it has. The name is a lock that ends with
    its holder; nothing listens on it."""
    lock = socket.socket(socket.AF_UNIX)
    while True:
        try:
            lock.bind("\0infersan-reference")
            return lock
        except OSError:
            time.sleep(0.2)


def _attempt(job: Job) -> Outcome:
    if headroom.spare_bytes() < (needed := job.peak_bytes + _MARGIN_BYTES):
        reason = f"the container does not have {needed / 2**30:.1f} GiB of memory to spare"
        return Outcome([], {}, reason=reason, may_pass=True)
    try:
        return _score(job)
    except NotCoveredError as error:
        return Outcome([], {}, reason=str(error))
    except Exception as error:  # whose text could quote a passage
        return Outcome([], {}, reason=f"transformers could not run it: {errors.describe(error)}")


def _score(job: Job) -> Outcome:
    from infersan.reference import runner  # only now, since torch alone takes much memory
    from infersan.reference.projections import project

    def reduce(rows: Any) -> Any:
        projections = project(rows[-MODULE_ROWS:]).numpy()
        return numpy.pad(projections, ((0, 0), (0, 1)), constant_values=rows.shape[1])

    outcome = Outcome(runner.score(job.folder, job.passages, job.choices, reduce=reduce), {})
    for run in (run for each in outcome.scores for run in (each.exact, each.rounded)):
        outcome.widths.update({name: int(its[0, -1]) for name, its in run.modules.items()})
        run.modules, run.hidden = {name: its[:, :-1] for name, its in run.modules.items()}, None
    return outcome


if __name__ == "__main__":
    main()
