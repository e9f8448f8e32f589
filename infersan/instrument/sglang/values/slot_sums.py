"""The checksums of a pool's token slots, and what is known of each slot's last write."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infersan.instrument.kernels.checksums import BlockChecksums, Pending

_KEY = 0x9E3779B97F4A7C15
Slots = NDArray[np.int64]


class Buffers(NamedTuple):
    """Each has a row for each slot."""

    tensors: list[Any]  # each layer's keys, and then each layer's values if it has any
    layers: list[str]


def buffers_of(scheduler: Any) -> Buffers | None:
    """Of the full-attention pool. By exact class: others keep data of their own beside it."""
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    if type(pool).__name__ in ("SWAKVPool", "HybridLinearKVPool"):
        pool = pool.full_kv_pool
    return buffers_in(pool)


def buffers_in(pool: Any) -> Buffers | None:
    kind, tensors = type(pool).__name__, []
    if kind == "MHATokenToKVPool" and pool.kv_cache_layout == "nhd":
        tensors = [*(pool.k_buffer or ()), *(pool.v_buffer or ())]
    elif kind == "MLATokenToKVPool":
        tensors = [*pool.kv_buffer]
    if not tensors or any(len(each) < pool.size + pool.page_size for each in tensors):
        return None
    numbers = getattr(pool, "model_layer_ids", None) or range(pool.layer_num)
    return Buffers(tensors, [f"layer {number}" for number in numbers])


class Job(NamedTuple):
    new: Slots
    checked: Slots
    complete: int  # the last forward that had ended when it was launched
    result: Pending


class SlotSums:
    """Forwards are numbered from 1. A slot has 32 bits for all layers, and 8 to tell each by."""

    def __init__(self, buffers: Buffers) -> None:
        """Compiles, and waits for the device."""
        tensors, self._layers = buffers
        size = min(map(len, tensors))
        self.slot_bytes: int = sum(each[0].nbytes for each in tensors)
        self.written_in = np.zeros(size, np.int64)
        self._checksums, self._buffers = BlockChecksums(tensors), range(len(tensors))
        self.is_fast = self._checksums.is_fast
        self._odd = np.arange(1, 2 * len(tensors), 2, dtype=np.uint32)[:, None]
        self._is_known = np.zeros(size, np.bool_)
        self._whole = np.zeros(size, np.uint32)
        self._by_layer = np.zeros((size, len(self._layers)), np.uint8)

    def inside(self, slots: Any) -> Slots:
        found: Slots = slots[(slots > 0) & (slots < len(self._whole))].astype(np.int64)
        return found

    def wrote(self, slots: Slots, forward: int) -> None:
        self.written_in[slots], self._is_known[slots] = forward, False

    def known(self, slots: Slots, forward: int) -> Slots:
        """Those that have a sum, and that nothing has written since that forward."""
        found: Slots = slots[self._is_known[slots] & (self.written_in[slots] <= forward)]
        return found

    def start(self, new: Slots, checked: Slots, complete: int) -> Job:
        slots: Any = np.concatenate([new, checked])
        return Job(new, checked, complete, self._checksums.start(self._buffers, slots, _KEY))

    def read(self, job: Job) -> tuple[int, dict[int, list[str]]]:
        """Call once every forward that may have run beside the job has been told of. Returns the
        number of slots compared, and the layers of those that have changed."""
        sums, count = job.result() * self._odd, len(job.new)
        whole = sums.sum(0, dtype=np.uint32)
        layers = sums.reshape(-1, len(self._layers), len(whole)).sum(0, dtype=np.uint32)
        by_layer = (layers >> 24).astype(np.uint8).T
        is_due = self._is_known[job.checked] & (self.written_in[job.checked] <= job.complete)
        changed = {}
        for n in np.flatnonzero(is_due & (whole[count:] != self._whole[job.checked])):
            differs = by_layer[count + n] != self._by_layer[slot := int(job.checked[n])]
            changed[slot] = [self._layers[at] for at in np.flatnonzero(differs)] or ["some layer"]
        is_whole = self.written_in[job.new] <= job.complete
        new = job.new[is_whole]
        self._whole[new], self._by_layer[new] = whole[:count][is_whole], by_layer[:count][is_whole]
        self._is_known[new] = True
        return int(is_due.sum()), changed
