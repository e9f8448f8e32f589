"""vLLM's real scheduler with no model behind it, on which the probes provoke their defects."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

BLOCK = 16
WINDOW = 2 * BLOCK
STOP = 999
_LIMIT = 64 * BLOCK


class Blank(SimpleNamespace):
    """A configuration with every feature off that it does not name.

    A real `VllmConfig` needs a model, and building one logs and changes global state.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return 0 if name.startswith("num_") else None


def blank(cls: Any, **fields: Any) -> Any:
    """An instance with `cls`'s methods, as blank as a `Blank`. Its constructor needs a model."""
    made: Any = object.__new__(type("Probe", (cls,), {"__getattr__": Blank.__getattr__}))
    vars(made).update(fields)
    return made


class Answered(Exception):
    """Stops the engine's code once it has given its answer, and before it needs a device."""


def answer_of(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Answered as answered:
        return answered.args[0]


def require(condition: object, failure: str) -> None:
    """A probe that could not set its case up must not report that the defect is absent."""
    if not condition:
        raise RuntimeError(f"the probe {failure}")


class Connector(Blank):
    """The scheduler's half of a KV connector that offers every prompt whole, and loads none."""

    def get_num_new_matched_tokens(self, request: Any, local: int) -> tuple[int | None, bool]:
        return request.num_tokens - local, True

    def __getattr__(self, name: str) -> Any:
        is_method = name.startswith(("on_", "update_", "build_", "get_", "may_", "has_"))
        return (lambda *_, **__: ()) if is_method else super().__getattr__(name)


@contextlib.contextmanager
def scheduler(
    blocks: int = 16,
    chunk: int = 0,
    layers: Sequence[str] = ("FullAttention",),
    unit: int = BLOCK,
    runs_ahead: bool = False,
    smallest: int = BLOCK,
    checkpoints: bool = False,
) -> Iterator[Any]:
    """A priority scheduler with `blocks` usable blocks and at most `chunk` tokens to a row.

    It has a cache group for each of `layers`, and hashes `unit` tokens at a time. Its
    configuration gives `smallest` as the block size, as if there were a group with such blocks.
    With `checkpoints`, a prefill also saves recurrent states from before its end.
    """
    cls = AsyncScheduler if runs_ahead else Scheduler
    with _no_traces():
        groups = [_group(kind, checkpoints) for kind in layers]
        cache = specs.KVCacheConfig(blocks + 1, [], groups)
        cache.prefix_cache_retention_interval = 0  # as in a server: only the last checkpoint
        yield cls(_config(blocks + 1, chunk, smallest), cache, mock.MagicMock(), BLOCK, unit)


def request(
    name: str, tokens: Sequence[int], unit: int = BLOCK, answer: int = 1, **fields: Any
) -> Any:
    """It ends after `answer` tokens, or at `STOP`."""
    hasher = kv_cache_utils.get_request_block_hasher(unit, sha256)
    params = SamplingParams(max_tokens=answer, stop_token_ids=[STOP])
    return Request(name, list(tokens), params, None, block_hasher=hasher, **fields)


def add(scheduler: Any, name: str, tokens: Sequence[int], **fields: Any) -> Any:
    """Queues a request, and returns it."""
    scheduler.add_request(added := request(name, tokens, scheduler.hash_block_size, **fields))
    return added


def complete(scheduler: Any, step: Any, *tokens: int, **fields: Any) -> list[int]:
    """Ends a step in which every row sampled `tokens`. Returns what the clients are sent."""
    rows = list(step.num_scheduled_tokens)
    output = runner_output(rows, [[*tokens] for _ in rows], **fields)
    clients = scheduler.update_from_output(step, output).values()
    return [sent for client in clients for row in client.outputs for sent in row.new_token_ids]


def runner_output(rows: list[str], sampled: list[list[int]], **fields: Any) -> Any:
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # gone in 0.35
        fields["req_id_to_index"] = {name: row for row, name in enumerate(rows)}
    return ModelRunnerOutput(req_ids=rows, sampled_token_ids=sampled, **fields)


def cached_tokens(scheduler: Any, request: Any) -> int:
    return int(scheduler.kv_cache_manager.get_computed_blocks(request)[1])


@contextlib.contextmanager
def _no_traces() -> Iterator[None]:
    """Undoes what the scheduler does to the process: the engine proper has yet to start."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        stack.enter_context(mock.patch.object(kv_cache_utils, "NONE_HASH", b"", create=True))
        # Before 0.35 vLLM fills this registry once, at first use, from the configuration it finds.
        with contextlib.suppress(ImportError):
            from vllm.v1 import kv_cache_spec_registry as registry

            for name, table in vars(registry).items():
                if name.startswith("_REGISTRY") and isinstance(table, dict):
                    stack.enter_context(mock.patch.dict(table))
        yield


def _config(blocks: int, chunk: int, block_size: int) -> Blank:
    return Blank(
        model_config=Blank(max_model_len=_LIMIT),
        cache_config=Blank(
            num_gpu_blocks=blocks,
            block_size=block_size,
            enable_prefix_caching=True,
            mamba_cache_mode="align",
        ),
        scheduler_config=Blank(
            policy="priority",
            max_num_seqs=4,
            max_num_batched_tokens=_LIMIT,
            enable_chunked_prefill=True,
            long_prefill_token_threshold=chunk,
            watermark=0.0,
        ),
        parallel_config=Blank(
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        lora_config=Blank(max_loras=4),
        observability_config=Blank(per_request_spec_decode_metrics="none"),
        ec_manager_config=Blank(get_encoder_cache_manager_obj=lambda: None),
        aux_output_config=Blank(),
        profiler_config=Blank(),
    )


def _group(kind: str, checkpoints: bool) -> Any:
    layout: dict[str, Any] = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    policy: dict[str, Any] = {"sliding_window": WINDOW} if kind == "SlidingWindow" else {}
    if kind == "Mamba":
        layout = {"shapes": ((2 * BLOCK,),), "dtypes": (torch.float32,)}
        if checkpoints:
            policy = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    if hasattr(specs, "KVCacheGroupSpec"):  # through 0.34 the spec holds the policy too
        policy |= {"mamba_cache_mode": "align"} if kind == "Mamba" else {}
        spec = getattr(specs, f"{kind}Spec")(block_size=BLOCK, **layout, **policy)
        return specs.KVCacheGroupSpec([kind], spec)
    policy |= {"enable_prefix_caching": True} if kind == "Mamba" else {}
    spec = (specs.MambaSpec if kind == "Mamba" else specs.AttentionSpec)(block_size=BLOCK, **layout)
    layer = getattr(managers, f"{kind}Manager").layer_config(spec, **policy)
    return specs.KVCacheGroup.from_layers({kind: layer})
