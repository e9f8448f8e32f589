"""Reduces the ranks' checksums to what travels, and compares the two ends.

The device's checksum of a block in one buffer is bound to the place of each word, and so to its
head and shard. Shards are added, so that any two parallel sizes agree. Every other sum is weighted
by the place of its terms, so that no two buffers or blocks can change places unseen.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from infersan.events.transfers import CacheReport, Digests

_WORD = np.dtype("<u4")
Checksums = Mapping[int, list[Any]]  # by rank and group: [buffer, block]


class Difference(NamedTuple):
    """How the blocks of one group differ from what was sent. Indices are into the group's."""

    group: int
    blocks: list[int]
    buffers: list[int] | None  # None if they cannot be told
    ranks: list[int]
    everywhere: bool  # no buffer that was looked at is intact, or in another's place
    swapped: tuple[tuple[int, int], ...] = ()  # a buffer, and the one whose data it holds


def seal_index(buffers: int) -> int:
    """The first layer's KV does not depend on earlier tokens, and the last may be a drafter's."""
    return buffers // 2


def summarize(ranks: Checksums, caches: Mapping[int, CacheReport], deep: bool) -> Digests | None:
    """None if ranks that hold the same shard disagree, since a peer may read any of them."""
    replicas = [_summary(ranks, members, deep) for members in _replicas(caches)]
    return replicas[0] if all(replica == replicas[0] for replica in replicas) else None


def compare(
    sent: Digests, ranks: Checksums, caches: Mapping[int, CacheReport], deep: bool
) -> list[Difference] | None:
    """A receiver with a prefix of its own has loaded only the last blocks. None if `sent` does
    not have the shape that it should."""
    differences = []
    for members in _replicas(caches):
        ours = _summary(ranks, members, deep)
        theirs, mine = (sent.by_block, ours.by_block) if deep else (sent.seal, ours.seal)
        if len(theirs) != len(mine) or (deep and len(sent.by_buffer) != len(mine)):
            return None
        for group, (due, got) in enumerate(zip(theirs, mine, strict=True)):
            if len(due) < len(got) or len(due) % _WORD.itemsize:
                return None
            if not due.endswith(got):
                wrong = np.flatnonzero(_words(due[-len(got) :]) != _words(got)).tolist()
                difference = Difference(group, wrong, None, [], everywhere=not deep)
                if deep:
                    both = sent.by_buffer[group], ours.by_buffer[group]
                    difference = _locate(difference, *both, members, whole=len(due) == len(got))
                differences.append(difference)
    return differences


def _locate(found: Difference, due: bytes, got: bytes, ranks: list[int], whole: bool) -> Difference:
    ours = _words(got).reshape(len(ranks), -1, 2)
    if not due or len(due) % ours[0].nbytes:
        return found
    theirs = _words(due).reshape(-1, *ours.shape[1:])
    ours, theirs = (side[..., 0 if whole else 1] for side in (ours, theirs))
    have, sent = ours.sum(0, _WORD), theirs.sum(0, _WORD)
    wrong = have != sent
    places = {int(sent[buffer]): int(buffer) for buffer in np.flatnonzero(wrong)}
    swapped = [(int(b), places[int(have[b])]) for b in np.flatnonzero(wrong) if have[b] in places]
    culprits: Any = np.flatnonzero((ours != theirs).any(1)) if ours.shape == theirs.shape else []
    return found._replace(
        buffers=np.flatnonzero(wrong).tolist() or None,
        ranks=[ranks[shard] for shard in culprits],
        everywhere=bool(wrong.all()) and not swapped,
        swapped=tuple(swapped),
    )


def _replicas(caches: Mapping[int, CacheReport]) -> list[list[int]]:
    """Sets of ranks that each hold the whole cache, in the order of their shards."""
    replicas: dict[int, list[int]] = {}
    for rank in sorted(caches, key=lambda rank: caches[rank].shard):
        replicas.setdefault(caches[rank].replica, []).append(rank)
    return list(replicas.values())


def _summary(ranks: Checksums, members: list[int], deep: bool) -> Digests:
    digests = Digests([], [], [])
    for shards in zip(*(ranks[rank] for rank in members), strict=True):
        sums = np.stack(shards).astype(_WORD)  # [shard, buffer, block]
        seal = sums[:, seal_index(sums.shape[1])].sum(0, _WORD) if sums.size else sums
        digests.seal.append(seal.tobytes())
        if deep:
            _, buffers, blocks = sums.shape
            bound = _mix(sums.sum(0, _WORD) ^ _weights(buffers)[:, None])
            digests.by_block.append(bound.sum(0, _WORD).tobytes())
            ends = (sums * _weights(blocks)).sum(2, _WORD), sums[..., -1:].sum(2, _WORD)
            digests.by_buffer.append(np.stack(ends, -1).tobytes())
    return digests


def _weights(count: int) -> Any:
    """Odd, and all different."""
    return np.arange(1, 2 * count, 2, dtype=_WORD) * np.uint32(0x9E3779B1)


def _mix(x: Any) -> Any:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _words(data: bytes) -> Any:
    return np.frombuffer(data, _WORD)
