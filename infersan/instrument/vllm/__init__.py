"""Hooks for vLLM 0.30 to 0.36. Differences between releases are in `compat`."""

from typing import Any

from infersan.instrument.hooks import Guard, Row
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import patch_distributed, runs
from infersan.instrument.vllm import compat, front_end, patrols, startup, table
from infersan.instrument.vllm.compat import ray_graph
from infersan.instrument.vllm.distributed import parallel
from infersan.instrument.vllm.output import requests as output
from infersan.instrument.vllm.output import routes
from infersan.instrument.vllm.replay import turns
from infersan.instrument.vllm.scheduler import client_inputs, requests
from infersan.instrument.vllm.scheduler import steps as scheduler
from infersan.instrument.vllm.worker import attachment, paths, relay, runner_v2
from infersan.instrument.vllm.worker import steps as worker
from infersan.patches import Call, Wrapper, around, when_imported


def pass_to_ray(*variables: str) -> None:
    """Ray's actors get only the variables with the prefixes that vLLM lists."""

    def add(module: Any) -> None:
        if isinstance(prefixes := getattr(module, "DEFAULT_ENV_VAR_PREFIXES", None), set):
            prefixes.update(variables)

    when_imported(add, "vllm.ray.ray_env")


def install(recorder: Recorder) -> None:
    """Each process attaches to the parts that it goes on to create."""
    origins = Guard(recorder, "the hook on new requests", table.ORIGINS.rules)
    embeddings = Guard(recorder, "the look at clients' embeddings", [client_inputs.RULE])

    def attach(row: Row, name: str, function: Call, where: str) -> Wrapper:
        # A guard for each object, so that an error in one engine leaves a later one checked.
        def hook(call: Call, made: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = call(made, *args, **kwargs)
            Guard(recorder, where, row.rules)(function, recorder, made)
            return result

        row.on_import(recorder, **{name: around(hook)})
        return around(hook)

    def preprocess(call: Call, core: Any, /, *args: Any, **kwargs: Any) -> Any:
        arrival = origins(requests.Arrival, args[0] if args else kwargs.get("request"))
        result = call(core, *args, **kwargs)
        origins(requests.remember, result, arrival)
        embeddings(client_inputs.inspect, core, result)
        return result

    attach(table.SCHEDULER, "__init__", scheduler.attach, "the scheduler hook")
    attach(table.CORE, "get_supported_tasks", scheduler.confirm, "the engine core hook")
    for engine in (table.ONLINE, table.OFFLINE):
        attach(engine, "__init__", output.attach, "the hook on outputs")
    in_worker = attach(table.NEW_WORKER, "init_device", attachment.attach, "the worker hook")
    Guard(recorder, "the hook on Ray's actor", worker.RULES)(ray_graph.wrap_in_actor, in_worker)
    rpc = origins.before(scheduler.workers_called)
    table.ORIGINS.on_import(recorder, preprocess_add_request=around(preprocess), collective_rpc=rpc)
    ray = Guard(recorder, "the hook on Ray's executor", worker.RULES)
    for row, wrapper in (
        (table.EXECUTOR, relay.ask_every_rank),
        (table.RAY_EXECUTOR, ray.before(ray_graph.ask_every_actor)),
        (table.V2_DISPATCH, runner_v2.on_dispatch),
        (table.ENCODER, around(paths.on_encoder)),
        (table.ADAPTER_LOAD, around(attachment.on_adapter)),
        (table.NEW_CONNECTOR, around(attachment.on_connector)),
        (table.NEW_GROUP, around(parallel.on_group)),
        (table.MICRO_BATCH, parallel.on_stage),
    ):
        row.on_import(recorder, wrapper)

    def explain_errors(engine: Any) -> None:
        """In any mode, since an operator may switch to `contain`."""
        if not compat.outputs_have_errors(engine):
            table.OUTPUTS.on_import(recorder, compat.raise_our_errors)

    when_imported(explain_errors, "vllm.v1.engine")
    parallel.look_at_dead_workers(recorder)
    startup.install(recorder)
    patrols.install(recorder)
    turns.install(recorder)  # outermost, so that `infersan.check` audits before it patrols
    front_end.install(recorder)
    routes.install(recorder)
    patch_distributed("init_process_group", runs.offer(recorder))
    pass_to_ray("INFERSAN")
