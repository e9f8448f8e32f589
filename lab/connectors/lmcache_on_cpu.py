"""Runs the LMCache package under vLLM's `LMCacheConnectorV1`, in this process, on a CPU.

LMCache's adapter, lookup server, token database, storage manager and stores are its own, and so are
its classes for CUDA, but for these parts:

- its streams do nothing, so every copy has ended when it returns;
- `multi_layer_kv_transfer` and `single_layer_kv_transfer` are plain PyTorch. LMCache's own
  fallbacks do not know vLLM's layout of a block;
- `_initialize_pointers` gives those the tensors, where it would give a kernel their addresses;
- the layer-wise class's list of the layouts that its kernel takes is not consulted. It lacks
  vLLM's, so that the class stops at an assertion.
"""

import contextlib
import copy
import os
import sys
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor
from vllm.config import KVTransferConfig

from lab.engines import environments
from lab.faults import patch
from lab.kernels import layout

CHUNK = 64
moved: Counter[str] = Counter()  # tokens, once for each layer: "stored" and "loaded"
on_load: list[Callable[[Tensor], Tensor]] = []  # each may change a layer's tokens on their way back


def install(**settings: object) -> KVTransferConfig:
    """Call inside `isolated`, before the engine starts. `settings` are LMCache's."""
    own = {"chunk_size": CHUNK, "max_local_cpu_size": 0.02, **settings, "track_usage": "false"}
    os.environ.update({f"LMCACHE_{name.upper()}": str(value) for name, value in own.items()})
    os.environ["DO_NOT_TRACK"] = "1"
    sys.path.append(str(environments.lmcache()))
    wrapt.register_post_import_hook(_replace_cuda, "lmcache.v1.gpu_connector")
    # LMCache moves a token's keys and values as one row, which is how a GPU keeps them.
    faults = os.environ.get("LAB_FAULT", ""), f"{layout.__name__}:by_token"
    os.environ["LAB_FAULT"] = ",".join(faults)
    return KVTransferConfig(kv_connector="LMCacheConnectorV1", kv_role="kv_both")


def unshare_tables() -> None:
    """Call after `install`. It mends a defect: LMCache keeps a resumed request's list of blocks, as
    does a V1 runner in the same process, and then both append each new block to it."""

    @patch("lmcache.integration.vllm.vllm_v1_adapter:RequestTracker.update")
    def _(update: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return update(args[0], copy.deepcopy(args[1]), *args[2:], **kwargs)


def engine() -> Any:
    """The worker's `LMCacheEngine`."""
    from lmcache.integration.vllm.utils import ENGINE_NAME
    from lmcache.v1.cache_engine import LMCacheEngineBuilder

    return LMCacheEngineBuilder.get(ENGINE_NAME)


def chunks() -> list[Tensor]:
    """What LMCache holds in host memory, oldest first. In layer-wise mode each is one layer."""
    backend = engine().storage_manager.storage_backends["LocalCPUBackend"]
    return [chunk.tensor for chunk in backend.hot_cache.values()]


class _Stream:
    def synchronize(self) -> None:
        pass

    def wait_stream(self, _: object) -> None:
        pass


class _Torch(wrapt.ObjectProxy):
    cuda = SimpleNamespace(Stream=_Stream, current_stream=_Stream, stream=contextlib.nullcontext)

    @staticmethod
    def device(_: str) -> torch.device:
        return torch.device("cpu")


def _replace_cuda(package: Any) -> None:
    connectors = package.gpu_connectors
    package.torch_device_type = "cuda"
    package.torch = connectors.torch = _Torch(torch)
    connectors.device_ops = SimpleNamespace(
        multi_layer_kv_transfer=_move_layers, single_layer_kv_transfer=_move_layer
    )
    connectors.assert_is_vllm_mla_or_flash_attn_or_flash_infer = lambda _: None
    connectors.VLLMPagedMemGPUConnectorV2._initialize_pointers = _initialize_pointers


def _initialize_pointers(connector: Any, caches: list[Tensor]) -> list[Tensor]:
    connector.device, connector.engine_kv_format = caches[0].device, None
    connector.page_buffer_size = connector.block_size = connector.head_size = 0
    connector.block_stride_elems = 0
    return caches


def _move_layers(
    chunk: Tensor,
    caches: list[Tensor],
    slots: Tensor,
    _device: object,
    _size: int,
    direction: Any,
    _format: object,
    *,
    skip_prefix_n_tokens: int = 0,
    **_: object,
) -> None:
    """`chunk` is [keys or values, layer, token, hidden]."""
    for layer, cache in enumerate(caches):
        rows = chunk[:, layer, skip_prefix_n_tokens:].transpose(0, 1)
        _move_layer(rows, cache, slots[skip_prefix_n_tokens:], direction)


def _move_layer(
    rows: Tensor, cache: Tensor, slots: Tensor, direction: Any, *_: object, **__: object
) -> None:
    """`rows` is [token, keys or values, hidden], and `cache` is [block, head, offset, both]."""
    heads, size = cache.shape[1:3]
    place = slots // size, slice(None), slots % size
    if direction.name == "D2H":
        rows.copy_(cache[place].unflatten(2, (2, -1)).transpose(1, 2).flatten(2))
    else:
        for change in on_load:
            rows = change(rows)
        cache[place] = rows.unflatten(2, (heads, -1)).transpose(1, 2).flatten(2)
    moved["stored" if direction.name == "D2H" else "loaded"] += len(slots)
