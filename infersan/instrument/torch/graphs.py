"""Hooks on device graphs. By them, a replay stands for the collectives that it captured."""

import weakref
from typing import Any, Protocol

import torch

from infersan.instrument.collectives.branch import Branch
from infersan.instrument.collectives.collectives import Collectives
from infersan.patches import Call, Patch
from infersan.trace.journal import Lane

_REPLAYS, _OPEN = "_infersan_collectives", "_infersan_is_capturing"
# From torch 2.14 on, a capture may also be ended in two halves. Either method may call the other.
_ENDS = "capture_end", "capture_end_pre"


class Observer(Protocol):
    def capturing(self, graph: Any) -> None: ...

    def captured(self, graph: Any) -> None:
        """Called just before the capture ends, while the driver still has the graph's nodes."""

    def replay(self, graph: Any, run: Any) -> Any:
        """Must call `run(graph)`."""


_watch: Collectives | None = None
_branch: Branch | None = None
_observer: "weakref.ref[Any] | None" = None
_is_hooked = False


def follow(watch: Collectives, branch: Branch | None = None) -> None:
    global _watch, _branch
    _watch, _branch = watch, branch
    _hook_once()


def observe(observer: Observer) -> None:
    """In place of any other: a process runs one engine's model at a time."""
    global _observer
    _observer = weakref.ref(observer)
    _hook_once()


def _hook_once() -> None:
    global _is_hooked
    if not _is_hooked:
        _is_hooked = True
        hook(torch.cuda.CUDAGraph)
        if npu_graph := getattr(getattr(torch, "npu", None), "NPUGraph", None):
            hook(npu_graph)


def hook(cls: Any) -> None:
    Patch(cls, "capture_begin", _beginning)
    Patch(cls, "replay", _replaying)
    for name in _ENDS:
        if hasattr(cls, name):
            Patch(cls, name, _ending)


def _beginning(begin: Call) -> Call:
    def on_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if observer := _observer and _observer():
            observer.capturing(graph)
        result = begin(graph, *args, **kwargs)
        setattr(graph, _OPEN, True)
        if _watch:
            _watch.context.captured = []
        if _branch:
            _branch.begin()
        return result

    return on_begin


def _replaying(replay: Call) -> Call:
    def on_replay(graph: Any) -> Any:
        for record in getattr(graph, _REPLAYS, ()) if _watch else ():
            record()
        observer = _observer and _observer()
        return observer.replay(graph, replay) if observer else replay(graph)

    return on_replay


def _ending(end: Call) -> Call:
    def on_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(graph, _OPEN, False):
            setattr(graph, _OPEN, False)
            _close(graph)
        return end(graph, *args, **kwargs)

    return on_end


def _close(graph: Any) -> None:
    if _branch:
        _branch.end()
    if _watch:
        captured, _watch.context.captured = _watch.context.captured, None
        codes: dict[Lane, list[int]] = {}
        for lane, code in captured or ():
            codes.setdefault(lane, []).append(code)
        setattr(graph, _REPLAYS, [lane.replayer(its) for lane, its in codes.items()])
    if observer := _observer and _observer():
        observer.captured(graph)
