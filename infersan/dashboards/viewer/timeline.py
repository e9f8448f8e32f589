"""One run's history, placed on its axis and packed for the page."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from infersan.dashboards.viewer.alignment import Alignment, align
from infersan.dashboards.viewer.axis import Axis
from infersan.dashboards.viewer.columns import Column, Store, Table, take
from infersan.dashboards.viewer.endings import Summaries, endings, read_summaries
from infersan.dashboards.viewer.gather import PHASES, Gathered, Member, Scheduler
from infersan.records import Violation
from infersan.trace.reader import Run

_SHAPE = "kind", "path", "rows", "tokens", "paddedRows", "paddedTokens", "key", "reason"
_KIND = "op", "dtype", "shape", "phase", "calls"


def pack_run(run: Run, data: Gathered, store: Store) -> dict[str, Any]:
    violations, summaries = run.violations, read_summaries(run)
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
            | {"stays": _stays(engine, data.schedulers[engine], summaries, violations)}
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
        "groups": [
            {"name": key[1], "title": title} | _group(group, data.groups[key], axis, store)
            for (key, group), title in zip(groups.items(), _titles(data), strict=True)
        ],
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
        "transfers": list(scheduler.transfers.values()),
    }


def _stays(
    engine: int, scheduler: Scheduler, summaries: Summaries, violations: list[Violation]
) -> list[list[Any]]:
    ended, admissions = endings(engine, scheduler, summaries, violations), scheduler.admissions
    return [[each, *admissions[each], ended.get(each, "")] for each in sorted(admissions)]


def _placed(engine: int, forwards: Table, axis: Axis) -> Table:
    x, apart = axis.place(engine, forwards["step"], forwards["time"]), forwards["step"] == 0
    x[apart] = axis.place_apart(forwards["time"][apart])
    return take(forwards | {"x": x}, np.argsort(x, kind="stable"))


def _titles(data: Gathered) -> list[str]:
    """Groups that share a name are told apart by their ranks, and failing that by their world."""
    kinds, names = list(data.kinds), Counter(name for _, name, _ in data.groups)
    titles = []
    for (_, name, ranks), members in data.groups.items():
        used = np.unique(next(iter(members.values())).calls.table()["kind"]).tolist()
        if names[name] == 1:
            titles.append(name)
        elif len(ranks) == 2 and {kinds[kind][0] for kind in used} <= {"send", "recv"}:
            titles.append(f"{name}, {ranks[1]} to {ranks[0]}")  # the receiver is listed first
        elif len(ranks) > 2 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks))):
            titles.append(f"{name}, ranks {ranks[0]}-{ranks[-1]}")
        else:
            titles.append(f"{name}, ranks {' '.join(map(str, ranks))}")
    shared = Counter(titles)
    return [
        f"{title} of {world}" if shared[title] > 1 else title
        for title, (world, *_) in zip(titles, data.groups, strict=True)
    ]


def _group(
    group: Alignment, members: dict[int, Member], axis: Axis, store: Store
) -> dict[str, Any]:
    calls = group.calls
    x = np.zeros_like(calls["sequence"])
    for engine in np.unique(calls["engine"]).tolist():
        own = calls["engine"] == engine
        x[own] = axis.place(engine, calls["step"][own], calls["time"][own])
    shared = {field: calls[field] for field in ("sequence", "stage")}
    return {
        "calls": store.put(shared | {"column": np.maximum.accumulate(x)}),
        "members": [
            {"rank": rank, "engine": members[rank].engine if rank in members else None}
            | store.put(cells)
            for rank, cells in group.ranks.items()
        ],
    }


def _x(axis: Axis, engine: int, step: int, time: int) -> int:
    return int(axis.place(engine, np.array([step]), np.array([time]))[0])
