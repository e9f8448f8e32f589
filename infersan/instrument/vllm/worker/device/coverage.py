"""What the device rules can check in this engine. Whatever they cannot is said."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from infersan.instrument.kernels.step_check_layout import Group, Selection, Shape
from infersan.instrument.recorder import Recorder
from infersan.instrument.values.limits import Thinking
from infersan.instrument.vllm import compat

RULES = ["device.slots", "device.finite", "device.indices", "device.inputs", "sampler.choice"]
SLOTS, FINITE, INDICES, INPUTS, CHOICE = RULES
# By exact class: others derive tables of their own, which need not be the request's.
_PLAIN_BUILDERS = {f"{name}AttentionMetadataBuilder" for name in ("Flash", "Triton", "CPU")}
_UNPAGED = {"Mamba", "EncoderOnlyAttention"}  # they write through no slot mapping
_PAGED = {
    "FullAttention",
    "MLAAttention",
    "SlidingWindow",
    "SlidingWindowMLA",
    "ChunkedLocalAttention",
}


def kind_of(group: Any) -> tuple[str, Any]:
    """A cache group's kind, and what describes it: in 0.35 the group, earlier its layers' spec."""
    if hasattr(group, "manager_cls"):
        return group.manager_cls.__name__.removesuffix("Manager"), group
    spec = group.kv_cache_spec
    spec = next(iter(getattr(spec, "kv_cache_specs", {}).values()), spec)
    return type(spec).__name__.removesuffix("Spec"), spec


def shape(runner: Any, recorder: Recorder, rules: Collection[str]) -> Shape:
    config, groups = runner.vllm_config, []
    needed = [rule for rule in (SLOTS, INPUTS) if rule in rules]
    kinds = [(group, *kind_of(group)) for group in runner.kv_cache_config.kv_cache_groups]
    replays = any(getattr(spec, "prefix_replay_tokens", 0) for _, _, spec in kinds)
    is_spread = config.parallel_config.decode_context_parallel_size > 1
    for number, (group, kind, spec) in enumerate(kinds):
        if kind in _UNPAGED or not needed or is_spread:
            continue
        if replays:  # tokens that one group replays write nowhere in the others
            recorder.not_covered(needed, "cache slots of a model that replays the end of a hit")
        elif (
            kind in _PAGED
            and getattr(spec, "uses_slot_mapping", True)
            and not getattr(group, "host_resident", False)
        ):
            reads = _reads(runner, number, kind) if INPUTS in rules else ()
            groups.append(Group(number, spec.block_size, *reads))
        else:
            recorder.not_covered(needed, f"cache slots of {kind} groups")
    if config.model_config.uses_mrope:
        recorder.not_covered([SLOTS], "the multimodal rotary positions that this model derives")
    scheduling = config.scheduler_config
    padded = config.compilation_config.max_cudagraph_capture_size or 0
    capacity = max(scheduling.max_num_batched_tokens, scheduling.max_num_seqs, padded, 2)
    model = config.model_config
    sizes = capacity, model.max_model_len, scheduling.max_num_seqs, model.get_vocab_size()
    return Shape(runner.device, tuple(groups), *sizes)


def _reads(runner: Any, number: int, kind: str) -> tuple[int, int, int]:
    """The width of a V2 runner's block table, attention's window and the split of a block."""
    tables, layers = runner.block_tables, runner.compilation_config.static_forward_context
    names = [name for sharing in runner.attn_groups[number] for name in sharing.layer_names]
    windows = [getattr(layers[name], "sliding_window", None) for name in names]
    if kind == "SlidingWindow" and windows and all(type(each) is int for each in windows):
        window = min(each for each in windows if each)
    else:
        window = compat.window_of_table(tables, number)
    _, split = compat.kernel_blocks(tables)[number]
    entries = tables.block_tables[number].gpu.shape[1] // split
    return entries, window, split * _plain_layer(runner, number)[1]


def _plain_layer(runner: Any, number: int) -> tuple[str, int]:
    """A layer of a cache group whose metadata holds the requests' own tables, if there is one, and
    into how many blocks that splits each of the runner's."""
    config = runner.vllm_config
    if config.parallel_config.use_ubatching or config.cache_config.kv_sharing_fast_prefill:
        return "", 1
    for sharing in runner.attn_groups[number]:
        builders = [type(builder).__name__ for builder in sharing.metadata_builders[:1]]
        if _PLAIN_BUILDERS & {*builders} and (split := compat.late_split(sharing)):
            return sharing.layer_names[0], split
    return "", 1


