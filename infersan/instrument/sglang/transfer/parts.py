"""The parts of the cache that a request's first decode step reads, and so a transfer must bring.

They come from the pools and the request's own table. What SGLang registers with its transport, and
the pages that it hands to it, are what is being checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from infersan.instrument.sglang.transfer import labels
from infersan.instrument.sglang.values.slot_sums import Buffers, buffers_in, buffers_of

# Their threads send a last chunk's metadata whole, and only after its event.
_MANAGERS = "NixlKVManager", "MooncakeKVManager"
_KNOWN_STATES = {"dsa", "mamba", "swa"}  # of SGLang's StateType
# Is given a request's row in the request pool, and its slots for the positions that are moved.
_Finder = Callable[[int, Any], Any]


class Group(NamedTuple):
    """Buffers in which a request has the same rows."""

    tensors: list[Any]
    names: list[str]  # one for each; a layer's keys and values share theirs
    rows: _Finder


def obstacle(scheduler: Any) -> str:
    """Why transfers cannot be summed, on a server whose slots are followed."""
    manager, pool = _manager_of(scheduler), scheduler.token_to_kv_pool_allocator.get_kvcache()
    device = scheduler.req_to_token_pool.req_to_token.device.type
    has_tiers = scheduler.enable_hierarchical_cache or scheduler.enable_decode_hicache
    reasons = {
        f"transfers by {type(manager).__name__}": type(manager).__name__ not in _MANAGERS,
        "transfers through staging buffers": getattr(manager, "enable_staging", False),
        "metadata that is kept on a device": not labels.has_room(scheduler.disagg_metadata_buffers),
        f"a cache on a device of type {device}": device not in ("cpu", "cuda"),
        "transfers beside HiCache": has_tiers,
        "chunked attention": bool(scheduler.model_config.attention_chunk_size),
        f"the layout of this {type(pool).__name__}": not groups_of(scheduler),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def left_out(scheduler: Any) -> list[str]:
    """What SGLang sends beside the groups."""
    sent = _manager_of(scheduler).kv_args
    kinds = {kind.value for kind in sent.state_types} - _KNOWN_STATES
    gaps = [f'side buffers of the type "{kind}"' for kind in sorted(kinds)]
    if states := getattr(scheduler.req_to_token_pool, "mamba_pool", None):
        gaps += ["what a model keeps beside its recurrent states"] * bool(states._slot_siblings)
    return gaps + ["a drafter's KV"] * bool(sent.num_draft_entries)


def _manager_of(scheduler: Any) -> Any:
    if scheduler.disaggregation_mode.name == "DECODE":
        return scheduler.disagg_decode_prealloc_queue.kv_manager
    return scheduler.disagg_prefill_bootstrap_queue.kv_manager


def groups_of(scheduler: Any) -> list[Group]:
    """Empty for a layout that is not known."""
    allocator = scheduler.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    if type(pool).__name__ == "DSATokenToKVPool":
        return _sparse(pool)
    if (full := buffers_of(scheduler)) is None:
        return []
    groups = [_of_slots(full, _all_slots)]
    if type(pool).__name__ == "SWAKVPool":
        if (sliding := buffers_in(pool.swa_kv_pool)) is None:
            return []
        window = partial(_window, allocator, scheduler.sliding_window_size)
        groups.append(_of_slots(sliding, window))
    if type(pool).__name__ == "HybridLinearKVPool":
        groups.append(_recurrent(scheduler.req_to_token_pool))
    return groups


def _of_slots(buffers: Buffers, rows: _Finder) -> Group:
    names = buffers.layers * (len(buffers.tensors) // len(buffers.layers))
    return Group(buffers.tensors, names, rows)


def _all_slots(_: int, slots: Any) -> Any:
    return slots


def _window(allocator: Any, size: int, _: int, slots: Any) -> Any:
    mapping = allocator.full_to_swa_index_mapping
    return mapping.index_select(0, slots[-size:].clamp(0, len(mapping) - 1))


def _sparse(pool: Any) -> list[Group]:
    """A page of index keys has all its keys and then all its scales, so it is summed whole."""
    cache, page = pool.index_key_cache, pool.page_size
    is_plain = type(cache).__name__ == "IndexKeyCache" and pool.index_kpool == 1
    if not is_plain or any(pool.skip_kv_layers):
        return []
    layers = [f"layer {number}" for number in pool.model_layer_ids]
    # A layer that reuses an earlier one's choice of tokens has no index keys.
    named = zip(layers, cache.buffer, strict=True)
    keys = {f"index keys of {layer}": its for layer, its in named if len(its)}
    indexer = Group([*keys.values()], [*keys], lambda _, slots: slots[::page] // page)
    return [_of_slots(Buffers([*pool.kv_buffer], layers), _all_slots), indexer]


def _recurrent(requests: Any) -> Group:
    pool, table = requests.mamba_pool, requests.req_index_to_mamba_index_mapping
    kinds = [kind for kind in (*pool.mamba_cache.conv, pool.mamba_cache.temporal) if kind.numel()]
    names = [f"recurrent state of layer {number}" for number in pool.mamba_layer_ids]
    tensors = [layer for kind in kinds for layer in kind]
    return Group(tensors, names * len(kinds), lambda row, _: table[row : row + 1])
