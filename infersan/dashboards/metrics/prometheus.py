"""The metrics, for prometheus-client."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from infersan.dashboards.metrics.series import METRICS, Sample

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}


class TraceCollector(Collector):
    """Takes its samples at each scrape, so nothing runs between scrapes."""

    def __init__(self, sample: Callable[[], dict[str, list[Sample]] | None]) -> None:
        self._sample = sample

    def describe(self) -> Iterator[Metric]:
        return (_FAMILIES[metric.kind](metric.name, metric.help) for metric in METRICS)

    def collect(self) -> Iterator[Metric]:
        if (samples := self._sample()) is None:
            return
        for metric, family in zip(METRICS, self.describe(), strict=True):
            name = metric.name + ("_total" if metric.kind == "counter" else "")
            for labels, value in samples[metric.name]:
                family.add_sample(name, labels, float(value))
            yield family
