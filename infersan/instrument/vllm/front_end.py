"""Hooks on the API server: our metrics join its `/metrics`, and it serves the runbook.

Counters made in the engine core or a worker never reach that route, so each API server reads them
from the run's trace files.
"""

import weakref
from typing import Any

from infersan.instrument.hooks import Guard, Wrapper, wrap_on_import
from infersan.instrument.recorder import Recorder

MODULE = "vllm.entrypoints.serve.instrumentator.metrics"
MULTIPROCESS = "prometheus_client.multiprocess"


class Metrics:
    def __init__(self, monitor: Recorder) -> None:
        self._monitor = monitor
        self._guard = Guard(monitor, "the metrics", [])
        self._collector: Any = None
        self._joined: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_registry(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        registry = wrapped(*args, **kwargs)
        self._guard(self._join, registry)
        return registry

    def on_multiprocess(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """With several API servers, the route makes a registry of its own for each scrape."""
        result = wrapped(*args, **kwargs)
        if self._collector and (registry := args[0] if args else kwargs.get("registry")):
            self._guard(self._join, registry)
        return result

    def _join(self, registry: Any) -> None:
        from infersan.dashboards.metrics.scrape import RunCollector

        if self._collector is None:
            folder = self._monitor.settings.directory / self._monitor.run
            self._collector = RunCollector(folder, self._guard, self._monitor.log)
        if registry not in self._joined:
            registry.register(self._collector)
            self._joined.add(registry)


def on_router(monitor: Recorder) -> Wrapper:
    def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        Guard(monitor, "the runbook's route", [])(_add_runbook, *args[:1] or [kwargs.get("app")])
        return wrapped(*args, **kwargs)

    return wrapper


def note_if_rust(monitor: Recorder) -> None:
    """vLLM's Rust front end runs none of these hooks. The process that starts it says so."""

    def note() -> None:
        monitor.open("launcher")
        reason = "the Rust front end does not serve infersan's {}; `infersan watch` does"
        monitor.not_covered(["metrics"], reason.format("series on /metrics"))
        monitor.not_covered(["runbook"], reason.format("runbook"))

    def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        Guard(monitor, "the note on the Rust front end", [])(note)
        return wrapped(*args, **kwargs)

    wrap_on_import(monitor, "vllm.v1.utils", "RustFrontendProcessManager.__init__", wrapper, [])


def _add_runbook(app: Any) -> None:
    from starlette.responses import HTMLResponse

    from infersan.dashboards import runbook

    def infersan_runbook(_: Any) -> Any:  # vLLM logs the name of each route's function
        return HTMLResponse(runbook.page())

    app.add_route("/infersan/runbook", infersan_runbook, include_in_schema=False)
