"""Hooks that go on only with OpenTelemetry: they keep the requests' own traces."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import wrapt

from infersan.instrument.hooks import Guard, wrap_on_import
from infersan.instrument.recorder import Recorder

_FRONT_END = "vllm.v1.engine.async_llm"
_headers: ContextVar[Mapping[str, str] | None] = ContextVar("infersan_headers", default=None)


def install(monitor: Recorder, variables: list[str]) -> None:
    """Call after the other hooks. Ray's actors are to get the `variables`, which are prefixes."""

    def pass_to_ray(module: Any) -> None:
        if isinstance(prefixes := getattr(module, "DEFAULT_ENV_VAR_PREFIXES", None), set):
            prefixes.update(variables)

    wrapt.register_post_import_hook(pass_to_ray, "vllm.ray.ray_env")
    if monitor.otel and monitor.otel.traces:
        _keep_headers(monitor, Guard(monitor, "the OpenTelemetry hook", []))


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
