"""The V1 runner's own code for preparing a step, on two decodes and with no model or device."""

import inspect
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm.v1.worker import gpu_model_runner
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from infersan.fixes.vllm.support.probing import Blank

ROWS = ("first", "second")
_METHODS = [
    "_build_attention_metadata",
    "_compute_prev_positions",
    "_get_cumsum_and_arange",
    "_prepare_inputs",
    "_update_states",
    "_update_states_after_model_execute",
]
_BUFFERS = (
    *("num_accepted_tokens", "num_decode_draft_tokens", "num_scheduled_tokens"),
    *("input_ids", "prev_positions", "query_pos"),
)
_UNUSED = (
    "enable_prompt_embeds",
    "is_mm_prefix_lm",
    "lora_config",
    "mamba_prev_last_scheduled_idx",
    "routed_experts_initialized",
    "use_async_spec_decode",
    "uses_mrope",
)


def runner(runs_ahead: bool = False) -> Any:
    """A hybrid model under speculation, with two cache groups. Group `n` holds blocks `n + 1`.

    It has the real methods that are listed, with whatever hooks are on them, and mocks for others.
    """
    methods = {name: inspect.getattr_static(GPUModelRunner, name) for name in _METHODS}
    # Another program's wrapt wrapper takes its first argument for `self` only if it is an instance.
    made = type("Probe", (), {**methods, "__getattr__": _anything, "__class__": GPUModelRunner})()
    for name in _UNUSED:
        setattr(made, name, None)
    for name in _BUFFERS:
        setattr(made, name, _buffer(torch.zeros(2, dtype=torch.int64)))
    made.use_async_scheduling, made.dcp_world_size, made.arange_np = runs_ahead, 1, np.arange(2)
    made.model_config, made.cache_config = Blank(is_hybrid=True), Blank(mamba_cache_mode="align")
    made.optimistic_seq_lens_cpu = torch.zeros(2, dtype=torch.int64)
    made.requests = dict.fromkeys(ROWS, Blank(num_tokens=4))
    made.kv_cache_config = Blank(kv_cache_groups=[Blank(kv_cache_spec=n) for n in range(2)])
    made.attn_groups = [[], []]
    made._get_encoder_seq_lens = lambda *_, **__: (None, None)
    made.input_batch = _batch()
    return made


@mock.patch.multiple(gpu_model_runner, mamba_utils=mock.Mock(), CommonAttentionMetadata=Blank)
def prepare(runner: Any) -> Any:
    """A step with no drafts. Returns the metadata that the drafter gets."""
    scheduled = dict.fromkeys(runner.input_batch.req_ids, 1)
    step = Blank(total_num_scheduled_tokens=2, scheduled_spec_decode_tokens={})
    verification = runner._prepare_inputs(step, np.ones(2, dtype=np.int64))[1]
    return runner._build_attention_metadata(
        num_tokens=2,
        num_reqs=2,
        max_query_len=1,
        use_spec_decode=verification is not None,
        num_scheduled_tokens=scheduled,
        slot_mappings={group: torch.full((2,), group + 1) for group in range(2)},
    )[1]


def _batch() -> Any:
    batch = mock.MagicMock(num_reqs=2, req_ids=list(ROWS), req_prompt_embeds={})
    batch.prev_req_id_to_index = {name: row for row, name in enumerate(ROWS)}
    columns = {"num_computed_tokens": 3, "num_prompt_tokens": 1, "num_accepted_tokens": 1}
    for name, value in columns.items():
        column = torch.full((2,), value)
        batch.configure_mock(**{f"{name}_cpu_tensor": column, f"{name}_cpu": column.numpy()})
    batch.num_prompt_tokens = batch.num_prompt_tokens_cpu
    batch.token_ids_cpu = batch.token_ids_cpu_tensor = torch.zeros(2, 4, dtype=torch.int64)
    batch.block_table.__getitem__.side_effect = lambda group: Blank(
        get_device_tensor=lambda rows: torch.full((rows, 1), group + 1)
    )
    return batch


def _buffer(values: torch.Tensor) -> Any:
    return Blank(np=values.numpy(), cpu=values, gpu=values, copy_to_gpu=lambda *_: None)


def _anything(runner: Any, name: str) -> Any:
    if name.startswith(("__", "_infersan")):
        raise AttributeError(name)
    return vars(runner).setdefault(name, mock.MagicMock())
