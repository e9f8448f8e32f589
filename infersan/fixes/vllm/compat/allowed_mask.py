"""Keeps each request's mask of allowed tokens with its own row of the V1 runner's batch.

A row that a request moves out of keeps its mask for the next request. And two rows are swapped
through views, which leaves both with the mask of the second.
"""

from typing import Any
from unittest import mock

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu_input_batch import InputBatch

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook

FIX = Fix(
    name="allowed-mask",
    defect="On the V1 runner, a mask of allowed tokens stays in its row when its request moves",
    cost="Once a request has used such a mask, one row of it is checked at each admission; while "
    "one does, a row is copied at each swap",
    after_import=("vllm.v1.worker.gpu_model_runner",),
    cures=(("step.inputs", "the wrong allowed tokens"),),
)
_displaced: Any = None


def present() -> bool:
    return _is_inherited() or _is_lost_in_a_swap()


def hooks() -> list[Hook]:
    return [
        Hook(InputBatch, "add_request", after=_clear_row),
        Hook(InputBatch, "swap_states", _save_first, _restore_first),
    ]


def _clear_row(row: int, batch: Any, request: Any, *_: Any, **__: Any) -> None:
    masks = batch.allowed_token_ids_mask_cpu_tensor
    if masks is not None and request.req_id not in batch.has_allowed_token_ids and masks[row].any():
        masks[row] = False
        interventions.count(FIX)


def _save_first(batch: Any, first: int, _second: int) -> None:
    global _displaced
    masks = batch.allowed_token_ids_mask_cpu_tensor
    _displaced = masks[first].clone() if batch.has_allowed_token_ids else None


def _restore_first(_result: None, batch: Any, _first: int, second: int) -> None:
    masks = batch.allowed_token_ids_mask_cpu_tensor
    if _displaced is not None and not torch.equal(masks[second], _displaced):
        masks[second] = _displaced
        interventions.count(FIX)


def _batch() -> Any:
    """Two rows, of which the second has a mask. Only the masks are real."""
    batch = mock.MagicMock(is_pooling_model=False, vocab_size=2, has_allowed_token_ids={"picky"})
    batch.allowed_token_ids_mask_cpu_tensor = torch.tensor([[False, False], [True, False]])
    batch._get_active_token_count.return_value = 1
    return batch


def _is_inherited() -> bool:
    batch, vacant = _batch(), [0]
    batch.num_reqs = batch._register_add_request.return_value = 1
    batch.batch_update_builder.configure_mock(
        removed=vacant, peek_removed=lambda: vacant[0], pop_removed=vacant.pop
    )
    InputBatch.condense(batch)
    newcomer = mock.MagicMock(prompt_token_ids=[1], prompt_embeds=None, lora_request=None)
    newcomer.sampling_params = SamplingParams()
    InputBatch.add_request(batch, newcomer)
    return bool(batch.allowed_token_ids_mask_cpu_tensor[1].any())


def _is_lost_in_a_swap() -> bool:
    batch = _batch()
    InputBatch.swap_states(batch, 1, 0)
    return bool(batch.allowed_token_ids_mask_cpu_tensor.any(dim=1).tolist() != [True, False])
