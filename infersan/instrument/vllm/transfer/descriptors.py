"""What NIXL is told of memory: its lists of descriptors, and a producer's regions."""

from typing import Any, NamedTuple

import numpy as np

# In vLLM's other layouts a block's heads lie apart, and an address does not tell its block.
_DENSE = ("HNC", "NHC")


class DescriptorList:
    """A prepared list: rows of address, length and device, which may go on with a stride and a
    count. It is kept in the second form, since the first has a row for each layer and block."""

    def __init__(self, rows: Any) -> None:
        rows = np.asarray(rows)
        addresses, lengths = (rows[:, column].astype(np.int64) for column in (0, 1))
        if rows.shape[1] == 5:
            strides, counts = (rows[:, column].astype(np.int64) for column in (3, 4))
            self._firsts = np.cumsum(counts) - counts
        else:
            strides = np.diff(addresses, append=0)
            begins = np.ones(len(rows), bool)
            begins[1:] = (strides[1:] != strides[:-1]) | (lengths[1:] != lengths[:-1])
            self._firsts = np.flatnonzero(begins)
            addresses, lengths, strides = addresses[begins], lengths[begins], strides[begins]
        self._addresses, self._lengths, self._strides = addresses, lengths, strides

    def resolve(self, indices: Any) -> tuple[Any, Any]:
        """The addresses and lengths."""
        indices = np.asarray(indices, np.int64)
        row = np.searchsorted(self._firsts, indices, "right") - 1
        addresses = self._addresses[row] + (indices - self._firsts[row]) * self._strides[row]
        return addresses, self._lengths[row]


class Region(NamedTuple):
    """Where a producer keeps a layer's kernel blocks. Each field may be an array."""

    base: Any
    length: Any
    stride: Any
    blocks: Any

    def holds(self, address: Any) -> Any:
        offset = address - self.base
        block = offset // self.stride
        return (block >= 0) & (block < self.blocks) & (offset - block * self.stride < self.length)


def regions(handshake: Any) -> dict[str, Region]:
    """By layer, from a `NixlAgentMetadata`. Before 0.31 it names only each region's first."""
    if not handshake.kv_cache_layout.endswith(_DENSE):
        return {}
    bases = handshake.kv_caches_base_addr
    members = getattr(handshake, "region_members", None) or [
        [name] for name in getattr(handshake, "region_names", None) or ()
    ]
    counts = handshake.region_num_blocks or [handshake.num_blocks] * len(bases)
    rows = zip(members, bases, handshake.block_lens, handshake.block_strides, counts, strict=False)
    return {name: Region(*row) for names, *row in rows for name in names}


class Peer(NamedTuple):
    """One rank of a producer."""

    regions: dict[str, Region]
    groups: list[Region]  # as arrays, parallel to our layers; with no blocks where it has none
    is_converted: bool  # its blocks are of another size


class Descriptors(NamedTuple):
    """What one handle reads. The arrays are parallel."""

    addresses: Any
    lengths: Any
    sources: Any  # the addresses at the producer
    peer: Peer | None
