"""A load's descriptors against both servers' tables, in layouts that only a GPU's backends have."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from infersan.events.transfers import LoadOrder, Profile, Source, Span
from infersan.instrument.vllm.transfer.addresses import Coverage
from infersan.instrument.vllm.transfer.descriptors import Descriptors, Region

POOL, TOKEN_BYTES, LAYERS = 40, 8, ["a", "b", "c"]
START, END = 96, 250


class Tensor(np.ndarray):
    def data_ptr(self):
        return self.ctypes.data

    def element_size(self):
        return 1

    def stride(self, dim=None):
        return self.strides if dim is None else self.strides[dim]


class Server:
    def __init__(self, seed, size, split=1, packed=False):
        self.size, self.split, self.unit = size, split, size // split
        shape = (POOL * split, len(LAYERS)) if packed else (len(LAYERS), POOL * split)
        memory = np.zeros((*shape, 1, self.unit, TOKEN_BYTES), np.uint8).view(Tensor)
        self.layers = dict(zip(LAYERS, memory.swapaxes(0, 1) if packed else memory, strict=True))
        self.table = np.random.default_rng(seed).permutation(POOL)[: -(-END // size)].tolist()
        self.profile = Profile(placement=str(size) * (split == 1), num_blocks=POOL, grouping="one")

    def address(self, layer, position):
        column, within = divmod(position, self.size)
        kernel, token = divmod(within, self.unit)
        return self.layers[layer][self.table[column] * self.split + kernel, 0, token].data_ptr()


def assess(ours, theirs, source=lambda layer, position: (layer, position), last=END):
    layers = [SimpleNamespace(name=name, states=()) for name in LAYERS]
    cache = SimpleNamespace(profile=lambda: ours.profile, num_blocks=POOL, groups=[layers])
    monitor = mock.Mock()
    coverage = Coverage(monitor, cache, ours.layers)
    regions = {
        name: Region(its.data_ptr(), its[0].nbytes, its.stride(0), len(its))
        for name, its in theirs.layers.items()
    }
    step = np.gcd(ours.unit, theirs.unit)
    moves = [(layer, position) for layer in LAYERS for position in range(START, last, step)]
    piece = Descriptors(
        np.array([ours.address(*move) for move in moves]),
        np.full(len(moves), step * TOKEN_BYTES),
        np.array([theirs.address(*source(*move)) for move in moves]),
        coverage.peer(regions, is_converted=False),
    )
    columns = [*range(START // ours.size, len(ours.table))]
    blocks = [ours.table[column] for column in columns]
    spans, sources = [Span(START, END, ours.size, columns)], [Source(theirs.table, theirs.size)]
    load = LoadOrder("r", True, (blocks,), 1, blocks, spans, sources, theirs.profile)
    wire = coverage.assess(load, [piece])
    monitor.not_covered.assert_not_called()
    return wire


@pytest.fixture(
    params=[
        ((16,), (16,)),
        ((32,), (8,)),
        ((48, 3), (48, 3)),
        ((96, 6), (48, 3)),
        ((32, 2), (96, 6)),
        ((96, 2), (32, 2)),
        ((48,), (32,)),
        ((16, 1, True), (16, 1, True)),
        ((32, 1, True), (16,)),
    ],
    ids=str,
)
def servers(request):
    return [Server(seed, *options) for seed, options in enumerate(request.param)]


def test_a_sound_load_is_silent(servers):
    wire = assess(*servers)
    assert (wire.crossed, wire.swapped, wire.missing, wire.strays) == ([], {}, {}, [])


def test_one_piece_from_other_positions_is_named(servers):
    ours, theirs = servers
    wire = assess(*servers, lambda *move: ("b", 192 - theirs.unit) if move == ("b", 192) else move)
    due, real = (theirs.table[at // theirs.size] for at in (192, 192 - theirs.unit))
    assert (wire.crossed, wire.swapped) == ([(ours.table[192 // ours.size], due, real)], {})


def test_layers_that_change_places_are_named(servers):
    wire = assess(*servers, lambda layer, position: (LAYERS[2 - LAYERS.index(layer)], position))
    assert (wire.crossed, wire.swapped) == ([], {"a": "c", "c": "a"})


def test_a_load_that_stops_inside_its_last_block_is_named(servers):
    assert assess(*servers, last=240).missing == dict.fromkeys(LAYERS, servers[0].table[-1:])
