"""Holds the addresses that a transport reads and writes against what a load must fill."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from infersan.events.transfers import LoadOrder, Profile, Span, Wire
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.transfer.descriptors import Descriptors, Peer, Region

_NO_REGION = Region(0, 0, 1, 0)


class _Windows(NamedTuple):
    """Where each layer of a group keeps a block. The arrays have one entry a layer, in the order
    of their addresses."""

    names: list[str]
    is_recurrent: bool
    bases: Any
    strides: Any
    extents: Any
    sizes: Any  # of the data within the extent
    splits: Any  # kernel blocks to a block


class _Reads(NamedTuple):
    """Descriptors of one cache group. The arrays are parallel."""

    layers: Any
    blocks: Any
    offsets: Any  # from the start of the layer's block
    sources: Any


class _Written:
    """All that one rank's load writes."""

    def __init__(self, pieces: list[Descriptors]) -> None:
        none = np.zeros(0, np.int64)
        self.addresses = np.concatenate([none, *(piece.addresses for piece in pieces)])
        self.lengths = np.concatenate([none, *(piece.lengths for piece in pieces)])

    def within(self, starts: Any, extents: Any) -> Any:
        """How many bytes fall in each window."""
        if np.array_equal(starts.ravel(), self.addresses):  # the usual load: one to a window
            return self.lengths.reshape(starts.shape)
        if not len(self.addresses):
            return np.zeros_like(starts)
        return self._below(starts + extents) - self._below(starts)

    def _below(self, limits: Any) -> Any:
        addresses, ends, totals = self._sorted
        last = np.searchsorted(addresses, limits) - 1
        return np.where(last < 0, 0, totals[last] - np.maximum(0, ends[last] - limits))

    @cached_property
    def _sorted(self) -> tuple[Any, Any, Any]:
        order = np.argsort(self.addresses)
        addresses, lengths = self.addresses[order], self.lengths[order]
        return addresses, addresses + lengths, np.cumsum(lengths)


class Coverage:
    def __init__(self, recorder: Recorder, cache: Any, targets: Mapping[str, Any]) -> None:
        """`cache` is a `CacheBuffers`; `targets` are the tensors that the transport writes."""
        self._recorder = recorder
        self._profile: Profile = cache.profile()
        self._blocks = cache.num_blocks
        self._groups = []
        for layers in cache.groups:
            layers = sorted(layers, key=lambda layer: targets[layer.name].data_ptr())
            rows = [_window(layer, targets[layer.name], self._blocks) for layer in layers]
            names, states = [layer.name for layer in layers], any(its.states for its in layers)
            self._groups.append(_Windows(names, states, *np.array(rows, np.int64).reshape(-1, 5).T))
        # Layers may share their memory, or take turns within each block's.
        regions: list[tuple[int, int]] = []
        for base, stride in sorted(
            pair for group in self._groups for pair in zip(group.bases, group.strides, strict=True)
        ):
            if not regions or base >= regions[-1][0] + regions[-1][1] * self._blocks:
                regions.append((base, stride))
        self._bases, self._strides = np.array(regions, np.int64).T

    def peer(self, regions: dict[str, Region], *, is_converted: bool) -> Peer:
        """A layer that the producer does not name goes by one that shares its memory here."""
        layers = [[*zip(group.names, group.bases, strict=True)] for group in self._groups]
        shared = {base: regions[name] for its in layers for name, base in its if name in regions}
        rows = ([regions.get(n) or shared.get(b, _NO_REGION) for n, b in its] for its in layers)
        groups = [Region(*np.array(its, np.int64).reshape(-1, 4).T) for its in rows]
        return Peer(regions, groups, is_converted)

    def assess(self, load: LoadOrder, pieces: list[Descriptors]) -> Wire:
        written = _Written(pieces)
        wire = Wire(bytes=int(written.lengths.sum()))
        alike = bool(load.producer and load.producer.placement == self._profile.placement != "")

        # By block: its group and its column in that group's table. -1 may be written, -2 not.
        groups, columns = np.full(self._blocks, -2, np.int32), np.empty(self._blocks, np.int64)
        groups[load.allowed] = -1
        for g, (group, blocks) in enumerate(zip(self._groups, load.blocks, strict=True)):
            if blocks and group.names:
                groups[blocks], columns[blocks] = g, load.spans[g].columns
                span = None if alike else load.spans[g]
                _cover(wire, group, np.array(blocks), written, span)
        for piece in pieces:
            self._follow(wire, load, piece, groups, columns)
        wire.strays, wire.crossed = sorted({*wire.strays}), sorted({*wire.crossed})
        return wire

    def _follow(
        self, wire: Wire, load: LoadOrder, piece: Descriptors, groups: Any, columns: Any
    ) -> None:
        region = np.searchsorted(self._bases, piece.addresses, "right") - 1
        strides = _each(self._strides, region)
        written = (piece.addresses - self._bases[region]) // strides
        known = (region >= 0) & (written < self._blocks)  # the rest is a drafter's
        owners = np.where(known, groups.take(written, mode="clip"), -1)
        wire.strays += written[owners == -2].tolist()
        if not (piece.peer and any(theirs.blocks.any() for theirs in piece.peer.groups)):
            reason = "where a load is read from, if the producer's regions do not tell its layers"
            self._recorder.not_covered(["transfer.geometry"], reason)
            return
        in_first = piece.addresses - written * strides  # the same place in block 0
        for g, (group, theirs) in enumerate(zip(self._groups, piece.peer.groups, strict=True)):
            if not (mine := owners == g).any():
                continue
            reads = _only(_Reads(region, written, in_first, piece.sources), mine)
            layers = np.searchsorted(group.bases, reads.offsets, "right") - 1
            reads = reads._replace(layers=layers, offsets=reads.offsets - group.bases[layers])
            # A descriptor may start in padding, or in the place of another group's layer.
            within = (layers >= 0) & (reads.offsets < _each(group.extents, layers))
            reads = _only(reads, within & (_each(theirs.blocks, layers) > 0))
            inside = Region(*(_each(its, reads.layers) for its in theirs)).holds(reads.sources)
            if not inside.all():
                _name_layers(wire, group, _only(reads, ~inside), piece.peer.regions)
            if self._knows_blocks(load):
                reads = _only(reads, inside)
                _match_blocks(wire, load, g, group, theirs, reads, columns[reads.blocks])

    def _knows_blocks(self, load: LoadOrder) -> bool:
        ours, theirs = self._profile, load.producer
        if theirs is None:  # that is reported with the missing manifest
            return False
        # An earlier infersan says only the second.
        alike = ours.grouping == theirs.grouping or ours.placement == theirs.placement != ""
        if not (alike and load.sources and theirs.num_blocks):
            reason = "which blocks a load is read from, if the producer groups its layers otherwise"
            self._recorder.not_covered(["transfer.geometry"], reason)
            return False
        return True


