"""Finds a checkpoint, and says what scoring with it would cost, without importing torch."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from infersan.reference.files import Entry, entries, expert_number, read_json, weight_files
from infersan.reference.settings import NotCoveredError

_LAYER = re.compile(r".*?\.\d+\.")
# torch, transformers and the blocks in which attention and the head are computed.
_BASE_BYTES = 1200 << 20


class Cost(msgspec.Struct):
    peak_bytes: int  # an upper bound on the resident memory of a process that only scores
    read_bytes: int
    flops: float


def locate(name: str, revision: str | None = None) -> Path:
    """Returns the folder `name`, or that hub model's in the local cache. It never downloads."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _cached(name, revision)
    read_json(folder / "config.json")
    entries(weight_files(folder))
    return folder


def _cached(name: str, revision: str | None) -> Path:
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (ImportError, ValueError, OSError):  # a ValueError for what is no hub name
        config = None
    if not isinstance(config, str):
        wanted = f"{name} at revision {revision}" if revision else name
        raise NotCoveredError(f"{wanted} is neither a folder nor in the local Hugging Face cache")
    return Path(config).parent


def cost(folder: Path, tokens: int) -> Cost:
    """The cost of one `score` call over `tokens` in all, at worst: as one passage."""
    config = read_json(folder / "config.json")
    config |= config.get("text_config") or {}
    tensors = entries(weight_files(folder))
    layers: Counter[str] = Counter()
    experts = largest = widest = outside = scan = 0
    for name, entry in tensors.items():
        elements = _unpacked(name, entry)
        layer = _LAYER.match(name)
        if layer is None:
            outside = max(outside, elements)
            continue
        if name.endswith("A_log"):
            scan = max(scan, _scan_bytes(entry, config))
        stacked = len(entry.shape) == 3 and entry.shape[1] > 1
        stacked &= not str(config.get("model_type")).startswith("llama4")  # uses all at once
        if stacked or expert_number(name) is not None:
            experts += elements
            # One expert is held at a time, with its gate and up projections joined.
            largest = max(largest, elements // entry.shape[0] if stacked else 2 * elements)
        else:
            layers[layer[0]] += elements
            largest = max(largest, elements)
        widest = max([widest, *entry.shape[-2:]])

    width = _setting(config, "hidden_size", "n_embd", "d_model") or widest
    chosen = _setting(config, "num_experts_per_tok", "moe_topk", "top_k_experts")
    routed = _setting(config, "num_local_experts", "num_experts", "n_routed_experts")
    share = chosen / routed if chosen and routed else 1.0
    weights = 4 * max(layers.values(), default=0) + 12 * largest
    activations = tokens * (4 * (4 * widest + 16 * width) + 16 * chosen * routed + scan)
    # Only a window, or an index of sparse attention, needs memory for each pair of tokens.
    windowed = _setting(config, "sliding_window", "attention_chunk_size")
    windowed *= config.get("use_sliding_window") is not False
    masks = tokens**2 * ((16 if windowed else 0) + 12 * _setting(config, "index_n_heads"))
    attention = len(layers) * tokens * width
    return Cost(
        peak_bytes=_BASE_BYTES + weights + activations + masks,
        read_bytes=sum(entry.size for entry in tensors.values()),
        # Two runs, and two operations for each product.
        flops=4.0 * tokens * (layers.total() + share * experts + outside + attention),
    )


def _scan_bytes(decay: Entry, config: dict[str, Any]) -> int:
    """What transformers' recurrent layers hold for each token."""
    if len(decay.shape) == 2:  # Mamba 1 keeps every token's state
        return 20 * decay.elements
    chunk = _setting(config, "mamba_chunk_size", "chunk_size") or 64
    state = _setting(config, "mamba_d_state", "state_size", "ssm_state_size") or 128
    return 4 * decay.elements * (6 * chunk + 10 * state)


def _unpacked(name: str, entry: Entry) -> int:
    """The number of values, taking packed ones to have 4 bits."""
    return 2 * entry.size if name.endswith("_packed") else entry.elements


def _setting(config: dict[str, Any], *names: str) -> int:
    return next((config[name] for name in names if isinstance(config.get(name), int)), 0)
