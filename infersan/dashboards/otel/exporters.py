"""The SDK's exporters and resource, which read the environment."""

import os
import socket
from importlib import import_module
from typing import Any

from opentelemetry.sdk.metrics.export import ConsoleMetricExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from infersan.dashboards.otel.config import GRPC, option

_SIGNALS = {
    "TRACES": ("trace_exporter", "OTLPSpanExporter", ConsoleSpanExporter),
    "METRICS": ("metric_exporter", "OTLPMetricExporter", ConsoleMetricExporter),
}


def resource(service: str) -> Resource:
    """What OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES give comes first."""
    given, host = Resource.create(), socket.gethostname()
    ours = {"host.name": host, "service.instance.id": f"{host}-{os.getpid()}"}
    ours = {key: value for key, value in ours.items() if key not in given.attributes}
    if str(given.attributes["service.name"]).startswith("unknown_service"):
        ours["service.name"] = service
    return given.merge(Resource(ours))


def create(signal: str, protocol: str) -> Any:
    module, name, console = _SIGNALS[signal]
    if protocol == "console":
        return console()
    package = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}"
    exporter = getattr(import_module(f"{package}.{module}"), name)
    if protocol != GRPC:
        return exporter()
    # From its variable, the gRPC exporter takes only gzip, and raises on the other two.
    methods = import_module("grpc").Compression
    chosen = option(os.environ, signal, "COMPRESSION").title()
    return exporter(compression=getattr(methods, chosen, methods.NoCompression))
