"""Gives an engine core's auditor its turns: between steps, while the engine is idle, and for
`infersan.check`. All of them are on the engine's own thread."""

import contextlib
import threading
import weakref
from functools import partial
from time import monotonic
from typing import Any

from infersan.events.device import NonFinite
from infersan.events.reports import RankReport
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay.orders import RULES
from infersan.instrument.vllm import table
from infersan.instrument.vllm.patrols import CHECK
from infersan.instrument.vllm.replay.auditor import CoreAuditor
from infersan.instrument.vllm.scheduler.steps import WEIGHT_UPDATES
from infersan.instrument.watchdog import every
from infersan.patches import Call, around, unbound

_WHERE = "the replay of requests"
_IDLE_SECONDS = 0.1  # a shorter pause is a client's turnaround
_cores: "weakref.WeakKeyDictionary[Any, Turns | None]" = weakref.WeakKeyDictionary()


class _WorkersGoneError(Exception):
    """One has died or is ending, which the engine sees to."""


def install(recorder: Recorder) -> None:
    def attach(core: Any) -> None:
        watch = getattr(core.scheduler, "_infersan", None)
        if core not in _cores and watch and {*RULES} & {*watch.link.rules}:
            _cores[core] = None
            if reason := _obstacle(core, watch):
                recorder.not_covered([rule for rule in RULES if rule in watch.link.rules], reason)
            else:
                _cores[core] = Turns(recorder, core)

    def on_ready(call: Call, core: Any, /, *args: Any, **kwargs: Any) -> Any:
        Guard(recorder, _WHERE, RULES)(attach, core)
        return call(core, *args, **kwargs)

    def on_rpc(call: Call, core: Any, /, *args: Any, **kwargs: Any) -> Any:
        if turns := _cores.get(core):
            turns.guard(turns.before_call, args[0] if args else kwargs.get("method"))
        return call(core, *args, **kwargs)

    table.CORE.on_import(recorder, get_supported_tasks=around(on_ready))
    table.ORIGINS.on_import(recorder, collective_rpc=around(on_rpc))


def _obstacle(core: Any, watch: Any) -> str:
    """Every rank must take part, or the others would wait for it in a collective."""
    if RULES[0] not in watch.link.rules:
        return "audits are switched off"
    if any(group.kind == "unknown" for group in watch.link.layout.groups):
        return "cache groups of an unknown kind"
    if not watch.link.identity.relayed or hasattr(core.model_executor, "_execute_dag"):
        return "this executor cannot run a step of ours"
    reasons = core.model_executor.collective_rpc(
        # A lambda is sent as code, so it also runs on a node that lacks infersan.
        lambda worker: (
            worker._infersan_replayer.prepare()
            if hasattr(worker, "_infersan_replayer")
            else "a worker has no hooks for it"
        )
    )
    return next(filter(None, reasons), "")


class Turns:
    def __init__(self, recorder: Recorder, core: Any) -> None:
        scheduler, watch = core.scheduler, core.scheduler._infersan
        self._core, self._watch = weakref.proxy(core), weakref.proxy(watch)
        self.auditor = CoreAuditor(recorder, weakref.proxy(scheduler), self._watch, self._ask)
        self.guard = guard = Guard(recorder, _WHERE, RULES)
        self._idle_since = -1  # the step
        # Data-parallel ranks with experts run every forward pass together.
        self._is_in_lockstep = hasattr(core, "dp_group")
        table.SCHEDULER.patch(scheduler, schedule=self._on_schedule)
        table.PAUSE.patch(scheduler, guard.before(partial(self._drop, "a pause")))
        reset = partial(self._drop, "a reset of the cache")
        table.ARRIVALS.patch(scheduler, reset_prefix_cache=guard.before(reset))
        watch.pool.before_grant = partial(guard, self.auditor.blocks.before_grant)
        watch.on_reports = partial(guard, self._hear)
        if self._is_in_lockstep:
            table.CORE_STEP.patch(core, around(self._on_iteration))
        elif hasattr(core, "input_queue"):
            stopped = threading.Event()
            table.SCHEDULER.patch(scheduler, shutdown=guard.before(lambda *_, **__: stopped.set()))
            name = "infersan-audits"
            threading.Thread(target=self._wake, args=[stopped], name=name, daemon=True).start()

    def before_call(self, method: Any) -> None:
        """The engine's user runs something on the workers, which may do anything."""
        if method != CHECK:
            self.auditor.drop("a call of the workers", renews=method in WEIGHT_UPDATES)
        elif not self._is_in_lockstep and self._may_run() and not self._is_mid_step():
            self.auditor.complete()

    def _drop(self, reason: str, *_: Any, **__: Any) -> None:
        self.auditor.drop(reason, renews=True)  # either usually comes with new weights

    def _on_schedule(self, call: Call) -> Call:
        auditor, guard, (cls, alive) = self.auditor, self.guard, unbound(call, "schedule")
        takes_turns = not self._is_in_lockstep

        def on_schedule(*args: Any, **kwargs: Any) -> Any:
            if takes_turns and monotonic() >= auditor.due:
                guard(self._turn)
            step = cls.schedule(alive(), *args, **kwargs)
            if auditor.is_choosing:
                guard(auditor.choose, step)
            if auditor.loads:
                guard(auditor.follow_loads, step)
            return step

        return on_schedule

    def _on_iteration(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A replay's step takes the place of this rank's own, or of its dummy batch."""
        is_due = self._core.engines_running and monotonic() >= self.auditor.due
        if is_due and not self._is_mid_step() and self.guard(self._turn):
            return True
        return call(*args, **kwargs)

    def _turn(self, *, is_idle: bool = False) -> bool:
        with contextlib.suppress(_WorkersGoneError):
            if self._may_run() and self.auditor.turn(is_idle=is_idle):
                self._watch.queues.has_replayed = True
                return True
        return False

    def _may_run(self) -> bool:
        core = self._core
        if hasattr(core, "is_running") and not core.is_running():
            return False
        return not (core.is_scheduler_paused() or core.model_executor.is_sleeping)

    def _is_mid_step(self) -> bool:
        """The model has run, and the workers await the order to sample."""
        return getattr(self._core, "deferred_step", None) is not None

    def _ask(self, *call: Any) -> list[Any]:
        try:
            answers: list[Any] = self._core.model_executor.collective_rpc(
                lambda worker, name, *its: getattr(worker._infersan_replayer, name)(*its), args=call
            )
        except Exception as error:
            raise _WorkersGoneError from error
        return answers

    def _hear(self, reports: list[RankReport]) -> None:
        if self.auditor.loads:
            self.auditor.loads.hear(load for report in reports for load in report.changed_loads)
        for seen in (seen for report in reports for seen in report.seen):
            if isinstance(seen, NonFinite) and not seen.is_flat and not seen.look.late:
                names = (seen.look.rows[row].request for row in seen.rows)
                if name := next((name for name in names if name not in seen.look.excused), None):
                    self.auditor.explain_nan(name)

    def _wake(self, stopped: threading.Event) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        core, seen = self._core, 0
        with contextlib.suppress(ReferenceError):  # the engine is gone
            for _ in every(_IDLE_SECONDS, stopped):
                before, seen = seen, self._watch.queues.dispatched
                is_due = seen == before and self.auditor.has_work and self.guard.on
                if is_due and self._idle not in core._idle_state_callbacks:
                    self._idle_since = seen
                    core._idle_state_callbacks.append(self._idle)
                    core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _idle(self, core: Any) -> None:
        if self._idle_since == self._watch.queues.dispatched:
            while core.input_queue.empty() and self.guard(partial(self._turn, is_idle=True)):
                pass
