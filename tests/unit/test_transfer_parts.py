"""The pieces of the transfer rules that need no engine."""

import base64
import itertools
import random

import msgspec
import numpy as np
import pytest

from infersan.events.transfers import CacheReport, Digests, Manifest, Profile, TransferReport
from infersan.instrument.vllm.transfer.descriptors import DescriptorList
from infersan.instrument.vllm.transfer.outbox import Outbox
from infersan.invariants.transfer import digests, manifests

MANIFEST = Manifest(bytes(16), "NIXL", Profile(), 5, [(5, b"a", b"")], "", b"s", b"a", b"", [[3]])


def test_a_manifest_survives_the_trip():
    assert manifests.decode(manifests.encode(MANIFEST)) == MANIFEST


@pytest.mark.parametrize(
    "carrier",
    [
        7,
        {"tokens": 5},
        "",
        "1:",
        "1:é",
        "1:" + base64.b64encode(b"\x81\xa1x" + b"\x91" * 20000 + b"\0").decode(),
        "2:" + manifests.encode(MANIFEST)[2:],
        "1:" + "A" * manifests.MOST_CHARACTERS,
        manifests.encode(msgspec.structs.replace(MANIFEST, nonce=bytes(65))),
        manifests.encode(msgspec.structs.replace(MANIFEST, marks=[(-1, b"", b"")])),
        manifests.encode(msgspec.structs.replace(MANIFEST, marks=[(5, b"", b"")] * 1000)),
        manifests.encode(msgspec.structs.replace(MANIFEST, tables=[[1 << 63]])),
        manifests.encode(msgspec.structs.replace(MANIFEST, block_sizes=[0])),
    ],
    ids=lambda carrier: str(carrier)[:12],
)
def test_anything_else_is_no_manifest(carrier):
    assert manifests.decode(carrier) is None


def test_damage_to_a_manifest_never_raises():
    chance, whole = random.Random(0), msgspec.msgpack.encode(MANIFEST)
    outcomes = set()
    for _ in range(5000):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        outcomes.add(type(manifests.decode("1:" + base64.b64encode(data).decode())))
    assert outcomes == {Manifest, type(None)}


def side(shards, replicas=1):
    """Ranks whose checksums of 3 buffers and 4 blocks add up to the same whatever their number."""
    parts = np.random.default_rng(0).integers(0, 1 << 32, (4, 3, 4), np.uint32)
    parts = parts.reshape(shards, -1, 3, 4).sum(1, np.uint32)
    ranks = range(shards * replicas)
    caches = {rank: CacheReport(Profile(), [], *divmod(rank, replicas)) for rank in ranks}
    return {rank: [parts[rank // replicas].copy()] for rank in ranks}, caches


@pytest.mark.parametrize("receiver", [(1, 1), (2, 1), (4, 2)])
@pytest.mark.parametrize("cached", [0, 3])
def test_servers_of_any_parallel_size_compare_the_blocks_that_were_loaded(receiver, cached):
    sent = digests.summarize(*side(2), deep=True)
    ranks, caches = side(*receiver)
    ranks = {rank: [sums[:, cached:]] for rank, (sums,) in ranks.items()}
    assert digests.compare(sent, ranks, caches, deep=True) == []

    last = max(ranks)
    ranks[last][0][0, -1] ^= 1
    (found,) = digests.compare(sent, ranks, caches, deep=True)
    assert (found.blocks, found.buffers, found.everywhere) == ([3 - cached], [0], False)
    assert found.ranks == ([last] if receiver == (2, 1) else [])


@pytest.mark.parametrize("receiver", [(1, 1), (2, 1), (4, 2)])
@pytest.mark.parametrize("cached", [0, 3])
def test_layers_that_change_places_are_named(receiver, cached):
    sent = digests.summarize(*side(2), deep=True)
    ranks, caches = side(*receiver)
    ranks = {rank: [sums[[2, 1, 0], cached:]] for rank, (sums,) in ranks.items()}
    for found in digests.compare(sent, ranks, caches, deep=True) or [None]:
        assert (found.blocks, found.buffers) == ([*range(4 - cached)], [0, 2])
        assert (found.swapped, found.everywhere) == (((0, 2), (2, 0)), False)


def test_no_two_pieces_of_a_cache_can_change_places_unseen():
    sent = digests.summarize(*side(1), deep=True)
    for one, other in itertools.combinations(np.ndindex(3, 4), 2):
        ranks, caches = side(1)
        (sums,) = ranks[0]
        sums[one], sums[other] = sums[other], sums[one]
        (found,) = digests.compare(sent, ranks, caches, deep=True)
        assert found.blocks == sorted({one[1], other[1]})
        assert found.buffers == sorted({one[0], other[0]})


def test_a_peer_that_sums_layers_plainly_shares_only_the_seal():
    class Earlier(msgspec.Struct):
        seal: list[bytes]
        blocks: list[bytes] = []
        buffers: list[bytes] = []

    def sent_as(kind, value):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)

    ranks, caches = side(1)
    seal = [ranks[0][0][1].tobytes()]
    assert sent_as(Earlier, digests.summarize(ranks, caches, deep=True)) == Earlier(seal)
    assert sent_as(Digests, Earlier(seal, [bytes(16)], [bytes(24)])) == Digests(seal)


def test_a_list_of_descriptors_resolves_alike_in_both_forms():
    strided = np.array([[1000, 8, 0, 16, 5], [64, 8, 0, 16, 1], [80, 4, 0, 16, 3]], np.uint64)
    rows = [(a + i * step, n, 0) for a, n, _, step, count in strided.tolist() for i in range(count)]
    for listed in strided, np.array(rows, np.uint64):
        addresses, lengths = DescriptorList(listed).resolve(range(len(rows)))
        assert [*zip(addresses, lengths, strict=True)] == [row[:2] for row in rows]


def test_a_producer_whose_replicas_disagree_vouches_for_nothing():
    ranks, caches = side(1, 2)
    ranks[1][0][1, 0] ^= 1
    assert digests.summarize(ranks, caches, deep=True) is None


@pytest.mark.parametrize("seal", [[], [b"abc"], [bytes(17)], [bytes(16)] * 2])
def test_checksums_of_the_wrong_shape_are_not_compared(seal):
    assert digests.compare(Digests(seal), *side(1), deep=False) is None


def test_news_leaves_again_with_an_earlier_output_that_is_finished_later():
    outbox, news = Outbox(), TransferReport()
    outbox.put(news)
    assert [outbox.take(output) for output in (2, 1, 3, 100, 0)] == [[news], [news], [], [], []]
