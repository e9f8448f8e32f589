"""What SGLang's `torch_native` backend lacks: a sliding-window pool, and trees of drafts.

It writes such a pool through the mapping, but reads it at the full pool's slots.
"""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from lab.faults import patch

_BACKEND = "sglang.srt.layers.attention.torch_native_backend:TorchNativeAttnBackend"
_DRAFTS = "sglang.srt.speculative.draft_utils:DraftBackendFactory"


def register() -> None:
    def attend(own: Any, backend: Any, args: Any, kwargs: Any) -> Any:
        mode = args[4].forward_mode
        is_new = mode.is_target_verify() or mode.is_draft_extend_v2() or hasattr(backend, "branch")
        if is_new or backend.use_sliding_window_kv_pool:
            return _attend(backend, *args[:5])
        return own(*args, **kwargs)

    patch(f"{_BACKEND}.forward_extend")(attend)
    patch(f"{_BACKEND}.forward_decode")(attend)


def register_drafters() -> None:
    @patch(f"{_DRAFTS}.create_decode_backend")
    def _(_: Any, factory: Any, *__: Any) -> Any:
        return _DraftSteps(factory) if factory.speculative_num_steps > 1 else None

    patch(f"{_DRAFTS}.create_draft_extend_backend")(lambda _, factory, *__: _backend(factory))


def _backend(factory: Any) -> Any:
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    backend = TorchNativeAttnBackend(factory.draft_model_runner)
    backend.prefill_attention_backend_str = backend.decode_attention_backend_str = "torch_native"
    return backend


class _DraftSteps:
    def __init__(self, factory: Any) -> None:
        steps = factory.speculative_num_steps
        self.attn_backends = [_backend(factory) for _ in range(steps - 1)]
        for step, backend in enumerate(self.attn_backends):
            backend.branch = factory.topk, steps, step

    def init_forward_metadata(self, batch: Any) -> None: ...


def _attend(backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any) -> Any:
    from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs

    ids, window = backend.runner_ids, IdSpaceKind.SLIDING_WINDOW
    mapped = window_write_locs(ids, backend.swa_out_cache_loc)
    place = KVWriteLoc(batch.out_cache_loc, window_locs=mapped)
    backend.kv_layers.layer(layer.layer_id).store(layer, place, k, v)
    cache = backend.kv_layers.read(layer.layer_id)
    queries, outputs, at = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), [], 0
    for slots, mask in _rows(backend, batch):
        if (span := layer.sliding_window_size or -1) > -1:
            mask = mask & (mask.flip(1).cumsum(1).flip(1) <= span + 1)
            slots, mask = slots[mask.any(0)], mask[:, mask.any(0)]
        if backend.token_to_kv_pool.layer_router.plays(layer.layer_id, window):
            slots = ids.ids_in(window, slots)
        parts = queries[at : at + len(mask)], cache.key()[slots], cache.value()[slots]
        by_head = (each.transpose(0, 1)[None] for each in parts)
        output = scaled_dot_product_attention(*by_head, mask, scale=layer.scaling, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1).flatten(1))
        at += len(mask)
    return torch.cat(outputs)


def _rows(backend: Any, batch: Any) -> Any:
    """The slots of each request or branch, and which of them each of its tokens sees."""
    table, mode = backend.req_to_token_pool.req_to_token, batch.forward_mode
    rows = zip(batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), strict=True)
    for i, (row, length) in enumerate(rows):
        slots = table[row].long()
        if hasattr(backend, "branch"):
            branches, steps, step = backend.branch
            for first in range(length, length + branches * steps, steps):
                own = torch.cat([slots[:length], slots[first : first + step + 1]])
                yield own, torch.ones(1, len(own), dtype=torch.bool)
        elif mode.is_target_verify():
            count = batch.spec_info.draft_token_num
            tree = batch.spec_info.custom_mask[i * count**2 : (i + 1) * count**2].view(count, -1)
            yield slots[: length + count], torch.cat([tree.new_ones(count, length), tree], 1)
        else:
            count = 1 if mode.is_decode() else int(batch.extend_seq_lens[i])
            yield slots[:length], torch.ones(count, length, dtype=torch.bool).tril(length - count)
