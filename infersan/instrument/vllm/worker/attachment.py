"""Gives each new worker its hooks, and tells them of what the process makes later."""

import weakref
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import duties
from infersan.instrument.vllm.compat.runner_v1 import V1Reader
from infersan.instrument.vllm.distributed import parallel
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.instrument.vllm.worker.runner_v2 import V2Reader
from infersan.instrument.vllm.worker.steps import WorkerWatch
from infersan.patches import Call

_READERS: dict[str, type[RunnerReader]] = {
    "vllm.v1.worker.gpu_model_runner": V1Reader,
    "vllm.v1.worker.gpu.model_runner": V2Reader,
}
_watches: "weakref.WeakSet[WorkerWatch]" = weakref.WeakSet()


def attach(recorder: Recorder, wrapper: Any) -> None:
    worker = wrapper.worker
    if parallel.is_parallel(worker.vllm_config):
        Guard(recorder, "joining the run", [])(parallel.join_run, recorder, worker.vllm_config)
    layout = worker.vllm_config.parallel_config
    is_apart = layout.world_size > 1 or layout.distributed_executor_backend in ("mp", "ray")
    recorder.open("worker" if is_apart else "engine core")
    runner, rules = type(worker.model_runner), duties.of_worker(recorder, worker)
    readers = [_READERS[base.__module__] for base in runner.__mro__ if base.__module__ in _READERS]
    if readers:
        _watches.add(WorkerWatch(recorder, worker, readers[0]))
    else:
        recorder.missed(rules, f"the model runner {runner.__name__} is not known")


def on_adapter(call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    adapter = call(manager, *args, **kwargs)
    for watch in _watches:
        watch.adapter_guard(watch.loaded, manager, adapter)
    return adapter


def on_connector(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The worker's half of a KV connector is made after the worker."""
    connector = call(*args, **kwargs)
    for watch in _watches:
        watch.transfer_guard(watch.connected, connector)
    return connector
