"""What the OTEL_* variables ask for. A wrong value is warned of, and never quoted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from urllib.parse import urlsplit

TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
GRPC, HTTP = "grpc", "http/protobuf"
DEFAULT_SHARE = 0.01
_GRPC_PORT = 4317
_TIMEOUT_SECONDS = 10.0
_PACKAGES = {
    GRPC: "opentelemetry.exporter.otlp.proto.grpc",
    HTTP: "opentelemetry.exporter.otlp.proto.http",
}


@dataclass(frozen=True)
class Target:
    protocol: str  # GRPC, HTTP or "console"
    endpoint: str = field(default="", repr=False)
    headers: str = field(default="", repr=False)
    timeout: float = _TIMEOUT_SECONDS
    compression: str = "none"


@dataclass(frozen=True)
class Config:
    traces: list[Target]
    metrics: list[Target]
    share: float  # of the steps that get a span
    queue: int
    batch: int
    delay_ms: int
    interval_ms: int
    timeout_ms: int


def read(environ: Mapping[str, str]) -> tuple[Config | None, list[str]]:
    """None if nothing is to be exported; and the warnings."""
    variables = _Variables(environ)
    if variables.text("OTEL_SDK_DISABLED").lower() == "true":
        return None, []
    traces, metrics = variables.targets("TRACES"), variables.targets("METRICS")
    if not (traces or metrics):
        return None, list(variables.warnings)
    needed = ["opentelemetry.sdk", *(_PACKAGES.get(t.protocol) for t in traces + metrics)]
    if missing := next((name for name in needed if name and not _is_installed(name)), None):
        return None, [f"OpenTelemetry is off: {missing} is missing; install infersan's otel extra"]
    queue = variables.number("OTEL_BSP_MAX_QUEUE_SIZE", 2048)
    config = Config(
        traces,
        metrics,
        variables.share(),
        queue,
        min(queue, variables.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)),
        variables.number("OTEL_BSP_SCHEDULE_DELAY", 5000),
        variables.number("OTEL_METRIC_EXPORT_INTERVAL", 60_000),
        variables.number("OTEL_METRIC_EXPORT_TIMEOUT", 30_000),
    )
    return config, list(variables.warnings)


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False


class _Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.warnings: dict[str, None] = {}  # both signals may read one variable

    def text(self, name: str) -> str:
        return self._environ.get(name, "").strip().strip("\"'").strip()

    def number(self, name: str, default: int) -> int:
        text = self.text(name)
        if text.isdecimal() and len(text) < 10 and int(text):
            return int(text)
        if text:
            self._wrong(name, "a whole number from 1 to 999999999", f"using {default}")
        return default

    def share(self) -> float:
        """A step has no parent span, so a parent-based sampler is its root sampler."""
        sampler = self.text("OTEL_TRACES_SAMPLER").lower().removeprefix("parentbased_")
        if sampler in ("always_on", "always_off"):
            return float(sampler == "always_on")
        fallback = f"sampling {DEFAULT_SHARE:.0%} of steps"
        if sampler not in ("", "traceidratio"):
            known = "always_on, always_off or traceidratio, with or without parentbased_"
            self._wrong("OTEL_TRACES_SAMPLER", known, fallback)
            return DEFAULT_SHARE
        if not (argument := self.text("OTEL_TRACES_SAMPLER_ARG")):
            return 1.0 if sampler else DEFAULT_SHARE
        if 0 <= (share := _float(argument)) <= 1:
            return share
        self._wrong("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1", fallback)
        return DEFAULT_SHARE

    def targets(self, signal: str) -> list[Target]:
        variable = f"OTEL_{signal}_EXPORTER"
        names = {name.strip() for name in self.text(variable).lower().split(",")} - {""}
        if names - {"otlp", "console", "none"}:
            self._wrong(variable, "otlp, console or none", "infersan ignores other exporters")
        if "none" in names:
            return []
        wants_otlp = "otlp" in names or (not names and self._option(signal, "ENDPOINT")[1])
        otlp = self._otlp(signal) if wants_otlp else None
        return ([otlp] if otlp else []) + ([Target("console")] if "console" in names else [])

    def _otlp(self, signal: str) -> Target | None:
        variable, endpoint = self._option(signal, "ENDPOINT")
        try:
            url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
            port = url.port
            is_valid = url.scheme in ("", "http", "https", "grpc") and bool(url.hostname)
        except ValueError:
            is_valid = False
        if endpoint and not is_valid:
            self._wrong(variable, "a URL such as http://localhost:4318", "nothing is sent there")
            return None
        protocol = self._protocol(signal, port == _GRPC_PORT or url.scheme == "grpc")
        if not endpoint:
            url = urlsplit(f"http://localhost:{_GRPC_PORT if protocol == GRPC else 4318}")
        if url.scheme == "grpc" or (protocol == HTTP and not url.scheme):
            url = url._replace(scheme="http")
        if protocol == GRPC:
            url = url._replace(path="", query="")
        elif signal not in variable:
            url = url._replace(path=f"{url.path.rstrip('/')}/v1/{signal.lower()}")
        headers = self._option(signal, "HEADERS")[1]
        compression = self._compression(signal)
        return Target(protocol, url.geturl(), headers, self._timeout(signal), compression)

    def _compression(self, signal: str) -> str:
        """Left to itself, the SDK's gRPC exporter raises on `none`, which is specified."""
        variable, name = self._option(signal, "COMPRESSION")
        if name.lower() in ("gzip", "deflate"):
            return name.lower()
        if name.lower() not in ("", "none"):
            self._wrong(variable, "gzip, deflate or none", "using none")
        return "none"

    def _timeout(self, signal: str) -> float:
        """The specification means milliseconds, and Python's SDK, which vLLM uses, seconds."""
        variable, text = self._option(signal, "TIMEOUT")
        if 0 < (timeout := _float(text)) < 1e9:
            return timeout if timeout < 100 else timeout / 1000
        if text:
            self._wrong(variable, "a positive number", f"using {_TIMEOUT_SECONDS:.0f} s")
        return _TIMEOUT_SECONDS

    def _protocol(self, signal: str, looks_like_grpc: bool) -> str:
        variable, protocol = self._option(signal, "PROTOCOL")
        if protocol.lower() in _PACKAGES:
            return protocol.lower()
        default = GRPC if looks_like_grpc else HTTP
        if protocol:
            self._wrong(variable, f"{GRPC} or {HTTP}", f"using {default}")
        return default

    def _option(self, signal: str, option: str) -> tuple[str, str]:
        """The variable that decides, and its value."""
        own, general = f"OTEL_EXPORTER_OTLP_{signal}_{option}", f"OTEL_EXPORTER_OTLP_{option}"
        name = own if self.text(own) else general
        return name, self.text(name)

    def _wrong(self, name: str, expected: str, consequence: str) -> None:
        self.warnings[f"{name} must be {expected}; {consequence}"] = None
