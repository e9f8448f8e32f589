"""Hooks for SGLang 1.0.

They do not go through SGLang's registry, which only logs a hook that fails.
"""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import front_end, table
from infersan.instrument.sglang.distributed import parallel
from infersan.instrument.sglang.values import loading, text
from infersan.instrument.sglang.worker import graphs
from infersan.patches import Call, when_imported


def install(recorder: Recorder) -> None:
    watches: weakref.WeakSet[Any] = weakref.WeakSet()

    def attach(_: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        from infersan.instrument.sglang.scheduler.steps import SchedulerWatch  # it needs torch

        scheduler._infersan = SchedulerWatch(recorder, scheduler)
        watches.add(scheduler._infersan)
        recorder.sync()  # so that the first step finds the checker ready

    def executing(kind: str, call: Call) -> Call:
        def execute(executor: Any, *args: Any, **kwargs: Any) -> Any:
            for watch in watches:
                watch.runner.executed = kind, executor
            return call(executor, *args, **kwargs)

        return execute

    def verify(module: ModuleType) -> None:
        if not hasattr(module, "Scheduler"):
            recorder.log.warning("infersan: nothing is checked: this SGLang has no Scheduler")
            recorder.open("other")
            recorder.missed(RULES, "this SGLang has no Scheduler")

    guard = Guard(recorder, "the scheduler hook", RULES)
    table.SCHEDULER.on_import(recorder, __init__=guard.after(attach))
    when_imported(verify, table.SCHEDULER.owner.partition(":")[0])
    for row in table.EAGER, table.DECODE_GRAPHS, table.PREFILL_GRAPHS, table.CPU_GRAPHS:
        row.on_import(recorder, partial(executing, row.owner.partition(":")[2]))
    loading.install(recorder)
    text.install(recorder)
    graphs.install(recorder, watches)
    table.METRICS.on_import(recorder, front_end.on_render(recorder))
    Guard(recorder, "the hook on collectives", COLLECTIVE_RULES)(parallel.install, recorder)
