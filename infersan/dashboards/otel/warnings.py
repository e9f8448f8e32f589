"""Stands in for the SDK's log, which has a line for each retry and quotes endpoints and headers."""

import enum
import logging
import time

REPEAT_SECONDS = 600.0
_SETTINGS = {
    "opentelemetry.util.re": "OTEL_EXPORTER_OTLP_HEADERS or a signal's own headers",
    "opentelemetry.sdk.resources": "OTEL_RESOURCE_ATTRIBUTES",
}


class Warnings(logging.Handler):
    """Says each thing at most once in `REPEAT_SECONDS`."""

    def __init__(self, log: logging.Logger) -> None:
        super().__init__(logging.WARNING)
        self._log = log
        self._due: dict[str, float] = {}

    def take_over(self) -> None:
        logging.getLogger("opentelemetry").handlers = [self]
        for name in ("opentelemetry", "urllib3"):
            logging.getLogger(name).propagate = False

    def say(self, topic: str, detail: str = "") -> None:
        if (now := time.monotonic()) >= self._due.get(topic, now):
            self._due[topic] = now + REPEAT_SECONDS
            self._log.warning("infersan: %s%s", topic, detail)

    def emit(self, record: logging.LogRecord) -> None:
        """Of the SDK's words, only a status code is known to hold no secret."""
        if record.name in _SETTINGS:
            self.say(f"the OpenTelemetry SDK ignored a wrong value in {_SETTINGS[record.name]}")
        elif record.name.startswith("opentelemetry.exporter") or record.levelno >= logging.ERROR:
            values = record.args or ()
            signal = "metrics" if "metric" in record.name or "metrics" in values else "spans"
            codes = [f" ({v.name})" for v in values if isinstance(v, enum.Enum)]
            codes += [f" (HTTP {v})" for v in values if isinstance(v, int) and 300 <= v < 600]
            detail = "".join(codes) + "; check the OTLP endpoint and protocol"
            self.say(f"could not export {signal} to the OpenTelemetry collector", detail)
