"""Has the workers patrol when no step runs: on an idle server, before the engine's user calls
them, and for `infersan.check`. The engine core's own thread does the asking."""

import contextlib
import threading
import weakref
from typing import Any

from infersan.events.reports import Reported
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.instrument.watchdog import every
from infersan.patches import Call, around

CHECK = "infersan_check"  # as the method of a `collective_rpc`, which needs no pickling
_RULES = ["weights.content"]
_IDLE_SECONDS = 3.0
_cores: "weakref.WeakKeyDictionary[Any, Patrols]" = weakref.WeakKeyDictionary()


def install(recorder: Recorder) -> None:
    def attach(core: Any) -> None:
        if core not in _cores and hasattr(core.scheduler, "_infersan"):
            _cores[core] = Patrols(recorder, core)

    def on_ready(call: Call, core: Any, /, *args: Any, **kwargs: Any) -> Any:
        Guard(recorder, "the patrols between steps", _RULES)(attach, core)
        return call(core, *args, **kwargs)

    def on_rpc(call: Call, core: Any, /, *args: Any, **kwargs: Any) -> Any:
        patrols = _cores.get(core)
        if args and args[0] == CHECK:
            return [patrols.complete() if patrols else recorder.sync()]
        if patrols:
            patrols.guard(patrols.before_call)
        return call(core, *args, **kwargs)

    table.CORE.on_import(recorder, get_supported_tasks=around(on_ready))
    table.ORIGINS.on_import(recorder, collective_rpc=around(on_rpc))


def has_caller() -> bool:
    """Whether this process is that of an engine's caller, who can reach a model in it."""
    return any(patrols.is_in_process for patrols in _cores.values())


class Patrols:
    def __init__(self, recorder: Recorder, core: Any) -> None:
        self.guard = Guard(recorder, "the patrols between steps", _RULES)
        self._recorder, self._core = recorder, weakref.proxy(core)
        self._watch = weakref.proxy(core.scheduler._infersan)
        self._worked = 0  # the last step with tokens before the last visit
        self._was_called = False
        self.is_in_process = not hasattr(core, "input_queue")
        parallel = core.vllm_config.parallel_config
        # A call of ours must not meet ranks that are leaving or have failed.
        is_elastic = parallel.enable_elastic_ep or getattr(
            parallel, "enable_fault_tolerance", False
        )
        self.guard.on = _RULES[0] in self._watch.link.rules and not is_elastic
        if self.guard.on and self.is_in_process:
            table.SCHEDULER.patch(core.scheduler, update_from_output=around(self._on_update))
        elif self.guard.on:
            stopped = threading.Event()
            table.SCHEDULER.patch(
                core.scheduler, shutdown=self.guard.before(lambda *_, **__: stopped.set())
            )
            name = "infersan-patrols"
            threading.Thread(target=self._wake, args=[stopped], name=name, daemon=True).start()

    def before_call(self) -> None:
        if self._watch.queues.worked != self._worked:
            self._visit()
        self._was_called = True

    def complete(self) -> bool:
        """Returns whether this process's checker has judged all that it was sent."""
        self._visit(is_complete=True)
        self._recorder.sync()
        self._watch.link.gate()
        return self._recorder.sync()

    def _on_update(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A program that holds the model can write to it whenever the engine is idle."""
        outputs = call(*args, **kwargs)
        if not self._core.scheduler.running:
            self.guard(self._after_step)
        return outputs

    def _after_step(self) -> None:
        has_served = self._watch.queues.worked != self._worked
        if has_served and not self._core.scheduler.has_unfinished_requests():
            self._visit(is_last_step=True)

    def _wake(self, stopped: threading.Event) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        core, seen = self._core, 0
        with contextlib.suppress(ReferenceError):  # the engine is gone
            for _ in every(_IDLE_SECONDS, stopped):
                before, seen = seen, self._watch.queues.worked
                if seen == before and self._idle not in core._idle_state_callbacks:
                    core._idle_state_callbacks.append(self._idle)
                    core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _idle(self, _: Any) -> None:
        self.guard(self._visit)

    def _visit(self, *, is_complete: bool = False, is_last_step: bool = False) -> None:
        queues = self._watch.queues
        has_served, self._worked = queues.worked != self._worked, queues.worked
        was_called, self._was_called = self._was_called, False
        # A step since the call has told the workers of it.
        was_touched = was_called and bool(self._watch.touched)
        if self.is_in_process:
            is_idle = not self._core.scheduler.has_unfinished_requests()
            was_touched = bool(self._watch.touched) or (is_idle and not is_last_step)
        errand = queues.dispatched + 1, was_touched, has_served, is_complete, self._watch.is_void
        try:
            # A lambda is sent as code, so it also runs on a node that lacks infersan.
            reports = self._core.model_executor.collective_rpc(
                lambda worker, *its: hasattr(worker, "_infersan") and worker._infersan.visit(*its),
                args=errand,
            )
        except Exception:  # a worker has died or is ending, which the engine sees to
            if is_complete:
                raise
            return
        self._watch.link.send(Reported([report for report in reports if report]))
