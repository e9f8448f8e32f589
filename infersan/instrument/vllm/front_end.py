"""Hooks on the API server: our metrics join its `/metrics`, and it serves the runbook.

Counters made in the engine core or a worker never reach that route, so each API server reads them
from the run's trace files.
"""

import weakref
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table


def install(recorder: Recorder) -> None:
    metrics = Metrics(recorder)
    table.METRICS.on_import(
        recorder,
        get_prometheus_registry=metrics.guard.after(metrics.join),
        attach_router=Guard(recorder, "the runbook's route", []).before(_add_runbook),
    )
    table.MULTIPROCESS.on_import(recorder, metrics.guard.after(metrics.join_multiprocess))
    guard = Guard(recorder, "the note on the Rust front end", [])
    table.RUST.on_import(recorder, guard.before(lambda *_, **__: _note_rust(recorder)))


class Metrics:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.guard = Guard(recorder, "the metrics", [])
        self._collector: Any = None
        self._joined: weakref.WeakSet[Any] = weakref.WeakSet()

    def join_multiprocess(self, _: Any, __: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        """With several API servers, the route makes a registry of its own for each scrape."""
        if self._collector and registry:
            self.join(registry)

    def join(self, registry: Any, *_: Any, **__: Any) -> None:
        from infersan.dashboards.metrics.scrape import RunCollector

        if self._collector is None:
            folder = self._recorder.settings.directory / self._recorder.run
            self._collector = RunCollector(folder, self.guard, self._recorder.log)
        if registry not in self._joined:
            registry.register(self._collector)
            self._joined.add(registry)


def _note_rust(recorder: Recorder) -> None:
    """vLLM's Rust front end runs none of these hooks. The process that starts it says so."""
    recorder.open("launcher")
    reason = "the Rust front end does not serve infersan's {}; `infersan watch` does"
    recorder.not_covered(["metrics"], reason.format("series on /metrics"))
    recorder.not_covered(["runbook"], reason.format("runbook"))
    recorder.not_covered(["output.text"], "the Rust front end")


def _add_runbook(app: Any, *_: Any, **__: Any) -> None:
    from starlette.responses import HTMLResponse

    from infersan.dashboards import runbook

    def infersan_runbook(_: Any) -> Any:  # vLLM logs the name of each route's function
        return HTMLResponse(runbook.page())

    app.add_route("/infersan/runbook", infersan_runbook, include_in_schema=False)
