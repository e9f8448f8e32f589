"""Hooks on the API server: our metrics join its `/metrics`, and it serves the runbook.

Counters made in the engine core or a worker never reach that route, so each API server reads them
from the run's trace files.
"""

import weakref
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table


def install(monitor: Recorder) -> None:
    metrics = Metrics(monitor)
    table.METRICS.on_import(
        monitor,
        get_prometheus_registry=metrics.guard.after(metrics.join),
        attach_router=Guard(monitor, "the runbook's route", []).before(_add_runbook),
    )
    table.MULTIPROCESS.on_import(monitor, metrics.guard.after(metrics.join_multiprocess))
    guard = Guard(monitor, "the note on the Rust front end", [])
    table.RUST.on_import(monitor, guard.before(lambda *_, **__: _note_rust(monitor)))


class Metrics:
    def __init__(self, monitor: Recorder) -> None:
        self._monitor = monitor
        self.guard = Guard(monitor, "the metrics", [])
        self._collector: Any = None
        self._joined: weakref.WeakSet[Any] = weakref.WeakSet()

    def join_multiprocess(self, _: Any, __: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        """With several API servers, the route makes a registry of its own for each scrape."""
        if self._collector and registry:
            self.join(registry)

    def join(self, registry: Any, *_: Any, **__: Any) -> None:
        from infersan.dashboards.metrics.scrape import RunCollector

        if self._collector is None:
            folder = self._monitor.settings.directory / self._monitor.run
            self._collector = RunCollector(folder, self.guard, self._monitor.log)
        if registry not in self._joined:
            registry.register(self._collector)
            self._joined.add(registry)


def _note_rust(monitor: Recorder) -> None:
    """vLLM's Rust front end runs none of these hooks. The process that starts it says so."""
    monitor.open("launcher")
    reason = "the Rust front end does not serve infersan's {}; `infersan watch` does"
    monitor.not_covered(["metrics"], reason.format("series on /metrics"))
    monitor.not_covered(["runbook"], reason.format("runbook"))


def _add_runbook(app: Any, *_: Any, **__: Any) -> None:
    from starlette.responses import HTMLResponse

    from infersan.dashboards import runbook

    def infersan_runbook(_: Any) -> Any:  # vLLM logs the name of each route's function
        return HTMLResponse(runbook.page())

    app.add_route("/infersan/runbook", infersan_runbook, include_in_schema=False)
