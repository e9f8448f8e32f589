"""Follows a worker's CUDA graphs from their capture to each replay."""

import weakref
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from infersan.events import Prepared, StepHeader
from infersan.events.graphs import GraphKey, Moved, Replay
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import graphs
from infersan.instrument.torch.graph_addresses import AddressWatch, Capture
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.graph_shadow import Call, Shadow
from infersan.instrument.vllm.worker.paths import SidePaths
from infersan.instrument.vllm.worker.runner import RunnerReader

RULES = ["graph.batch", "graph.addresses", "graph.shadow"]
_OURS = "_infersan_captured"


class _Metadata(NamedTuple):
    """What the graph took from the metadata of one group of layers."""

    layer: str
    had_no_prefills: bool
    buffers: list[tuple[str, Any, int]]  # a field, its getter and its address


class Captured:
    __slots__ = ("call", "capture", "is_known", "key", "metadata", "states")

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.metadata: list[_Metadata] = []
        self.states: dict[str, list[Any]] = {}  # by layer: where it reads its state slots
        self.call: Call | None = None
        self.key: GraphKey | None = None  # of a full graph of the target model
        self.is_known = False


class GraphWatch:
    def __init__(
        self, recorder: Recorder, worker: Any, reader: RunnerReader, rank: WorkerLink
    ) -> None:
        self.replays = 0
        self.offers_shadows = True
        self.guard = Guard(recorder, "the hook on CUDA graphs", RULES)
        self._recorder, self._reader, self._rank = recorder, reader, rank
        self._runner = reader.runner
        self._has_adapters = worker.vllm_config.lora_config is not None
        self._is_alone = worker.vllm_config.parallel_config.world_size == 1
        self._shadow = Shadow(recorder, reader, rank)
        runner = reader.itself
        self._addresses = AddressWatch(
            recorder, lambda: compat.tensor_roots(runner()), self._runner.device.type
        )
        self._sides: SidePaths | None = None
        self._step = 0
        writer = recorder.open("worker")
        self._counts = writer.counts
        self._repeats, self._follows_batches = (
            writer.counter("checks/graph.batch"),
            "graph.batch" in rank.rules,
        )
        self._last_replay: Replay | None = None
        self._follows_addresses = "graph.addresses" in rank.rules
        graphs.observe(self)
        table.CAPTURE.patch(worker.model_runner, self.guard.before(self._starting_captures))
        table.WEIGHT_MOVES.patch(worker, self.guard.before(self._stir))

    def begin(self, header: StepHeader) -> None:
        self._step = header.step
        if header.names:  # a request may be back for the same fault
            self._last_replay = None
        if self._reader.path != "full":
            self._addresses.may_have_freed = True
        if header.touched:
            self._addresses.is_stirred = True
        self._shadow.is_due = header.shadow and (header.unanimous or self._is_alone)

    def end(self) -> None:
        self._shadow.is_due = False

    def capturing(self, graph: Any) -> None:
        if self._follows_addresses:
            self.guard(self._addresses.capturing)
        self._shadow.is_capturing = True

    def captured(self, graph: Any) -> None:
        self._shadow.is_capturing = False
        self.guard(self._describe, graph)

    def replay(self, graph: Any, run: Any) -> Any:
        self.replays += 1
        batch, known = self._reader.live, getattr(graph, _OURS, None)
        if known is None:
            return run(graph)
        if batch is not None and self.guard.on:
            try:
                if not known.is_known:
                    known.key, known.is_known = compat.graph_key(self._runner, graph), True
                if lost := self._addresses.lost(known.capture, self._step):
                    self._rank.send(Moved(batch.requests, *lost))
                if known.key is not None:
                    self._check_batch(known, known.key, batch)
            except Exception as error:
                self.guard.trip(error)
        elif known.states and self._reader.on_dummy_replay:
            self.guard(self._replayed_idle, known, graph)
        # Even with the checks switched off: the other ranks are about to run the step twice.
        if self._shadow.is_due and known.call:
            return self._shadow.around_replay(known.call, lambda: run(graph))
        return run(graph)

    def _replayed_idle(self, known: Captured, graph: Any) -> None:
        if not known.is_known:
            known.key, known.is_known = compat.graph_key(self._runner, graph), True
        if known.key is not None and self._reader.on_dummy_replay:
            self._reader.on_dummy_replay(known.states)

    def _stir(self, *_: Any, **__: Any) -> None:
        self._addresses.is_stirred = True

    def _starting_captures(self, *_: Any, **__: Any) -> None:
        graphs.observe(self)
        self._addresses.start_over()
        self._reader.keep_metadata()
        self._sides = self._sides or SidePaths(self._runner, self._rank, weakref.proxy(self))
        self._shadow.prepare()

    def _describe(self, graph: Any) -> None:
        known = Captured(capture := self._addresses.captured())
        setattr(graph, _OURS, known)
        known.call = self._shadow.take_call()
        if isinstance(metadata := self._reader.metadata, dict):
            for layer, built in {id(its): (name, its) for name, its in metadata.items()}.values():
                if slots := compat.state_slots(built):
                    known.states[layer] = slots
                device = self._runner.device.type
                fields = _tensor_fields(built, device) if capture.addresses is not None else ()
                buffers = [
                    (name, attrgetter(name), tensor.data_ptr())
                    for name, tensor in fields
                    if capture.reads(tensor.data_ptr(), tensor.data_ptr() + 1)
                ]
                had_none = getattr(built, "num_prefills", None) == 0
                known.metadata.append(_Metadata(layer, had_none, buffers))

    def _check_batch(self, known: Captured, key: GraphKey, batch: Prepared) -> None:
        metadata, prefills, stale = self._reader.metadata, 0, []
        for layer, had_no_prefills, buffers in known.metadata if type(metadata) is dict else ():
            built = metadata[layer]
            if had_no_prefills:
                prefills = max(prefills, built.num_prefills)
            for name, get, address in buffers:
                try:
                    if get(built).data_ptr() != address:
                        stale.append(name)
                except AttributeError:  # the step built none
                    stale.append(name)
        adapters = self._adapters(batch) if self._has_adapters else 0
        trimmed = self._reader.trimmed_to
        replay = Replay(key, batch.requests, batch.counts, adapters, prefills, stale, trimmed)
        if replay == self._last_replay:  # the checker has judged it
            self._counts[self._repeats] += 1
        elif self._follows_batches:
            self._last_replay = replace(replay, requests=[*batch.requests])
            self._rank.send(replay)

    def _adapters(self, batch: Prepared) -> int:
        ids = compat.adapter_ids(self._runner)[batch.slots]
        return len(np.unique(ids[ids > 0]))


def _tensor_fields(built: Any, device: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    names = getattr(built, "__dataclass_fields__", None) or getattr(built, "__dict__", {})
    for name in list(names):
        value = getattr(built, name, None)
        if isinstance(value, torch.Tensor):
            if value.device.type == device and value.numel():
                yield prefix + name, value
        elif not prefix and hasattr(type(value), "__dataclass_fields__"):
            yield from _tensor_fields(value, device, f"{name}.")
