"""Hooks for SGLang 1.0.

They are set with wrapt and not through SGLang's registry, which only logs a hook that fails.
"""

import importlib
import weakref
from functools import partial
from importlib import metadata
from types import ModuleType
from typing import Any

import wrapt

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.instrument.hooks import Guard, wrap_on_import
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import front_end

_SCHEDULER = "sglang.srt.managers.scheduler"
_EXECUTORS = {
    "sglang.srt.model_executor.runner.eager_runner": "EagerRunner",
    "sglang.srt.model_executor.runner.decode_cuda_graph_runner": "DecodeCudaGraphRunner",
    "sglang.srt.model_executor.runner.prefill_cuda_graph_runner": "PrefillCudaGraphRunner",
    "sglang.srt.model_executor.cpu_graph_runner": "CPUGraphRunner",
}
_KV = ["kv.written", "kv.identity", "kv.ownership"]
_COMPONENTS, _MEMORY = "sglang.srt.managers.scheduler_components", "sglang.srt.mem_cache"
# What is hooked by name, besides the `TARGETS` of `_PARTS`.
_TARGETS = [
    (_SCHEDULER, "Scheduler.__init__", [*RULES]),
    (_SCHEDULER, "Scheduler.run_batch", [*RULES]),
    (_SCHEDULER, "Scheduler.process_batch_result", [*RULES]),
    (_SCHEDULER, "Scheduler.process_input_requests", [*RULES]),
    (_SCHEDULER, "Scheduler._add_request_to_queue", [*RULES]),
    (f"{_COMPONENTS}.request_receiver", "SchedulerRequestReceiver.recv_requests", [*RULES]),
    (f"{_COMPONENTS}.output_streamer", "SchedulerOutputStreamer.stream_output", [*RULES]),
    (f"{_MEMORY}.allocator.token", "TokenToKVPoolAllocator.alloc", _KV),
    (f"{_MEMORY}.allocator.token", "TokenToKVPoolAllocator.free", _KV),
    (f"{_MEMORY}.allocator.paged", "PagedTokenToKVPoolAllocator.alloc_extend", _KV),
    (f"{_MEMORY}.allocator.paged", "PagedTokenToKVPoolAllocator.alloc_decode", _KV),
    (f"{_MEMORY}.allocator.paged", "PagedTokenToKVPoolAllocator._release_page_ids", _KV),
    (f"{_MEMORY}.base_prefix_cache", "BasePrefixCache.checkpoint", _KV),
    ("sglang.srt.model_executor.model_runner", "ModelRunner.forward", ["device.slots"]),
    ("sglang.srt.model_executor.model_runner", "ModelRunner.sample", ["device.finite"]),
    (*front_end.TARGET, []),
    *((module, f"{name}.execute", ["paths"]) for module, name in _EXECUTORS.items()),
]
_PARTS = ("distributed.parallel", "transfer.layers", "transfer.disaggregation")


def describe() -> dict[str, str]:
    try:
        return {"engine": "sglang", "engine_version": metadata.version("sglang")}
    except metadata.PackageNotFoundError:
        return {"engine": "sglang", "engine_version": "unknown"}


def targets() -> list[tuple[str, str, list[str]]]:
    """Module, name and the rules that rest on it, for `infersan doctor`."""
    return [*_TARGETS, *(target for part in _PARTS for target in _part(part).TARGETS)]


def install(monitor: Recorder) -> None:
    watches: weakref.WeakSet[Any] = weakref.WeakSet()

    def attach(scheduler: Any) -> None:
        scheduler._infersan = _part("scheduler.steps").SchedulerWatch(monitor, scheduler)
        watches.add(scheduler._infersan)
        monitor.sync()  # so that the first step finds the checker ready

    def on_init(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        Guard(monitor, "the scheduler hook", RULES)(attach, scheduler)
        return result

    def on_execute(kind: str, wrapped: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        for watch in watches:
            watch.runner.executed = kind, executor
        return wrapped(*args, **kwargs)

    def verify(module: ModuleType) -> None:
        if not hasattr(module, "Scheduler"):
            monitor.log.warning("infersan: nothing is checked: this SGLang has no Scheduler")
            monitor.open("other")
            monitor.missed(RULES, "this SGLang has no Scheduler")

    wrap_on_import(monitor, _SCHEDULER, "Scheduler.__init__", on_init, RULES)
    wrapt.register_post_import_hook(verify, _SCHEDULER)
    for module, name in _EXECUTORS.items():
        wrap_on_import(monitor, module, f"{name}.execute", partial(on_execute, name), ["paths"])
    wrap_on_import(monitor, *front_end.TARGET, front_end.on_render(monitor), [])
    Guard(monitor, "the hook on collectives", COLLECTIVE_RULES)(
        lambda: _part("distributed.parallel").install(monitor)
    )


def _part(name: str) -> Any:
    """They import torch, which a process that only reads traces does not have."""
    return importlib.import_module(f"{__name__}.{name}")
