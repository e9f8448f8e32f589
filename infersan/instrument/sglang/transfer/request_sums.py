"""Sums one request's part of the cache on the device, down to a word for each buffer."""

from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from infersan.instrument.kernels.checksums import BlockChecksums
from infersan.instrument.sglang.transfer import parts
from infersan.instrument.sglang.worker.host_copies import HostCopy

_KEY = 0xD1B54A32D192ED03
_FORMULA = 1  # changes with the way of summing, so that two releases do not compare their sums
_ROWS_AT_ONCE = 1 << 14  # bounds the device memory that a long prompt takes


class RequestSums:
    """Each row is weighted by its place, and each buffer by its own, so that none can change
    places unseen. The weights are odd, so a change within one word always shows."""

    def __init__(self, scheduler: Any) -> None:
        """Compiles, and waits for the device."""
        from sglang.srt.runtime_context import get_parallel

        groups, place = parts.groups_of(scheduler), get_parallel()
        self._table = scheduler.req_to_token_pool.req_to_token
        self._groups = [(BlockChecksums([*map(_one_head, g.tensors)]), g.rows) for g in groups]
        names = [name for group in groups for name in group.names]
        self.parts = [*dict.fromkeys(names)]
        self._part_of = np.array([self.parts.index(name) for name in names])
        shapes = [(str(each.dtype), *each.shape[1:]) for group in groups for each in group.tensors]
        sizes = scheduler.token_to_kv_pool_allocator.page_size, scheduler.sliding_window_size
        layout = _FORMULA, place.attn_tp_size, place.attn_tp_rank, sizes, names, shapes
        # Two ranks' sums can be compared if this is the same.
        self.layout = blake2b(repr(layout).encode(), digest_size=4).digest()
        self.start(0, range(1)).wait()  # torch loads each of its kernels at its first use

    def start(self, row: int, positions: range) -> HostCopy:
        """Of the cache as it is at this point of the current stream. It waits for nothing."""
        slots = self._table[row, positions.start : positions.stop]
        return HostCopy([_total(checksums, rows(row, slots)) for checksums, rows in self._groups])

    def read(self, copy: HostCopy) -> NDArray[np.uint32]:
        """A word for each of `parts`."""
        sums = np.concatenate(copy.open()).view(np.uint32)
        by_part = np.zeros(len(self.parts), np.uint32)
        np.add.at(by_part, self._part_of, sums * np.arange(1, 2 * len(sums), 2, dtype=np.uint32))
        return by_part


def _total(checksums: BlockChecksums, rows: Any) -> Any:
    weights = torch.arange(1, 2 * len(rows) + 1, 2, dtype=torch.int32, device=rows.device)
    stretches = zip(rows.split(_ROWS_AT_ONCE), weights.split(_ROWS_AT_ONCE), strict=True)
    return sum(
        checksums.on_device(some, _KEY).mul_(its).sum(1, dtype=torch.int32)
        for some, its in stretches
    )


def _one_head(buffer: Any) -> Any:
    """Ranks are compared one to one, and the kernel is slow on heads of a few bytes."""
    return buffer.view(len(buffer), 1, -1) if buffer[0].is_contiguous() else buffer
