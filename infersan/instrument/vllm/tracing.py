"""Hooks that go on only with OpenTelemetry: where export starts, and the requests' own traces."""

import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import wrapt

from infersan.checker import step_spans
from infersan.instrument.recorder import Recorder
from infersan.checker.telemetry import Telemetry
from infersan.events import Origin
from infersan.instrument.hooks import Guard, wrap_on_import
from infersan.instrument.vllm.scheduler.requests import arrival_of

_FRONT_END = "vllm.v1.engine.async_llm"
_headers: ContextVar[Mapping[str, str] | None] = ContextVar("infersan_headers", default=None)


def install(monitor: Recorder, telemetry: Telemetry, variables: list[str]) -> None:
    """Call after the other hooks. Ray's actors are to get the `variables`, which are prefixes."""
    guard = Guard(monitor, "the OpenTelemetry hook", [])

    def after(module: str, name: str, attach: Any) -> None:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            guard(attach, telemetry, instance)
            return result

        wrap_on_import(monitor, module, name, wrapper, [])

    def pass_to_ray(module: Any) -> None:
        if isinstance(prefixes := getattr(module, "DEFAULT_ENV_VAR_PREFIXES", None), set):
            prefixes.update(variables)

    after("vllm.v1.core.sched.scheduler", "Scheduler.__init__", _in_scheduler)
    after("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device", _in_worker)
    wrapt.register_post_import_hook(pass_to_ray, "vllm.ray.ray_env")
    if telemetry.config.traces:
        _keep_headers(monitor, guard)


def _in_scheduler(telemetry: Telemetry, scheduler: Any) -> None:
    """An engine core makes its scheduler after it has forked its workers."""
    alive = weakref.ref(scheduler)

    def queued() -> list[Origin]:
        requests = list(getattr(alive(), "requests", {}).values())
        return [arrival_of(request).origin for request in requests]

    if telemetry.config.traces and (watch := getattr(scheduler, "_infersan", None)):
        step_spans.follow(telemetry, watch.replica, queued)
    telemetry.start(offers_metrics=True)


def _in_worker(telemetry: Telemetry, worker: Any) -> None:
    """A host may have workers and no scheduler."""
    parallel = worker.vllm_config.parallel_config
    if parallel.use_ray or getattr(parallel, "node_rank_within_dp", 0):
        telemetry.start(offers_metrics=True)


def _keep_headers(monitor: Recorder, guard: Guard) -> None:
    """Without --otlp-traces-endpoint, vLLM drops a request's traceparent in the API server: in
    0.30 the routes do, after asking `is_tracing_enabled`, and in 0.35 `add_request` does. Letting
    it through does not turn vLLM's own spans on."""

    async def is_enabled(*_: Any) -> bool:
        return True

    async def add_request(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        token = _headers.set(kwargs.get("trace_headers"))
        try:
            return await wrapped(*args, **kwargs)
        finally:
            _headers.reset(token)

    def restore(args: Any, kwargs: Any) -> None:
        request = args[0] if args else kwargs["request"]
        request.trace_headers = request.trace_headers or _headers.get()

    def send(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        guard(restore, args, kwargs)
        return wrapped(*args, **kwargs)

    wrap_on_import(monitor, _FRONT_END, "AsyncLLM.is_tracing_enabled", is_enabled, [])
    wrap_on_import(monitor, _FRONT_END, "AsyncLLM.add_request", add_request, [])
    wrap_on_import(monitor, _FRONT_END, "AsyncLLM._add_request", send, [])