def read_layers(runner: Any, shape: Shape, recorder: Recorder) -> list[tuple[int, str]]:
    """See `V2Batches.follow_reads`."""
    layers = [(group.number, _plain_layer(runner, group.number)[0]) for group in shape.groups]
    if not all(layer for _, layer in layers):
        recorder.not_covered([INPUTS], "what this attention backend derives from the block table")
    return layers


def has_known_sampler(runner: Any, recorder: Recorder, rules: Collection[str]) -> bool:
    """Of a V2 runner's last pipeline stage. Another sampler need not return a token a line."""
    if runner.sampler is None or getattr(runner, "batch_sharder", None) is not None:
        return False
    if (name := type(runner.sampler).__name__) in ("Sampler", "GPUWatermarkSampler"):
        return True
    needed = [rule for rule in (INPUTS, CHOICE) if rule in rules]
    recorder.not_covered(needed, f"the tokens that {name} samples")
    return False


def thinking(config: Any) -> Thinking | None:
    reasoning = config.reasoning_config
    opening = reasoning and reasoning.reasoning_start_token_ids
    forced = reasoning and reasoning.reasoning_end_token_ids
    closing = getattr(reasoning, "natural_reasoning_end_token_ids", forced)
    return Thinking([*opening], [*closing], [*forced]) if opening and closing and forced else None


def selection(
    runner: Any, recorder: Recorder, rules: Collection[str]
) -> tuple[Selection | None, bool]:
    """The buffer that the model's indexers share, and whether a step of prefills may skip them."""
    modules = list(runner.get_model().modules())
    holders = [m for m in modules if torch.is_tensor(getattr(m, "topk_indices_buffer", None))]
    if not holders or INDICES not in rules:
        return None, False
    # By exact class: other indexers choose blocks or pools, or write physical slots.
    kinds = {type(m).__name__ for m in holders if "AttnIndexer" in type(m).__name__}
    indexers = [m for m in holders if type(m).__name__ == "SparseAttnIndexer"]
    if kinds != {"SparseAttnIndexer"} or any("MQAIndexer" in type(m).__name__ for m in holders):
        reason = "this model's kind of sparse indexer is not known"
    else:
        buffer = indexers[-1].topk_indices_buffer
        if buffer.dtype == torch.int32 and buffer.ndim == 2 and buffer.stride(1) == 1:
            recorder.not_covered([INDICES], "indexers before a step's last, which overwrites them")
            names = ("dense_mha_metadata_layer_name", "_dense_mha_metadata_layer_name")
            if skips := any(getattr(m, name, None) for m in modules for name in names):
                recorder.not_covered([INDICES], "steps with no decode, which may attend densely")
            # Whichever ran last, the smallest ratio allows all that it may choose.
            ratio = min(max(1, indexer.compress_ratio) for indexer in indexers)
            width = min(indexer.topk_tokens for indexer in indexers)
            return Selection(buffer[:, :width], ratio), skips
        reason = "the top-k buffer has an unknown layout"
    recorder.not_covered([INDICES], reason)
    return None, False


def least_sharded(config: Any) -> int:
    """From how many prefill tokens on each tensor-parallel rank may score only its share of them,
    and write those packed after the decodes. More than any batch has if it never does."""
    attention = config.attention_config
    is_on = getattr(attention, "sparse_mla_shard_q", False)
    if is_on and config.parallel_config.tensor_parallel_size > 1:
        return int(getattr(attention, "sparse_mla_shard_q_min_tokens", 1))
    return sys.maxsize


def unsharded(config: Any, edges: Any) -> int:
    """How many of a batch's tokens surely have their own rows of the top-k buffer."""
    is_prefill = np.diff(edges) > 1 + config.num_speculative_tokens
    decodes = int(edges[is_prefill.argmax() if is_prefill.any() else -1])
    if edges[-1] - decodes < least_sharded(config):
        return int(edges[-1])
    mode = getattr(config.attention_config, "sparse_mla_shard_q_mode", "default")
    return decodes if mode == "default" else 0
