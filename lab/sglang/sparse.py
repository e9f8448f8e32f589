"""Serves the tiny Llama from SGLang's real DSA pool, whose own kernels need a GPU.

A token's latent row holds its keys and values. Its index key is its first head's key, which is
where that head's scores come from, so the oracle's answer needs both buffers.
"""

from functools import partial
from typing import Any

import torch

from lab.faults import patch

PAGE = 64
FLAGS = (f"--page-size={PAGE}",)
_HEADS, _WIDTH = 2, 32  # of the keys; one head in float32 fills an index key's 128 bytes
_BACKEND = "sglang.srt.layers.attention.torch_native_backend:TorchNativeAttnBackend"


def without_indexer() -> None:
    """The same latent rows, in the plain MLA pool."""
    install(has_indexer=False)


def install(has_indexer: bool = True) -> None:
    @patch("sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._build_mha_kv_pool")
    def _(_: Any, configurator: Any, args: Any, kwargs: Any) -> Any:
        from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MLATokenToKVPool

        indexed = partial(DSATokenToKVPool, kv_cache_dim=2 * _HEADS * _WIDTH, index_head_dim=128)
        return (indexed if has_indexer else MLATokenToKVPool)(
            kwargs["max_total_num_tokens"],
            page_size=PAGE,
            kv_lora_rank=_HEADS * _WIDTH,
            qk_rope_head_dim=_HEADS * _WIDTH,
            dtype=torch.float32,
            layer_num=configurator.layer_info.num_effective_layers,
            device="cpu",
            enable_memory_saver=False,
        )

    for name in "forward_extend", "forward_decode":
        patch(f"{_BACKEND}.{name}")(lambda _, backend, args, kwargs: _attend(backend, *args[:5]))


def _attend(backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any) -> Any:
    pool, table = backend.token_to_kv_pool, backend.req_to_token_pool.req_to_token
    _store(pool, layer.layer_id, batch.out_cache_loc, k.flatten(1), v.flatten(1))
    counts = batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else [1] * len(q)
    queries = q.view(len(q), -1, _WIDTH).split(counts)
    outputs = []
    for query, row, length in zip(queries, batch.req_pool_indices, batch.seq_lens, strict=True):
        slots = table[row, :length].long()
        first = None
        if pool.use_dsa:  # an indexer runs before its layer's attention
            first = _index_keys(pool.get_index_k_with_scale_buffer(layer.layer_id))
            first = first[slots // PAGE, slots % PAGE]
        keys, values = (
            pool.get_key_buffer(layer.layer_id)[slots].view(-1, 2, _HEADS, _WIDTH).unbind(1)
        )
        keys = keys if first is None else torch.cat([first[:, None], keys[:, 1:]], 1)
        causal = torch.ones(len(query), len(slots), dtype=torch.bool).tril(len(slots) - len(query))
        output = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (query, keys, values)), causal, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _store(pool: Any, layer: int, slots: Any, k: Any, v: Any) -> None:
    pool.kv_buffer[layer][slots] = torch.cat([k, v], 1)[:, None]
    if pool.use_dsa:
        keys = _index_keys(pool.index_key_cache.buffer[layer])
        keys[slots // PAGE, slots % PAGE] = k[:, :_WIDTH]


def _index_keys(buffer: Any) -> Any:
    """A page has all its keys, and then all its scales."""
    return buffer.view(torch.float32)[:, : PAGE * _WIDTH].unflatten(1, (PAGE, _WIDTH))
