"""Gives the patrol of a worker's weights its turns, and tells it of loads and sleeps."""

import weakref
from collections.abc import Iterator
from typing import Any

from infersan.events import WorkerSchedule
from infersan.instrument.recorder import Recorder
from infersan.instrument.values.weight_patrol import Patrol
from infersan.instrument.vllm import patrols, table
from infersan.instrument.vllm.worker.loading import LoadWatch
from infersan.patches import around


class WeightPatrol(Patrol):
    def __init__(self, recorder: Recorder, worker: Any, runner: Any, *, is_on: bool) -> None:
        """`runner` is a weak proxy."""
        super().__init__(recorder, is_on=is_on)
        self._runner, self._worker = runner, weakref.proxy(worker)
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_lent = False
        if is_on:
            self.guard(self._attach, worker)

    def _attach(self, worker: Any) -> None:
        self._first_load = LoadWatch(worker, self.guard)
        table.WARM_UP.patch(worker, self.guard.after(self._warmed_up))
        table.WEIGHT_UPDATES.patch(worker, around(self._on_load))
        table.WAKE_UP.patch(worker, self.guard.after(self._woken))
        table.SLEEP.patch(worker, self.guard.before(self._sleeping))
        table.DISCARD.patch(worker, self.guard.before(self._discarding))

    def _warmed_up(self, *_: Any, **__: Any) -> None:
        """By now the model has repacked its weights and worked out its scales."""
        self._begin(self._first_load.unwritten(self._runner.get_model()))

    def _sleeping(self, level: int = 1, *_: Any, **__: Any) -> None:
        self._discarding(() if level == 1 else ("weights",))

    def _discarding(self, tags: Any, *_: Any, **__: Any) -> None:
        """Reading memory that is asleep would kill the process."""
        self._is_awake = False
        self._loads += "weights" in tags  # what comes back is for `weights.restored` to judge
        self._chance()
        self._wait()

    def _woken(self, _: Any, tags: Any = None, *__: Any, **___: Any) -> None:
        self._is_awake |= tags is None or "weights" in tags
        self._chance()

    def before_step(self, schedule: WorkerSchedule) -> None:
        if schedule.header.touched:
            self._chance()
        if schedule.counts:  # so all memory is awake
            self._step, self._is_awake, self._is_lent = schedule.header.step, True, False
            self._turn(wants_round=self._summed != (self._chances, self._loads))

    def between_steps(self, step: int, was_touched: bool, has_served: bool) -> None:
        """A round after the last step tells damage from an update that may follow."""
        self._step = step
        if was_touched:
            self._chance()
            # The call may have put the allocator to sleep, or let a peer begin to write.
            config = self._runner.vllm_config
            self._is_lent = bool(
                config.model_config.enable_sleep_mode or config.weight_transfer_config
            )
        if self._is_awake and not self._is_lent:
            self._turn(wants_round=has_served or self._summed != (self._chances, self._loads))

    def _models(self) -> Iterator[tuple[str, Any]]:
        drafter = getattr(self._worker, "get_draft_model", lambda: None)()
        for root, model in ("", self._runner.get_model()), ("draft", drafter):
            if model is None or not hasattr(model, "named_modules"):
                continue
            if model not in self._followed:
                self._followed.add(model)
                table.WEIGHT_LOAD.patch(model, around(self._on_load))
            yield root, model

    def _device_type(self) -> str:
        return str(self._runner.device.type)

    def _moves_experts(self) -> bool:
        return bool(self._runner.vllm_config.parallel_config.enable_eplb)

    def _is_shared(self) -> bool:
        return patrols.has_caller()
