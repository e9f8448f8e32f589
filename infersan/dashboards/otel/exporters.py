"""The SDK's exporters and resource, made from a `Config`."""

import base64
import importlib
import os
import socket
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricExportResult
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExportResult
from opentelemetry.util.re import parse_env_headers

from infersan.dashboards.otel import quiet
from infersan.dashboards.otel.config import GRPC, Target

_SIGNALS: dict[str, tuple[str, str, Any, Any]] = {
    "spans": ("trace_exporter", "OTLPSpanExporter", ConsoleSpanExporter, SpanExportResult),
    "metrics": ("metric_exporter", "OTLPMetricExporter", ConsoleMetricExporter, MetricExportResult),
}
_HAS_COMPRESSION = {"grpc": "grpc", "http": "opentelemetry.exporter.otlp.proto.http"}


def resource(service: str) -> Resource:
    """What OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES give comes first."""
    quiet.cover_loggers()
    given = Resource.create()
    host = socket.gethostname()
    ours = {"host.name": host, "service.instance.id": f"{host}-{os.getpid()}"}
    ours = {key: value for key, value in ours.items() if key not in given.attributes}
    if str(given.attributes["service.name"]).startswith("unknown_service"):
        ours["service.name"] = service
    return given.merge(Resource(ours))


def create(signal: str, target: Target, complaints: quiet.Complaints) -> Any:
    module, name, console, _ = _SIGNALS[signal]
    if target.protocol == "console":
        return _Exporter(console(), signal, complaints)
    package = "grpc" if target.protocol == GRPC else "http"
    otlp = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{package}.{module}")
    methods = importlib.import_module(_HAS_COMPRESSION[package]).Compression
    quiet.cover_loggers()
    url, headers = urlsplit(target.endpoint), dict(parse_env_headers(target.headers, liberal=True))
    credentials, _, host = url.netloc.rpartition("@")
    if credentials:  # gRPC would take them for a part of the host's name
        token = base64.b64encode(unquote_to_bytes(credentials)).decode()
        headers.setdefault("authorization", f"Basic {token}")
    endpoint = url._replace(netloc=host).geturl().removeprefix("//")
    method = methods[
        "NoCompression" if target.compression == "none" else target.compression.title()
    ]
    exporter = getattr(otlp, name)(
        endpoint=endpoint, headers=headers, timeout=target.timeout, compression=method
    )
    quiet.cover_loggers()
    return _Exporter(exporter, signal, complaints)


class _Exporter:
    """Is quiet, and does nothing in a forked child, where the SDK starts its threads again."""

    def __init__(self, exporter: Any, signal: str, complaints: quiet.Complaints) -> None:
        self._exporter = exporter
        self._signal = signal
        self._complaints = complaints
        self._pid = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exporter, name)

    def export(self, data: Any, **options: Any) -> Any:
        results = _SIGNALS[self._signal][-1]
        if self._pid != os.getpid():
            return results.FAILURE
        with quiet.silenced() as held:
            try:
                result = self._exporter.export(data, **options)
            except Exception:  # the SDK would log its text, which may hold the URL or a header
                result = results.FAILURE
        if result is not results.SUCCESS:
            self._complaints.of_export(self._signal, held)
        return result
