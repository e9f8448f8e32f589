"""Where vLLM's releases differ. Each branch probes for the feature and names the releases."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from infersan.events import Tables
from infersan.events.graphs import GraphKey
from infersan.patches import Call

_OURS = "infersan"
_SAMPLE = "vllm.v1.worker.gpu.sample."
_STATE_SLOTS = (
    *(f"state_indices_tensor{suffix}" for suffix in ("", "_d", "_p")),
    *(f"{prefix}spec_state_indices_tensor" for prefix in ("", "non_")),
)


def window(manager: Any, name: str) -> int:
    """A cache group's `sliding_window` or `attention_chunk_size`, as the model declared it."""
    config = getattr(manager, "manager_config", None)  # 0.35; earlier, the layers' spec
    return int(getattr(config.params if config else manager.kv_cache_spec, name))


def layer_specs(group: Any) -> list[Any]:
    """The specs of a cache group's layers. Before 0.35 one spec stands for all, or holds them."""
    spec = getattr(group, "kv_cache_spec", group)
    return [*spec.kv_cache_specs.values()] if hasattr(spec, "kv_cache_specs") else [spec]


def state_cache_mode(manager: Any) -> str:
    """`none`, `align`, or (through 0.31) `all`, which keeps a state for every block."""
    if hasattr(manager, "mamba_cache_mode"):
        return str(manager.mamba_cache_mode)
    return "align" if manager.prefix_caching else "none"


def resumes_among_running() -> bool:
    """For the V1 runner (through 0.33) a resumed request comes among the running, with a block
    list that replaces the old one. Otherwise it comes as a new request."""
    from vllm.v1.core.sched.output import CachedRequestData

    return "resumed_req_ids" in CachedRequestData.__annotations__


def split_resumed(
    cached: Any,
) -> tuple[list[str], list[int], list[Tables | None], list[tuple[str, int, Tables]]]:
    """The ids, starts and new blocks of running requests, and apart from them the resumed ones."""
    columns = cached.req_ids, cached.num_computed_tokens, cached.new_block_ids
    resumed = getattr(cached, "resumed_req_ids", None)
    if not resumed:
        return *columns, []
    rows = list(zip(*columns, strict=True))
    ids, starts, blocks = ([row[i] for row in rows if row[0] not in resumed] for i in range(3))
    return ids, starts, blocks, [row for row in rows if row[0] in resumed]


def loses_prompt_logprobs(scheduler: Any, request: Any) -> bool:
    """The V1 runner computes them once, and they are in an output that would be dropped."""
    wanted = request.sampling_params and request.sampling_params.prompt_logprobs is not None
    is_v1 = not getattr(scheduler, "use_v2_model_runner", True)
    return bool(wanted and is_v1 and not request.num_output_tokens)


def may_lack_media(scheduler: Any, request: Any) -> bool:
    """The V1 runner is sent a request's media once, without those that its first hit covered.
    To compute their positions later stops the engine."""
    is_v1 = not getattr(scheduler, "use_v2_model_runner", True)
    may_hit = scheduler.cache_config.enable_prefix_caching or scheduler.connector is not None
    return bool(is_v1 and request.mm_features and may_hit)


def forget_last_step(scheduler: Any, request_id: str) -> None:
    """With the V1 runner, a request's tokens are sent again only if it missed the last step."""
    getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request_id)


def explain_error(output: Any, message: str, is_invalid: bool = False) -> None:
    """A failed request says why: in 0.35 by a field of its own, earlier by `raise_our_errors`."""
    if hasattr(output, "error"):
        from vllm.outputs import RequestError

        output.error = RequestError("validation_error" if is_invalid else _OURS, message)
    else:
        output.stop_reason = f"{_OURS}: {message}" if is_invalid else _OURS


def outputs_have_errors(engine: Any) -> bool:
    """From 0.35. `engine` is the module `vllm.v1.engine`."""
    return hasattr(getattr(engine, "EngineCoreOutput", None), "error")


def raise_our_errors(call: Call) -> Call:
    """Wraps the front end's queue for a request. In 0.30 a stream that fails before its first
    token is taken for an empty chunk, and ends as if it had succeeded."""

    def put(queue: Any, *args: Any, **kwargs: Any) -> Any:
        completions = getattr(args[0], "outputs", None) if args else None
        for completion in completions if isinstance(completions, list) else ():
            if getattr(completion, "finish_reason", None) == "error":
                whose, _, invalid = str(completion.stop_reason).partition(": ")
                if whose == _OURS and invalid:
                    from vllm.exceptions import VLLMValidationError

                    return call(queue, VLLMValidationError(invalid))
                if whose == _OURS:
                    return call(queue, RuntimeError("infersan withheld a corrupted answer"))
        return call(queue, *args, **kwargs)

    return put


