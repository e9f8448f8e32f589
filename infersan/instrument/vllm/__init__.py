"""Hooks for vLLM 0.30 to 0.36. Differences between releases are in `compat`."""

from collections.abc import Callable
from importlib import metadata
from typing import Any

import wrapt

from infersan.catalog import COLLECTIVE_RULES, RULES, TRANSFER_RULES
from infersan.instrument.hooks import Guard, Wrapper, wrap_on_import
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import around
from infersan.instrument.vllm import compat, front_end
from infersan.instrument.vllm.compat import ray_graph
from infersan.instrument.vllm.distributed import parallel
from infersan.instrument.vllm.scheduler import client_inputs, requests
from infersan.instrument.vllm.scheduler import steps as scheduler
from infersan.instrument.vllm.startup import on_config, on_core
from infersan.instrument.vllm.worker import paths, relay, runner_v2
from infersan.instrument.vllm.worker import steps as worker
from infersan.settings import Mode

_WEIGHT_UPDATES = ("reload_weights", "update_weights", "finish_weight_update")


def describe() -> dict[str, str]:
    try:
        return {"engine": "vllm", "engine_version": metadata.version("vllm")}
    except metadata.PackageNotFoundError:
        return {"engine": "vllm", "engine_version": "unknown"}


def _pass_settings_to_ray(module: Any) -> None:
    """Ray's actors get only the variables with these prefixes."""
    if isinstance(prefixes := getattr(module, "DEFAULT_ENV_VAR_PREFIXES", None), set):
        prefixes.add("INFERSAN")


def install(monitor: Recorder) -> None:
    """Each process attaches to the parts that it goes on to create."""
    for module, name, wrapper, rules in targets(monitor):
        wrap_on_import(monitor, module, name, wrapper, rules)
        if name == "WorkerWrapperBase.init_device":
            guard = Guard(monitor, "the hook on Ray's actor", rules)
            guard(ray_graph.wrap_in_actor, "init_device", wrapper)
    around("init_process_group", parallel.offer_run(monitor))
    # Not among the targets, which every release has.
    ask = ray_graph.ask_every_actor(Guard(monitor, "the hook on Ray's executor", worker.RULES))
    wrap_on_import(monitor, ray_graph.EXECUTOR, ray_graph.DISPATCH, ask, worker.RULES)
    wrapt.register_post_import_hook(_pass_settings_to_ray, "vllm.ray.ray_env")


def targets(monitor: Recorder) -> list[tuple[str, str, Wrapper, list[str]]]:
    """Module, name, wrapper and the rules that rest on it. `infersan doctor` reads this too."""
    origins = Guard(monitor, "the hook on new requests", ["kv.identity"])
    embeddings = Guard(monitor, "the look at clients' embeddings", [client_inputs.RULE])

    def after(attach: Callable[[Recorder, Any], None], where: str, rules: list[str]) -> Any:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            Guard(monitor, where, rules)(attach, monitor, instance)
            return result

        return wrapper

    def preprocess(wrapped: Any, core: Any, args: Any, kwargs: Any) -> Any:
        incoming = args[0] if args else kwargs.get("request")
        arrival = origins(requests.Arrival, incoming)
        result = wrapped(*args, **kwargs)
        origins(requests.remember, result, arrival)
        embeddings(client_inputs.inspect, core, result)
        return result

    def rpc(wrapped: Any, core: Any, args: Any, kwargs: Any) -> Any:
        origins(scheduler.workers_called, core)
        if (args[0] if args else kwargs.get("method")) in _WEIGHT_UPDATES:
            origins(scheduler.weights_changed, core)
        return wrapped(*args, **kwargs)

    every, metrics = list(RULES), front_end.Metrics(monitor)
    in_scheduler = after(scheduler.attach, "the scheduler hook", every)
    in_core = after(scheduler.confirm, "the engine core hook", [])
    in_worker = after(worker.attach, "the worker hook", worker.RULES)
    core, workers = "vllm.v1.engine.core", "vllm.v1.worker"
    connectors = "vllm.distributed.kv_transfer.kv_connector.factory"
    groups, at_shutdown = "vllm.distributed.parallel_state", parallel.on_executor_shutdown(monitor)
    table: list[tuple[str, str, Wrapper, list[str]]] = [
        ("vllm.v1.core.sched.scheduler", "Scheduler.__init__", in_scheduler, every),
        (core, "EngineCore.preprocess_add_request", preprocess, ["kv.identity"]),
        (core, "EngineCore.collective_rpc", rpc, ["kv.identity"]),
        (core, "EngineCore.get_supported_tasks", in_core, []),
        (core, "EngineCore.__init__", on_core(monitor), []),
        ("vllm.engine.arg_utils", "EngineArgs.create_engine_config", on_config(monitor), []),
        (f"{workers}.worker_base", "WorkerWrapperBase.init_device", in_worker, worker.RULES),
        (
            f"{workers}.gpu.model_runner",
            "dispatch_cg_and_sync_dp",
            runner_v2.on_dispatch,
            ["paths"],
        ),
        (relay.EXECUTOR, "MultiprocExecutor.collective_rpc", relay.ask_every_rank, worker.RULES),
        (connectors, "KVConnectorFactory.create_connector", worker.on_connector, TRANSFER_RULES),
        (groups, "GroupCoordinator.__init__", parallel.on_group, COLLECTIVE_RULES),
        (
            f"{workers}.ubatching",
            "UBatchContext._restore_context",
            parallel.on_stage,
            ["stage.sizes"],
        ),
        (relay.EXECUTOR, "MultiprocExecutor.shutdown", at_shutdown, ["collective.stall"]),
        (
            f"{workers}.encoder_cudagraph",
            "EncoderCudaGraphManager.execute",
            paths.on_encoder,
            ["paths"],
        ),
        (front_end.MODULE, "get_prometheus_registry", metrics.on_registry, []),
        (front_end.MULTIPROCESS, "MultiProcessCollector.__init__", metrics.on_multiprocess, []),
        (front_end.MODULE, "attach_router", front_end.on_router(monitor), []),
        ("vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter", worker.on_adapter, []),
    ]
    if monitor.settings.mode is Mode.CONTAIN:
        outputs, put = "vllm.v1.engine.output_processor", "RequestOutputCollector.put"
        table.append((outputs, put, compat.raise_our_errors, []))
    return table
