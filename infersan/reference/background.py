"""One pass of the reference beside a server, in a process that yields to it in every way.

The two sides exchange pickles through pipes, since passages are users' content.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from infersan.reference import headroom
from infersan.reference.settings import Choices, Passage, Scores

MODULE_ROWS = 16  # of a passage's last, for which each module's projections come back
_LAST_BYTES = 1 << 28  # with less left in the container, the pass is ended
_LOOK_SECONDS, _PAUSE_SECONDS = 0.05, 1.0


class Job(NamedTuple):
    folder: Path
    passages: list[Passage]
    choices: Choices
    peak_bytes: int


class Outcome(NamedTuple):
    scores: list[Scores]
    widths: dict[str, int]  # of each module's output
    seconds: float = 0.0  # of a core
    reason: str = ""  # why there are no scores
    may_pass: bool = False  # that reason


class Pass:
    def __init__(self, job: Job) -> None:
        """The process is killed when the calling thread ends."""
        self.outcome: Outcome | None = None
        self._reason = ""
        hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "INFERSAN"), "")
        alone = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __package__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | hidden | alone,
        )
        threading.Thread(target=self._converse, args=[job], daemon=True).start()
        threading.Thread(target=self._govern, daemon=True).start()

    def _converse(self, job: Job) -> None:
        process = self._process
        assert process.stdin and process.stdout
        try:
            with process:
                pickle.dump(job, process.stdin)
                process.stdin.flush()  # it stays open: the other side ends when it closes
                self.outcome = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            reason = self._reason or f"its process ended with status {process.wait()}"
            self.outcome = Outcome([], {}, reason=reason, may_pass=True)

    def _govern(self) -> None:
        """A low priority does not keep it from using up a container's quota of processor time."""
        process, throttled = self._process, headroom.throttlings()
        while process.poll() is None:
            time.sleep(_LOOK_SECONDS)
            if headroom.spare_bytes() < _LAST_BYTES:
                self._reason = "the container ran short of memory"
                process.kill()
            elif headroom.throttlings() > throttled:
                process.send_signal(signal.SIGSTOP)
                time.sleep(_PAUSE_SECONDS)
                throttled = headroom.throttlings()
                process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.kill()
