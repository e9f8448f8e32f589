"""Gives the auditor its turns where SGLang's loop takes in requests, and shows it each step."""

import weakref
from time import monotonic
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay.orders import Answer
from infersan.instrument.sglang import messages, table
from infersan.instrument.sglang.replay.auditor import SchedulerAuditor
from infersan.instrument.sglang.replay.orders import Chunk
from infersan.instrument.sglang.replay.ranks import Ranks, Turn
from infersan.instrument.sglang.replay.replayer import Replayer
from infersan.patches import Call, around

_IDLE_SECONDS = 0.1  # a shorter pause is a client's turnaround


def attach(recorder: Recorder, scheduler: Any, place: Any, watch: Any, guard: Guard) -> None:
    """`watch` is the `SchedulerWatch`. Its hooks are inside these."""
    ranks = Ranks(place.tp_group)
    replayer = Replayer(weakref.proxy(scheduler), ranks, guard, leads=watch.leads)
    turns = Turns(scheduler, watch, ranks, replayer, guard)
    if watch.leads:
        turns.lead(recorder, scheduler)
    # On the class, whose instances have slots. A process has one.
    table.RECEIVER.patch(type(scheduler.request_receiver), around(turns.on_receive))
    ranks.join()


class Turns:
    def __init__(
        self, scheduler: Any, watch: Any, ranks: Ranks, replayer: Replayer, guard: Guard
    ) -> None:
        self._scheduler, self._watch = weakref.proxy(scheduler), weakref.proxy(watch)
        self._ranks, self._replayer, self._guard = ranks, replayer, guard
        self._auditor: SchedulerAuditor | None = None
        self._batch: Any = None  # while a live step runs
        self._worked_at, self._is_replaying = monotonic(), False

    def lead(self, recorder: Recorder, scheduler: Any) -> None:
        parts = recorder, self._scheduler, self._watch.link, self._replayer, self._ask
        self._auditor = auditor = SchedulerAuditor(*parts)
        guard = self._guard
        # A mismatch that was being explained is then announced without its cause.
        guard.on_trip.append(lambda: auditor.drop("an internal error"))
        run, result = around(self._on_run), guard.after(self._on_result)
        table.SCHEDULER.patch(scheduler, run_batch=run, process_batch_result=result)
        table.RUNNER.patch(scheduler.tp_worker.model_runner, forward=guard.after(self._on_forward))
        control, sleep = guard.before(self._on_input), around(self._on_sleep)
        table.BETWEEN.patch(scheduler, _process_input_request=control, maybe_sleep_on_idle=sleep)
        table.FLUSH.patch(scheduler.tree_cache, guard.after(auditor.updates.flushed))

    def on_receive(self, call: Call, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        auditor, is_due = self._auditor, False
        if auditor and not args and monotonic() >= auditor.due:
            is_due = bool(self._guard(self._is_due, auditor))
        if is_due and not self._ranks.is_alone:
            kwargs["local_reqs"] = [*(kwargs.get("local_reqs") or ()), Turn()]
        received = call(receiver, *args, **kwargs)
        if not self._ranks.is_alone:  # SGLang may skip a broadcast
            own = [each for each in received if not isinstance(each, Turn)]
            received, is_due = own, len(own) < len(received)
        if is_due and all(messages.kind(each).is_harmless for each in received):
            self._take_turn(has_arrivals=bool(received))
        return received

    @property
    def _is_idle(self) -> bool:
        return monotonic() > self._worked_at + _IDLE_SECONDS

    def _is_due(self, auditor: SchedulerAuditor) -> bool:
        self._is_replaying = False
        if not auditor.ready(is_idle=self._is_idle) or self._scheduler.pause_state.paused:
            return False
        if not (are_ready := self._ranks.are_ready()):
            auditor.not_covered("a rank that cannot replay")
            auditor.drop("a rank cannot replay")
        return are_ready

    def _take_turn(self, *, has_arrivals: bool) -> None:
        """Even with this rank's guard off, since the others wait for it."""
        with self._watch.aside():
            if not (auditor := self._auditor):
                for chunk in self._ranks.orders():
                    self._replayer.run(chunk)
                return
            is_idle = self._is_idle
            if not (is_idle and has_arrivals):
                has_run = self._guard(lambda: auditor.turn(is_idle=is_idle))
                self._is_replaying = bool(has_run and is_idle)
            if self._is_replaying:
                auditor.due = 0.0
            self._ranks.tell(None)

    def _ask(self, chunk: Chunk) -> Answer:
        return self._replayer.run(self._ranks.tell(chunk))

    def _on_sleep(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_replaying and self._guard.on else call(*args, **kwargs)

    def _on_input(self, request: Any, *_: Any, **__: Any) -> None:
        if self._auditor and not (kind := messages.kind(request)).is_harmless:
            if kind.updates:
                self._auditor.updates.begin()
            self._auditor.drop("a control request", renews=kind.renews)

    def _on_run(self, call: Call, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._auditor and batch.reqs:
            self._guard(self._auditor.launch, batch)
            self._batch = batch
        try:
            return call(batch, *args, **kwargs)
        finally:
            self._batch, self._worked_at = None, monotonic()

    def _on_forward(self, output: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
        if self._auditor and self._batch is not None:
            step = self._batch.forward_iter, self._watch.runner.path
            self._auditor.record(*step, forward_batch, output.logits_output)

    def _on_result(self, _: Any, batch: Any, *__: Any, **___: Any) -> None:
        self._worked_at = monotonic()
        if self._auditor and batch.forward_iter:
            self._auditor.follow(batch.forward_iter)
