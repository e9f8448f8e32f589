"""Follows a worker's CUDA graphs from their capture to each replay."""

import time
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
from infersan.instrument.kernels import pointers
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import graphs
from infersan.instrument.torch.captured_tensors import CapturedTensors
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.graph_shadow import Call, Shadow
from infersan.instrument.vllm.worker.paths import SidePaths
from infersan.instrument.vllm.worker.runner import RunnerReader

RULES = ["graph.batch", "graph.addresses", "graph.shadow"]
_OURS = "_infersan_captured"
# Between two looks at every weight: in seconds, and as a multiple of one look's cost.
_LEAST_PAUSE, _PAUSE_RATIO = 0.25, 2000


class _Metadata(NamedTuple):
    """What the graph took from the metadata of one group of layers."""

    layer: str
    had_no_prefills: bool
    buffers: list[tuple[str, Any, int]]  # a field, its getter and its address


class Captured:
    __slots__ = ("addresses", "call", "is_known", "key", "metadata", "number", "states")

    def __init__(self, number: int, addresses: Any) -> None:
        self.number = number
        self.addresses = addresses  # None if the driver does not tell
        self.metadata: list[_Metadata] = []
        self.states: dict[str, list[Any]] = {}  # by layer: where it reads its state slots
        self.call: Call | None = None
        self.key: GraphKey | None = None  # of a full graph of the target model
        self.is_known = False

    def reads(self, start: int, end: int) -> bool:
        return self.addresses is not None and _any_within(self.addresses, start, end)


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
        self._tensors: CapturedTensors | None = None
        self._captures = 0
        self._read: list[Any] | None = []  # by all graphs since the long-lived tensors were found
        self._sides: SidePaths | None = None
        self._step = self._sound_at = self._told_in = 0
        self._look_at = 0.0
        self._is_stirred = self._may_have_freed = self._is_first = False
        writer = recorder.open("worker")
        self._counts, self._looks = writer.counts, writer.counter("checks/graph.addresses")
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
        self._step, self._is_first = header.step, True
        if header.names:  # a request may be back for the same fault
            self._last_replay = None
        if self._reader.path != "full":  # code on the host may have grown a buffer
            self._may_have_freed = True
        if header.touched:
            self._is_stirred = True
        self._shadow.is_due = header.shadow and (header.unanimous or self._is_alone)

    def end(self) -> None:
        self._shadow.is_due = False

    def capturing(self, graph: Any) -> None:
        if self._tensors is None and self._follows_addresses:
            self.guard(self._find_tensors)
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
                # A piecewise step has a graph for each layer, and only its first needs a look.
                if (tensors := self._tensors) is not None and (tensors.losses or self._is_first):
                    self._check_addresses(known, batch, tensors)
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
        self._is_stirred = True

    def _starting_captures(self, *_: Any, **__: Any) -> None:
        graphs.observe(self)
        self._tensors, self._read, self._is_stirred = None, [], True
        self._reader.keep_metadata()
        self._sides = self._sides or SidePaths(self._runner, self._rank, weakref.proxy(self))
        self._shadow.prepare()

    def _find_tensors(self) -> None:
        """At the first capture, when a warm-up has made the buffers that are made on first use."""
        runner = self._reader.itself
        self._tensors = CapturedTensors(
            lambda: compat.tensor_roots(runner()), self._runner.device.type
        )

    def _describe(self, graph: Any) -> None:
        try:
            addresses = pointers.captured_by(torch.cuda.current_stream().cuda_stream)
        except pointers.DriverError:
            addresses = None
            reason = "which buffers a graph reads, on this driver"
            self._recorder.not_covered(["graph.addresses", "graph.batch"], reason)
        if self._tensors is not None:
            self._tensors.look_for_freed(self._captures)
        self._captures += 1
        known = Captured(self._captures, addresses)
        setattr(graph, _OURS, known)
        if self._read is not None and addresses is not None:
            self._read.append(addresses)
        known.call = self._shadow.take_call()
        if isinstance(metadata := self._reader.metadata, dict):
            for layer, built in {id(its): (name, its) for name, its in metadata.items()}.values():
                if slots := compat.state_slots(built):
                    known.states[layer] = slots
                device = self._runner.device.type
                fields = _tensor_fields(built, device) if addresses is not None else ()
                buffers = [
                    (name, attrgetter(name), tensor.data_ptr())
                    for name, tensor in fields
                    if known.reads(tensor.data_ptr(), tensor.data_ptr() + 1)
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

    def _check_addresses(self, known: Captured, batch: Prepared, tensors: CapturedTensors) -> None:
        since = self._step
        if self._is_first:
            self._is_first = False
            if self._is_stirred or time.monotonic() > self._look_at:
                # With nothing to explain it, a move may be as old as the last look.
                was_sound = not (self._is_stirred or tensors.losses)
                since = self._sound_at + 1 if was_sound else since
                self._look(tensors)
            elif self._may_have_freed:
                tensors.look_for_freed(self._captures)
            self._may_have_freed = False
        if tensors.losses:
            fates = {
                loss.name: loss.fate
                for loss in tensors.losses
                if known.number <= loss.noticed and known.reads(loss.start, loss.end)
            }
            if fates and self._told_in != self._step:
                self._told_in = self._step
                self._rank.send(Moved(batch.requests, fates, since))

    def _look(self, tensors: CapturedTensors) -> None:
        if self._read is not None:
            read, self._read = self._read, None
            every = np.unique(np.concatenate([np.zeros(0, np.int64), *read]))
            tensors.keep(lambda start, end: _any_within(every, start, end))
        began = time.monotonic()
        tensors.look_for_freed(self._captures)
        tensors.look_for_moved(self._captures)
        self._look_at = began + max(_LEAST_PAUSE, _PAUSE_RATIO * (time.monotonic() - began))
        self._is_stirred, self._sound_at = False, self._step
        self._counts[self._looks] += len(tensors)


def _any_within(addresses: Any, start: int, end: int) -> bool:
    at = int(np.searchsorted(addresses, start))
    return at < len(addresses) and int(addresses[at]) < end


def _tensor_fields(built: Any, device: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    names = getattr(built, "__dataclass_fields__", None) or getattr(built, "__dict__", {})
    for name in list(names):
        value = getattr(built, name, None)
        if isinstance(value, torch.Tensor):
            if value.device.type == device and value.numel():
                yield prefix + name, value
        elif not prefix and hasattr(type(value), "__dataclass_fields__"):
            yield from _tensor_fields(value, device, f"{name}.")
