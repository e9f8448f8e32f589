"""The metrics as observable instruments, on a provider of our own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

import infersan
from infersan.dashboards.metrics.series import METRICS, Sample
from infersan.dashboards.otel import exporters

# A collector's Prometheus exporter turns these back into the names that /metrics has.
_NAMES = {
    "infersan_tokens_escaped": "infersan.tokens.escaped",
    "infersan_records_dropped": "infersan.records.dropped",
    "infersan_last_step_age_seconds": "infersan.last_step.age",
}


class Meters:
    def __init__(
        self,
        protocols: list[str],
        resource: Resource,
        sample: Callable[[], Mapping[str, list[Sample]]],
    ) -> None:
        self._sample = sample
        self._latest: Mapping[str, list[Sample]] = {}
        self._readers = [
            PeriodicExportingMetricReader(exporters.create("METRICS", each)) for each in protocols
        ]
        self._provider = MeterProvider(self._readers, resource, shutdown_on_exit=False)
        meter = self._provider.get_meter("infersan", infersan.__version__)
        for metric in METRICS:
            is_counter = metric.kind == "counter"
            create: Any = (
                meter.create_observable_counter if is_counter else meter.create_observable_gauge
            )
            name = _NAMES.get(metric.name, metric.name.replace("_", ".", 1))
            unit = "s" if metric.name.endswith("_seconds") else ""
            create(name, [partial(self._observe, metric.name)], unit, metric.help)

    def flush(self) -> None:
        """Blocks for as long as the collector takes."""
        for reader in self._readers:
            reader.force_flush()

    def _observe(self, name: str, _: CallbackOptions) -> list[Observation]:
        if name == METRICS[0].name:  # the SDK asks in the order of creation: one look serves all
            self._latest = self._sample()
        # Unary plus makes a number of a bool.
        return [Observation(+value, labels) for labels, value in self._latest.get(name, ())]
