"""SGLang's scheduler, as the watchdog sees it from another thread."""

import os
import sys
import threading
import traceback
from collections import deque
from typing import Any

from infersan.events import Pending, Poll
from infersan.instrument.sglang.scheduler.launches import Launch

_LOOP, _CONTROL = "run_event_loop", "_process_input_request"
# The last is the audits'.
_STEP_FUNCTIONS = "get_next_batch_to_run", "run_batch", "process_batch_result", "_take_turn"


class SchedulerQueues:
    """Implements `watchdog.Queues`. `scheduler` is a weak proxy."""

    def __init__(self, scheduler: Any, in_flight: deque[Launch]) -> None:
        self.thread = threading.get_ident()
        self.workers = [os.getpid()]  # it is a rank itself, which leads to the others
        self.launched = self.turns = 0  # steps, and turns of the event loop
        self._scheduler = scheduler
        self._in_flight = in_flight
        self._seen_turns = 0

    def poll(self, elapsed: float, limit: float) -> Poll:
        launched, in_flight = self.launched, self._in_flight.copy()
        has_turned, self._seen_turns = self.turns != self._seen_turns, self.turns
        ended = in_flight[0].event.step - 1 if in_flight else launched
        names = {name: name for name in in_flight[0].event.requests} if in_flight else {}
        steps, is_inside = (launched, ended, launched), self._inside_step()
        # Prefills go first here, so a running request may rightly be left out of any step.
        return Poll(elapsed, limit, *steps, names, is_inside, has_room=False, has_turned=has_turned)

    def _inside_step(self) -> bool:
        """With a step in flight, any place in the loop may wait for the device or another rank."""
        frame = sys._current_frames().get(self.thread)
        callers = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)} if frame else ()
        if self._in_flight and _LOOP in callers and _CONTROL not in callers:
            return True
        return any(function in callers for function in _STEP_FUNCTIONS)

    def has_work(self) -> bool:
        scheduler = self._scheduler
        queues = scheduler.waiting_queue, scheduler.running_reqs
        return not scheduler.pause_state.paused and any(map(len, queues))

    def census(self) -> list[Pending]:
        scheduler = self._scheduler
        # A disaggregated server's queue may be waiting for slots that a transfer holds.
        if scheduler.pause_state.paused or scheduler.disaggregation_mode.name != "NULL":
            return []
        try:
            return [Pending(r.rid, r.rid, "waiting", 0) for r in scheduler.waiting_queue]
        except RuntimeError:  # it changed under us
            return []
