"""Runs in the JSON trace-event format, which Perfetto opens."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from infersan.dashboards.jsonl import Extent, encode, fields, kind
from infersan.dashboards.text import printable
from infersan.records import Aside, Collective, Forward, Record, Step, Transfer, Violation
from infersan.trace.history import History
from infersan.trace.reader import Process, Run

Event = dict[str, Any]
# A record has no end. Its slice runs up to the next, unless a wait this long may have been idle.
LONGEST_SLICE_MICROSECONDS = 1_000_000


def write(runs: Iterable[Run], file: BinaryIO, extent: Extent = "recent") -> int:
    """Returns the number of events."""
    count = 0
    file.write(b'{"traceEvents":[')
    for count, event in enumerate(_events(runs, extent != "all"), start=1):
        file.write((b",\n" if count > 1 else b"\n") + encode(event))
    file.write(b"\n]}\n")
    return count


def _events(runs: Iterable[Run], recent: bool) -> Iterator[Event]:
    # Real pids repeat across hosts. Perfetto also wants no thread to share a number with another.
    numbers = itertools.count(1)
    for run in runs:
        if violations := run.violations:
            tracks = _Tracks(f"violations of run {run.id}", numbers)
            for violation in violations:
                rule = violation.invariant
                tracks.mark(rule, rule, "violation", violation.time, fields(violation))
            yield from tracks.events
        for process in run.processes:
            yield from _Process(process, numbers, recent).all()


class _Tracks:
    """The tracks of one process. Times are in nanoseconds; events' are in microseconds."""

    def __init__(self, name: str, numbers: Iterator[int]) -> None:
        self._numbers, self._pid = numbers, next(numbers)
        self._threads: dict[str, int] = {}
        self._open: dict[str, Event] = {}
        self._values: dict[str, dict[str, int]] = {}
        self.events: list[Event] = []
        self._label("process_name", self._pid, name)

    def mark(self, track: str, name: str, category: str, time: int, args: Event) -> None:
        self.events.append(self._instant(track, name, category, time, args))

    def slice(self, track: str, name: str, category: str, time: int, args: Event) -> None:
        event = self._instant(track, name, category, time, args)
        if previous := self._open.get(track):
            if 0 < (length := event["ts"] - previous["ts"]) <= LONGEST_SLICE_MICROSECONDS:
                previous.update(ph="X", dur=length)
                del previous["s"]
            self.events.append(previous)
        self._open[track] = event

    def span(self, phase: str, name: str, number: str, time: int, args: Event) -> None:
        """The begin or the end of something that may overlap others of its name."""
        event = self._event(phase, self._pid, name, time, args)
        self.events.append(event | {"cat": name, "id2": {"local": number}})

    def count(self, name: str, time: int, **values: int) -> None:
        if self._values.get(name) != values:
            self._values[name] = values
            self.events.append(self._event("C", self._pid, name, time, values))

    def close(self) -> None:
        self.events += self._open.values()

    def _instant(self, track: str, name: str, category: str, time: int, args: Event) -> Event:
        if track not in self._threads:
            self._threads[track] = next(self._numbers)
            self._label("thread_name", self._threads[track], track)
        event = self._event("i", self._threads[track], name, time, args)
        event.update(cat=category, s="t")
        return event

    def _event(self, phase: str, tid: int, name: str, time: int, args: Event) -> Event:
        at = time // 1000
        return {"ph": phase, "pid": self._pid, "tid": tid, "ts": at, "name": name, "args": args}

    def _label(self, what: str, tid: int, name: str) -> None:
        self.events.append(self._event("M", tid, what, 0, {"name": printable(name)}))


