"""Layer-wise loads on a CPU, and accessors that do not wait for them."""

from collections import deque
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from lab.faults import patch

_CONTROLLER = "sglang.srt.managers.cache_controller"


class CopyStream:
    """Stands in for the device's copy stream, at its slowest: a copy runs once it is waited for.

    SGLang's own counter and events drive it; on a CPU they would do nothing.
    """

    def __init__(self) -> None:
        self._queue: deque[Any] = deque()

        @patch(f"{_CONTROLLER}:LayerLoadingEvent.complete")
        def recorded(wrapped, event, args, kwargs):
            self._queue.append((event, *args))
            return wrapped(*args, **kwargs)

        @patch(f"{_CONTROLLER}:LayerLoadingEvent.wait")
        def awaited(wrapped, event, args, kwargs):
            while (event, *args) in self._queue:
                self._advance()
            return wrapped(*args, **kwargs)

    def put(self, copy: Callable[[], object]) -> None:
        self._queue.append(copy)

    def drain(self) -> None:
        while self._queue:
            self._advance()

    def _advance(self) -> None:
        if callable(work := self._queue.popleft()):
            work()


HICACHE = (
    "--enable-hierarchical-cache",
    "--hicache-io-backend=direct",
    "--hicache-mem-layout=layer_first",
    "--hicache-ratio=8",
)


def hicache() -> None:
    """Lets a server with the flags above run, with unpinned host memory and copies in torch."""
    from sglang.srt.mem_cache.pool_host import common, dsa, mha, mla

    stream, loading = CopyStream(), []

    def transfer(src_layers, dst_layers, src_indices, dst_indices, page_size):
        def copy():
            for source, target in zip(src_layers, dst_layers, strict=True):
                target[dst_indices] = source[src_indices]

        stream.put(copy) if loading else copy()

    mha.transfer_kv_direct = mla.transfer_kv_direct = dsa.transfer_kv_direct = transfer
    common._cuda_host_register = lambda *_, **__: None
    torch.cpu.Event.elapsed_time = lambda *_: 0.0

    @patch("sglang.srt.mem_cache.l2_transfer:L2TransferEngine.submit_host_to_device")
    def late(wrapped, _, args, kwargs):
        loading.append(True)
        try:
            return wrapped(*args, **kwargs)
        finally:
            loading.clear()

    @patch("sglang.srt.managers.scheduler:Scheduler.process_batch_result")
    def landed(wrapped, _, args, kwargs):
        stream.drain()
        return wrapped(*args, **kwargs)


def private_keys() -> None:
    """A private patch: attention takes a copy of its keys through a new accessor."""
    from sglang.srt.mem_cache.kv.router import KVLayer, KVLayerRouter
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    def widened(self, depth):
        keys = self.k_buffer[depth - self.start_layer]
        return keys.double().to(keys.dtype)

    MHATokenToKVPool.get_wide_keys = widened
    KVLayer.key = lambda self: self.view.get_wide_keys(self.view_layer_id)
    KVLayerRouter.read = KVLayerRouter.layer


def index_wait_removed() -> Any:
    """Incident B on the DSA pool, as a context manager."""
    from sglang.srt.mem_cache.index_key_cache import IndexKeyCache

    def get_local_buffer(self, layer_id):
        return self._kernel_view(self.buffer[layer_id - self.pool.start_layer])

    return mock.patch.object(IndexKeyCache, "get_local_buffer", get_local_buffer)


def index_keys_left_out() -> None:
    """The host tier knows only a DSA pool's latent rows."""
    from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool

    del DSATokenToKVPool.get_device_pool_infos


def v4_index_wait_removed() -> Any:
    """Incident B on DeepSeek-V4's pool, as a context manager."""
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    def getter(self, layer_id):
        ratio, place, _ = self.layer_mapping[layer_id]
        return self._indexer_pool(ratio).get_index_k_with_scale_buffer(place)

    return mock.patch.object(DeepSeekV4TokenToKVPool, "get_index_k_with_scale_buffer", getter)