def _each(values: Any, indices: Any) -> Any:
    """One number if they are all alike, as they mostly are: numpy divides by it far faster."""
    return values[0] if (values == values[0]).all() else values[indices]


def _only(reads: _Reads, chosen: Any) -> _Reads:
    return reads if chosen.all() else _Reads(*(column[chosen] for column in reads))


def _name_layers(wire: Wire, group: _Windows, reads: _Reads, regions: dict[str, Region]) -> None:
    """Of reads from outside their own layer's region."""
    for layer, index in zip(*np.unique(reads.layers, return_index=True), strict=True):
        holders = (name for name, region in regions.items() if region.holds(reads.sources[index]))
        if other := next(holders, None):
            wire.swapped[group.names[layer]] = other


def _match_blocks(
    wire: Wire,
    load: LoadOrder,
    g: int,
    group: _Windows,
    theirs: Region,
    reads: _Reads,
    columns: Any,
) -> None:
    """Works out which position each descriptor lands on, and which of the producer's kernel blocks
    holds it. The smaller blocks of a producer land one after another in ours."""
    assert load.producer is not None
    span, source, layers = load.spans[g], load.sources[g], reads.layers
    table, size = np.array([*source.table, -1]), source.block_size
    split = np.maximum(1, _each(theirs.blocks, layers) // load.producer.num_blocks)
    real = (reads.sources - theirs.base[layers]) // _each(theirs.stride, layers)
    if group.is_recurrent:
        due = table.take((span.end - 1) // size, mode="clip") * split + real % split
        wrong = due != real
    else:
        splits = _each(group.splits, layers)
        ours, unit = span.block_size // splits, np.maximum(1, size // split)
        step = np.gcd(ours, unit)  # in tokens, as those two are
        stride = _each(group.strides, layers) // splits
        length = _each(group.extents, layers) - (splits - 1) * stride
        positions, offsets = columns * span.block_size, reads.offsets
        if offsets.any():
            kernel = offsets // stride
            offsets = offsets - kernel * stride
            positions += kernel * ours + offsets * (ours // step) // length * step
        column = positions // size
        due = table.take(column, mode="clip") * split + (positions - column * size) // unit
        if (wrong := due != real).any():  # what the request will not read may come from anywhere
            wrong &= (positions < span.end) & (positions + step > span.first) & (offsets < length)
    if (wrong := wrong & (due >= 0)).any():
        crossed = np.stack([reads.blocks, due // split, real // split], 1)[wrong]
        wire.crossed += [(a, b, c) for a, b, c in np.unique(crossed, axis=0).tolist()]


def _cover(wire: Wire, group: _Windows, blocks: Any, written: _Written, span: Span | None) -> None:
    """With a `span`, the producer's blocks may be smaller, and need fill only its positions."""
    starts = group.bases[:, None] + group.strides[:, None] * blocks
    covered = written.within(starts, group.extents[:, None])
    wanted = group.sizes[:, None]
    if span:
        firsts = np.array(span.columns) * span.block_size
        tokens = np.minimum(firsts + span.block_size, span.end) - np.maximum(firsts, span.first)
        wanted = np.maximum(1, wanted * tokens // span.block_size)
    wire.buffers += int(covered.any(1).sum())
    short = covered < wanted
    for row in np.flatnonzero(short.any(1)):
        wire.missing[group.names[row]] = sorted(blocks[short[row]].tolist())


def _window(layer: Any, target: Any, num_blocks: int) -> tuple[int, int, int, int, int]:
    width, split = target.element_size(), len(target) // num_blocks
    stride = target.stride(0) * width
    last = sum(
        (size - 1) * step for size, step in zip(target.shape[1:], target.stride()[1:], strict=True)
    )
    size = sum(state[0].nbytes for state in layer.states) or split * target[0].nbytes
    return target.data_ptr(), split * stride, (split - 1) * stride + (last + 1) * width, size, split
