"""One run's history, placed on its axis and packed for the page."""

from collections import defaultdict
from typing import Any

import numpy as np

from infersan.dashboards.viewer.alignment import Alignment, align
from infersan.dashboards.viewer.axis import Axis
from infersan.dashboards.viewer.columns import Column, Store, Table, take
from infersan.dashboards.viewer.gather import PHASES, Gathered, Scheduler
from infersan.trace.reader import Run

_SHAPE = "kind", "path", "rows", "tokens", "paddedRows", "paddedTokens", "key", "reason"
_KIND = "op", "dtype", "shape", "phase", "calls"


def pack_run(run: Run, store: Store) -> dict[str, Any]:
    data, violations = Gathered(run), run.violations
    # Healthy ranks are also a few calls apart, when they are shut down or read while they run.
    settled = any(violation.severity == "stall" or not run.live for violation in violations)
    groups = {
        key: align(key[1], key[2], members, list(data.kinds), settled=settled)
        for key, members in data.groups.items()
    }
    forwards = {key: data.workers[key].forwards.table() for key in sorted(data.workers)}
    engines = sorted({*data.schedulers, *(engine for engine, _ in forwards)})
    steps = {engine: data.schedulers[engine].steps.table() for engine in engines}
    axis = _axis(steps, forwards, list(groups.values()))
    return {
        "columns": store.put({"time": axis.times}),
        "phases": PHASES,
        "shapes": [dict(zip(_SHAPE, shape, strict=True)) for shape in data.shapes],
        "kinds": [dict(zip(_KIND, kind, strict=True)) for kind in data.kinds],
        "roles": list(data.roles),
        "engines": [
            _engine(engine, data.schedulers[engine], steps[engine], axis, store)
            for engine in engines
        ],
        "workers": [
            {
                "engine": engine,
                "rank": rank,
                "host": data.workers[engine, rank].host,
                "forwards": store.put(_placed(engine, table, axis)),
                "asides": store.put(data.workers[engine, rank].asides.table()),
            }
            for (engine, rank), table in forwards.items()
        ],
        "groups": [_group(key[1], group, axis, store) for key, group in groups.items()],
        "marks": [_x(axis, v.engine, v.step, v.time // 1000) for v in violations],
    }


def _axis(
    steps: dict[int, Table], forwards: dict[tuple[int, int], Table], groups: list[Alignment]
) -> Axis:
    sightings = defaultdict(list, {engine: [table] for engine, table in steps.items()})
    apart: dict[int, Column] = {}
    for (engine, _), table in forwards.items():
        sightings[engine].append(table)
        times = table["time"][table["step"] == 0]
        apart[engine] = max(apart.get(engine, times), times, key=len)
    for calls in (group.calls for group in groups):
        for engine in np.unique(calls["engine"]).tolist():
            sightings[engine].append(take(calls, calls["engine"] == engine))
    stepless = [group.calls["time"][group.calls["step"] == 0] for group in groups]
    if steps:  # an engine's set-up needs one column, not one a call
        stepless = [np.sort(np.concatenate(stepless))[:1]] if stepless else []
    return Axis(sightings, [*apart.values(), *stepless])


def _engine(number: int, scheduler: Scheduler, steps: Table, axis: Axis, store: Store) -> Any:
    steps = take(steps, np.argsort(steps["step"], kind="stable"))
    steps["x"] = axis.place(number, steps["step"], steps["time"])
    for transfer in scheduler.transfers.values():
        for event in transfer["events"]:
            event["x"] = _x(axis, number, event["step"], event["time"])
    return {
        "number": number,
        "axis": store.put({name: axis.engines[number][name] for name in ("step", "x")}),
        "steps": store.put(steps),
        "batches": store.put(scheduler.batches.table()),
        "rows": store.put(scheduler.rows.table()),
        "grants": store.put(scheduler.grants.table()),
        "releases": store.put(scheduler.releases.table()),
        "stays": [[sequence, *rest] for sequence, rest in sorted(scheduler.admissions.items())],
        "transfers": list(scheduler.transfers.values()),
    }


def _placed(engine: int, forwards: Table, axis: Axis) -> Table:
    x, apart = axis.place(engine, forwards["step"], forwards["time"]), forwards["step"] == 0
    x[apart] = axis.place_apart(forwards["time"][apart])
    return take(forwards | {"x": x}, np.argsort(x, kind="stable"))


def _group(name: str, group: Alignment, axis: Axis, store: Store) -> dict[str, Any]:
    calls = group.calls
    x = np.zeros_like(calls["sequence"])
    for engine in np.unique(calls["engine"]).tolist():
        own = calls["engine"] == engine
        x[own] = axis.place(engine, calls["step"][own], calls["time"][own])
    shared = {field: calls[field] for field in ("sequence", "stage")}
    return {
        "name": name,
        "calls": store.put(shared | {"column": np.maximum.accumulate(x)}),
        "members": [{"rank": rank, **store.put(cells)} for rank, cells in group.ranks.items()],
    }


def _x(axis: Axis, engine: int, step: int, time: int) -> int:
    return int(axis.place(engine, np.array([step]), np.array([time]))[0])
