"""Runs as JSON Lines: one object for each record, with named fields."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, Literal

import msgspec

from infersan.records import Forward, Record, Step, Violation
from infersan.trace.history import History
from infersan.trace.reader import Process, Run

FORMAT = 1
Extent = Literal["all", "recent", "requests"]  # `recent` has no summaries, and no archived steps
_ENCODER = msgspec.json.Encoder()


def write(runs: Iterable[Run], file: BinaryIO, extent: Extent = "all") -> int:
    """Returns the number of lines."""
    count = 0
    for run in runs:
        for line in _run(run, extent):
            file.write(encode(line) + b"\n")
            count += 1
    return count


def encode(value: Any) -> bytes:
    """ASCII, since some characters beyond it steer terminals or end lines."""
    try:
        if (text := _ENCODER.encode(value)).isascii():
            return text
    except UnicodeError:  # a file's name
        pass
    return json.dumps(value, separators=(",", ":")).encode()


def fields(record: Record) -> dict[str, Any]:
    named = msgspec.structs.asdict(record)
    if isinstance(record, Forward):
        named["run_kind"] = named.pop("kind")  # `kind` is the record's
    return named


def kind(record: Record) -> str:
    return str(record.__struct_config__.tag)


def _run(run: Run, extent: Extent) -> Iterator[dict[str, Any]]:
    facts = {"format": FORMAT, "started": run.started, "live": run.live}
    yield {"run": run.id, "process": None, "kind": "run", **facts}
    standing = {id(violation) for violation in run.violations}
    for process in run.processes:
        head = {"run": run.id, "process": process.path.stem}
        for name, named in _process(process, standing, extent):
            yield {**head, "kind": name, **named}


def _process(
    process: Process, standing: set[int], extent: Extent
) -> Iterator[tuple[str, dict[str, Any]]]:
    facts = "info", "started", "ended", "live", "complete"
    yield "process", {name: getattr(process, name) for name in facts}
    for name, value in process.counters.items():
        yield "counter", {"name": name, "value": value}
    for record in process.kept:
        if not isinstance(record, Violation) or id(record) in standing:
            yield kind(record), fields(record)
    history = History(process, recent=extent == "recent")
    for record in history.records() if extent != "requests" else ():
        yield kind(record), _step(record, history) if isinstance(record, Step) else fields(record)
    for record in chain(process.requests(), process.victims()) if extent != "recent" else ():
        yield kind(record), fields(record)
    # Last, since damage to the ring is found only by reading it.
    for problem in process.problems:
        yield "problem", {"problem": problem}


def _step(step: Step, names: History) -> dict[str, Any]:
    grants = [
        {"sequence": sequence, "request": names[step.engine, sequence], "groups": groups}
        for sequence, groups in step.blocks
    ]
    return fields(step) | {
        "blocks": grants,
        "requests": [names[step.engine, sequence] for sequence in step.sequences],
        "released_requests": [names[step.engine, sequence] for sequence in step.released],
    }