def loaded_groups(connector: Any, request: Any, groups: int) -> Collection[int]:
    """The cache groups that a connector fills for a request that it has just matched."""
    if hasattr(connector, "get_loaded_kv_cache_group_ids"):  # not in 0.30
        return tuple(connector.get_loaded_kv_cache_group_ids(request))
    config = getattr(connector, "_kv_cache_config", None)
    return range(groups) if config is None else tuple(config.transfer_group_ids)


def graph_key(runner: Any, graph: Any) -> GraphKey | None:
    """What a graph was captured for, if it is a full one of the target model."""
    if manager := getattr(runner, "cudagraph_manager", None):  # the V2 runner
        found = next((its for its, known in manager.graphs.items() if known is graph), None)
    else:
        entries = vars(runner.model).get("concrete_cudagraph_entries", {})
        found = next((its for its, entry in entries.items() if entry.cudagraph is graph), None)
    if found is None:
        return None
    tokens, rows = found.num_tokens, found.num_reqs or found.num_tokens
    each = getattr(found, "uniform_token_count", None)
    each = each or (getattr(found, "uniform", False) and tokens // rows)
    longest = each or getattr(found, "max_query_len", None) or tokens
    return GraphKey(tokens, rows, longest, bool(each), found.num_active_loras)


def state_slots(metadata: Any) -> list[Any]:
    """The tensors by which a recurrent layer's metadata names the slots to write."""
    return [slots for name in _STATE_SLOTS if (slots := getattr(metadata, name, None)) is not None]


def drafter_of(runner: Any) -> Any:
    return getattr(runner, "speculator", None) or getattr(runner, "drafter", None)


def draft_layers(drafter: Any) -> set[str]:
    """The layers of a drafter that keep KV. The V1 runner's have a private name."""
    names = getattr(drafter, "draft_attn_layer_names", None)
    return {*(names or getattr(drafter, "_draft_attn_layer_names", ()))}


def adapter_ids(runner: Any) -> Any:
    """By slot."""
    state = getattr(runner, "lora_state", None)
    return state.lora_ids if state else runner.input_batch.request_lora_mapping


def tensor_roots(runner: Any) -> dict[str, Any]:
    workspace = getattr(sys.modules.get("vllm.v1.worker.workspace"), "_manager", None)
    return {"model": runner.get_model(), "runner": runner, "workspace": workspace}


def staged_writes(tensor: Any) -> Iterator[tuple[int, int, Any]]:
    """The row, the offset and the values of each write that a V2 `StagedWriteTensor` holds."""
    # 0.35 keeps long values in chunks of their own.
    chunks = [*getattr(tensor, "_staged_write_chunks", ()), tensor._staged_write_contents]
    values = np.concatenate([np.asarray(chunk, np.int32) for chunk in chunks])
    begin = 0
    for row, offset, end in zip(
        tensor._staged_write_indices,
        tensor._staged_write_starts,
        tensor._staged_write_cu_lens,
        strict=True,
    ):
        yield row, offset, values[begin:end]
        begin = end


def kernel_blocks(tables: Any) -> list[tuple[int, int]]:
    """For each group of the V2 runner, the size of a kernel block and how many make a block."""
    sizes = getattr(tables, "kernel_block_sizes", tables.block_sizes)  # later releases do not split
    return [(small, big // small) for small, big in zip(sizes, tables.block_sizes, strict=True)]


def late_split(sharing: Any) -> int:
    """A later release's `AttentionGroup` splits blocks itself. 0 if the pieces lie apart."""
    if (size := getattr(sharing, "kernel_block_size", None)) is None:
        return 1
    split: int = sharing.kv_cache_spec.block_size // size
    return split if getattr(sharing, "kernel_block_stride", 0) in (0, split) else 0


def window_of_table(tables: Any, group: int) -> int:
    """The window behind which the V2 runner blanks a gathered table, or 0. Early ones do not."""
    reach = getattr(tables, "_sliding_window_reach", None)
    return reach[group] + 1 if reach and reach[group] else 0


def kernel_block(table: Any) -> tuple[int, int]:
    """The same for one group of the V1 runner, which stops splitting in 0.32."""
    return table.block_size, getattr(table, "blocks_per_kv_block", 1)


def logits_state(sampler: Any, attribute: str) -> Any:
    """The part of the V2 sampler that has `attribute`: a field through 0.32, then a processor."""
    parts = [*vars(sampler).values(), *getattr(sampler, "logits_processors", ())]
    return next((getattr(part, attribute) for part in parts if hasattr(part, attribute)), None)


def custom_processors(sampler: Any) -> list[Any]:
    """Of the V2 sampler, which takes them from 0.33."""
    processors = getattr(sampler, "logits_processors", ())
    return [each for each in processors if not type(each).__module__.startswith(_SAMPLE)]
