"""Gives the patrol of a rank's weights its turns, and tells it of updates and released memory.

Its sums are queued on the scheduler's stream, as SGLang's updates are.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from infersan.events.reports import RankReport, Reported
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import messages, options, table
from infersan.instrument.sglang.values import loading
from infersan.instrument.values.weight_patrol import RULES, Patrol
from infersan.patches import Call, around

_QUIET_SECONDS = 3.0  # after a load, before an idle turn: an update may come in many messages
_WARM_UP_STEPS = 8  # SGLang warms up with live steps, in which a model may prepare its weights


class WeightPatrol(Patrol):
    def __init__(
        self,
        recorder: Recorder,
        scheduler: Any,
        rank: WorkerLink,
        report: Callable[[Reported], None],
    ) -> None:
        super().__init__(recorder, is_on=RULES[0] in rank.rules)
        self._scheduler, self._report, self._rank = weakref.proxy(scheduler), report, rank.number
        self._rests_until = 0.0  # for idle turns
        self._warmed = 0
        self.guard(self._attach, scheduler)

    def _attach(self, scheduler: Any) -> None:
        self._device = scheduler.req_to_token_pool.req_to_token.device
        idle, message = self.guard.before(self._idle), around(self._on_message)
        table.BETWEEN_STEPS.patch(scheduler, on_idle=idle, _process_input_request=message)
        self._begin(loading.unwritten(scheduler.tp_worker.model_runner.model))
        self._send()

    def before_step(self, step: int) -> None:
        self._step, self._rests_until = step, 0
        if self.unread or monotonic() >= self.due:
            self.guard(self._visit)

    def _idle(self) -> None:
        if self.unread or monotonic() >= max(self.due, self._rests_until):
            self._visit(self._step + 1)

    def _visit(self, next_step: int = 0) -> None:
        updater = self._scheduler.weight_updater
        # Reading memory that has been released would kill the process.
        is_readable = "weights" not in updater.offload_tags and updater._session is None
        if is_readable and monotonic() >= max(self.due, self._rests_until):
            last = self._step
            if self._warmed < _WARM_UP_STEPS and self._warmed != (ended := last - (not next_step)):
                self._warmed = ended
                self._chance()
            self._step = next_step or last
            self._turn(wants_round=self._summed != (self._chances, self._loads))
            self._step = last
        self._send()

    def _send(self) -> None:
        if sums := self.read():
            self._report(Reported([RankReport(self._rank, weights=sums)]))

    def _on_message(self, call: Call, /, message: Any, *args: Any, **kwargs: Any) -> Any:
        kind = messages.kind(message)
        if kind.may_set:
            self._chance()
        if not (kind.loads and self.guard.on):
            return call(message, *args, **kwargs)
        self.guard(self._before_load)
        try:
            return self._on_load(call, message, *args, **kwargs)
        finally:
            self.guard(self._after_load)

    def _before_load(self) -> None:
        self._wait()
        self._send()

    def _after_load(self) -> None:
        """A trainer that shares the device may write at any time until the next step."""
        is_lent = self._scheduler.memory_saver_adapter.enabled
        self._rests_until = math.inf if is_lent else monotonic() + _QUIET_SECONDS

    def _models(self) -> Iterator[tuple[str, Any]]:
        for role, runner in self._scheduler.weight_updater._select_runners():
            yield "" if role == "target" else role, runner.model

    def _device_type(self) -> str:
        return str(self._device.type)

    def _moves_experts(self) -> bool:
        return any(options.read(f"exec.moe.{n}") for n in ("enable_eplb", "elastic_ep_backend"))
