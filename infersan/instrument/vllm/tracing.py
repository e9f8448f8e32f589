"""Hooks that go on only with OpenTelemetry: they keep the requests' own traces."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.patches import Call, around

_headers: ContextVar[Mapping[str, str] | None] = ContextVar("infersan_headers", default=None)


def install(recorder: Recorder) -> None:
    """Without --otlp-traces-endpoint, vLLM drops a request's traceparent in the API server: in
    0.30 the routes do, after asking `is_tracing_enabled`, and in 0.35 `add_request` does. Letting
    it through does not turn vLLM's own spans on."""
    table.TRACING.on_import(
        recorder,
        is_tracing_enabled=around(_is_enabled),
        add_request=around(_add_request),
        _add_request=Guard(recorder, "the OpenTelemetry hook", []).before(_restore),
    )


async def _is_enabled(*_: Any, **__: Any) -> bool:
    return True


async def _add_request(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    token = _headers.set(kwargs.get("trace_headers"))
    try:
        return await call(*args, **kwargs)
    finally:
        _headers.reset(token)


def _restore(_engine: Any, request: Any, *_: Any, **__: Any) -> None:
    request.trace_headers = request.trace_headers or _headers.get()