class _Process:
    def __init__(self, process: Process, numbers: Iterator[int], recent: bool) -> None:
        role = process.info.get("role", "process")
        self._process, self._names = process, History(process, recent=recent)
        self._tracks = _Tracks(f"{role} {process.path.stem} of run {process.run}", numbers)
        self._batches: dict[int, list[int]] = {}  # by engine, the last step's sequences
        self._running: dict[tuple[int, int], int] = {}  # when each open one last had a step
        self._transfers: set[tuple[int, int]] = set()

    def all(self) -> Iterator[Event]:
        process, tracks = self._process, self._tracks
        for record in self._names.records():
            self._add(record)
            yield from tracks.events
            tracks.events.clear()
        for key, time in self._running.items():
            tracks.span("e", "requests", _number(*key), time, {})
        # These have no time of their own. A file that has lost its header has no start either.
        if process.started:
            about = {**process.info, "counters": process.counters, "problems": process.problems}
            tracks.mark("notes", "process", "note", process.started, about)
        for record in process.kept:
            time = getattr(record, "time", process.started)
            if time and not isinstance(record, Violation):
                tracks.mark("notes", kind(record), "note", time, fields(record))
        tracks.close()
        yield from tracks.events

    def _add(self, record: Record) -> None:
        if isinstance(record, Step):
            self._step(record)
        elif isinstance(record, Forward):
            self._forward(record)
        elif isinstance(record, Transfer):
            self._transfer(record)
        elif isinstance(record, Aside):
            track = f"{_rank(record)} drafter and encoder"
            self._tracks.mark(track, record.role, "aside", record.time, _args(record))
        elif isinstance(record, Collective):
            track = f"rank {record.rank} collectives {record.group}"
            self._tracks.mark(track, record.op, "collective", record.time, _args(record))

    def _step(self, step: Step) -> None:
        tracks, engine = self._tracks, step.engine
        track = f"{_engine(engine)}scheduler"
        sizes = {"rows": len(step.counts), "tokens": sum(step.counts)}
        args: Event = {"step": step.step, **sizes, "drafts": step.drafts}
        for sequence in step.released:
            if self._running.pop((engine, sequence), None) is not None:
                tracks.span("e", "requests", _number(engine, sequence), step.time, {})
        for sequence in step.sequences:
            if (engine, sequence) not in self._running:
                about = {"request": self._names[engine, sequence], "first_step": step.step}
                tracks.span("b", "requests", _number(engine, sequence), step.time, about)
            self._running[engine, sequence] = step.time
        # On every step, the ids would be most of the file.
        if self._batches.get(engine) != step.sequences:
            self._batches[engine] = step.sequences
            args["requests"] = [self._names[engine, sequence] for sequence in step.sequences]
        tracks.slice(track, step.phase, "step", step.time, args)
        tracks.count(track, step.time, **sizes)

    def _forward(self, forward: Forward) -> None:
        tracks, track, time = self._tracks, _rank(forward), forward.time
        name = forward.path if forward.kind == "live" else f"{forward.kind} {forward.path}"
        tracks.slice(track, name, "forward", time, _args(forward))
        tracks.count(f"{track} tokens", time, logical=forward.tokens, padded=forward.padded_tokens)
        tracks.count(f"{track} rows", time, logical=forward.rows, padded=forward.padded_rows)

    def _transfer(self, transfer: Transfer) -> None:
        tracks, key, args = self._tracks, (transfer.engine, transfer.transfer), _args(transfer)
        name = f"{transfer.direction} {transfer.event}"
        tracks.mark(f"{_engine(transfer.engine)}transfers", name, "transfer", transfer.time, args)
        if transfer.event == "issued":
            self._transfers.add(key)
            tracks.span("b", f"{transfer.direction}s", _number(*key), transfer.time, args)
        elif transfer.event == "credited" and key in self._transfers:
            self._transfers.remove(key)
            tracks.span("e", f"{transfer.direction}s", _number(*key), transfer.time, {})


def _args(record: Record) -> Event:
    return {name: value for name, value in fields(record).items() if name != "time" and value != ""}


def _number(engine: int, serial: int) -> str:
    return f"{engine}-{serial}"


def _engine(engine: int) -> str:
    return f"engine {engine} " if engine else ""


def _rank(record: Forward | Aside) -> str:
    return f"{_engine(record.engine)}rank {record.rank}"
