"""What dummy batches and padding rows are told to write, which must be only the null block.

Each tensor of slots is folded, on the device, into the largest slot that its tokens have had. The
result is copied out ahead of the next live step's check.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch

from infersan.events import Prepared
from infersan.events.device import Write
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.kernels.step_check_layout import Shape
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.device import coverage
from infersan.instrument.vllm.worker.device.batches import V1Batches, V2Batches
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.patches import Wrapper, undo

_NO_SLOT = -1


class _Source(NamedTuple):
    kind: Literal["cache", "state", "draft"]
    group: int
    size: int  # of a block, in slots
    least: int  # slot that is wrong. What is derived from the runner's may be in the null block.


class Touched(NamedTuple):
    runs: int
    slots: dict[_Source, torch.Tensor]  # on the host

    def writes(self) -> list[Write]:
        return [
            Write(source.group, source.size, token, None, slot, source.kind)
            for source, slots in self.slots.items()
            for token, slot in enumerate(slots.tolist())
            if slot >= source.least
        ]


class Dummies:
    def __init__(
        self, reader: RunnerReader, batches: V1Batches | V2Batches, shape: Shape, guard: Guard
    ) -> None:
        self.runs = 0  # since the last `take`
        self._reader, self._batches, self._guard = reader, batches, guard
        self._sizes = {group.number: group.size for group in shape.groups}
        self._device = shape.device.type
        groups = reader.runner.kv_cache_config.kv_cache_groups
        self._group_of = {name: g for g, group in enumerate(groups) for name in group.layer_names}
        self._recurrent = [
            g for g, group in enumerate(groups) if coverage.kind_of(group)[0] == "Mamba"
        ]
        self._largest: dict[_Source, torch.Tensor] = {}
        self._metadata: list[Mapping[str, Any]] = []
        self._is_watching = self._is_drafting = False
        self._rows = 0
        if self._recurrent and coverage.SLOTS in reader.rank.rules:
            reader.on_metadata(self._on_live)

    def _on_live(self, by_layer: Mapping[str, Any], batch: Prepared) -> None:
        """A padding row has a stale state slot from the step on in which the batch changes size."""
        if len(batch.counts) != self._rows:
            self._rows = len(batch.counts)
            self._guard(self._look_at_padding, by_layer)

    def _look_at_padding(self, by_layer: Mapping[str, Any]) -> None:
        rows = self._rows
        for layer, metadata in _distinct(by_layer):
            for slots in compat.state_slots(metadata):
                if len(slots) > rows:
                    padding = slots.clone()
                    padding[:rows].fill_(_NO_SLOT)
                    self._look_at_states({layer: [padding]})
                    self.runs = self.runs or 1

    def take(self) -> Touched:
        runs, largest, self.runs, self._largest = self.runs, self._largest, 0, {}
        return Touched(runs, {key: t.to("cpu", non_blocking=True) for key, t in largest.items()})

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The hooks come off again, so that live steps pay nothing."""
        if self._is_watching:  # the V1 runner captures by dummy runs
            yield
            return
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._stop)
            self._guard(self._hook, hooks)
            yield
            self._guard(self._ended)

    def _stop(self) -> None:
        self._is_watching, self._reader.on_dummy_replay, self._metadata = False, None, []

    def _hook(self, hooks: contextlib.ExitStack) -> None:
        self._is_watching, self._is_drafting, self._batches.seen = True, False, None
        # A full graph reads the buffers of its capture, whatever this batch has built.
        self._reader.on_dummy_replay = self._look_at_states
        runner: Any = self._reader.itself()
        drafter = compat.drafter_of(runner)
        drafts = compat.draft_layers(drafter)
        self._draft_groups = {self._group_of.get(name) for name in drafts}

        def watch(row: Row, owner: Any, wrapper: Wrapper) -> None:
            hooks.callback(undo, row.patch(owner, wrapper))

        guard = self._guard
        watch(*self._reader.metadata_builder(), guard.after(self._built))
        if drafts and isinstance(self._batches, V2Batches):
            watch(table.DRAFTER, drafter, guard.before(self._drafting))
            watch(table.V2_SLOTS, runner.block_tables, guard.after(self._mapped))
        elif drafts:
            watch(table.V1_DRAFT_SLOTS, drafter, guard.after(self._mapped_by_layer))

    def _built(self, built: Any, *_: Any, **__: Any) -> None:
        """It is read once the model has run, since it may point at buffers that are still to be
        cleared. The V1 runner has a list for micro-batches."""
        built = built[0] if isinstance(built, tuple) else built
        if not self._is_drafting:
            self._metadata += built if isinstance(built, list) else [built]

    def _look_at_metadata(self, by_layer: Mapping[str, Any]) -> None:
        for layer, metadata in _distinct(by_layer):
            self._look_at_states({layer: compat.state_slots(metadata)})
            group, copy = self._group_of.get(layer, -1), getattr(metadata, "slot_mapping", None)
            if (size := self._sizes.get(group)) and isinstance(copy, torch.Tensor):
                self._fold(_Source("cache", group, size, size), copy)

    def _look_at_states(self, by_layer: Mapping[str, list[torch.Tensor]]) -> None:
        for layer, tensors in by_layer.items():
            for slots in tensors if layer in self._group_of else ():
                self._fold(_Source("state", self._group_of[layer], 1, 1), slots)

    def _drafting(self, *_: Any, **__: Any) -> None:
        self._look_at_own()
        self._is_drafting = True

    def _mapped(self, by_group: Any, *_: Any, **__: Any) -> None:
        for group, size in self._sizes.items() if self._is_drafting else ():
            if group in self._draft_groups:
                self._fold(_Source("draft", group, size, size), by_group[group])

    def _mapped_by_layer(self, by_layer: Mapping[str, torch.Tensor], *_: Any, **__: Any) -> None:
        for group, slots in {self._group_of.get(n, -1): t for n, t in by_layer.items()}.items():
            if group in self._sizes:
                self._fold(_Source("draft", group, self._sizes[group], self._sizes[group]), slots)

    def _ended(self) -> None:
        if not self._is_drafting:
            self._look_at_own()
        elif self._batches.seen is not None:  # a drafter's graph maps its slots in the same buffer
            self._mapped(self._batches.read().inputs.slots)
        self._batches.seen = None
        self.runs += bool(self._largest)

    def _look_at_own(self) -> None:
        for by_layer in self._metadata:
            self._look_at_metadata(by_layer)
        if self._batches.seen is None:
            return
        inputs, tables = self._batches.read().inputs, self._batches.tables()
        for group, size in self._sizes.items():
            slots = inputs.slots[group][: inputs.padded_tokens]
            self._fold(_Source("cache", group, size, 0), slots)
        for group in self._recurrent if tables else ():
            self._fold(_Source("state", group, 1, 1), tables[group][:, 0])

    def _fold(self, source: _Source, slots: torch.Tensor) -> None:
        if not slots.numel() or slots.device.type != self._device:
            return
        with torch.inference_mode():
            slots = slots if slots.ndim == 1 else slots.flatten(1).amax(1)
            largest = self._largest.get(source)
            if largest is None:
                self._largest[source] = slots.to(torch.int64, copy=True)
            else:
                if (more := len(slots) - len(largest)) > 0:
                    largest = torch.nn.functional.pad(largest, (0, more), value=_NO_SLOT)
                    self._largest[source] = largest
                torch.maximum(largest[: len(slots)], slots, out=largest[: len(slots)])


def _distinct(by_layer: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """One layer for each metadata object."""
    return {id(its): (name, its) for name, its in by_layer.items()}.values()
