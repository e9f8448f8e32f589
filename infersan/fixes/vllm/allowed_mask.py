"""Keeps each request's mask of allowed tokens with its own row of the V1 runner's batch.

A row that a request moves out of keeps its mask for the next request. And two rows are swapped
through views, which leaves both with the mask of the second.
"""

import functools
from typing import Any
from unittest import mock

import torch
from vllm.sampling_params import SamplingParams, SamplingType
from vllm.utils import length_from_prompt_token_ids_or_embeds

from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import excerpts, v1_step

_BATCH = "vllm.v1.worker.gpu_input_batch:InputBatch"
_MASKS = "allowed_token_ids_mask_cpu_tensor"

_displaced: Any = None


def present() -> bool:
    if not v1_step.exists():
        return False
    cls = excerpts.imported(_BATCH) or _excerpt()
    return _is_inherited(cls) or _is_lost_in_a_swap(cls)


def hooks() -> list[Hook]:
    owners = [_BATCH] if excerpts.imported(_BATCH) else [_BATCH, _excerpt()]
    return [
        *(Hook(owner, "add_request", after=_clear_row) for owner in owners),
        *(Hook(owner, "swap_states", _save_first, _restore_first) for owner in owners),
    ]


def _clear_row(row: int, batch: Any, request: Any, *_: Any, **__: Any) -> None:
    masks = getattr(batch, _MASKS)
    if masks is not None and request.req_id not in batch.has_allowed_token_ids:
        masks[row] = False


def _save_first(batch: Any, first: int, _second: int) -> None:
    global _displaced
    masks = getattr(batch, _MASKS)
    _displaced = masks[first].clone() if batch.has_allowed_token_ids else None


def _restore_first(_result: None, batch: Any, _first: int, second: int) -> None:
    if _displaced is not None:
        getattr(batch, _MASKS)[second] = _displaced


def _batch() -> Any:
    """Two rows, of which the second has a mask. Only the masks are real."""
    batch = mock.MagicMock(is_pooling_model=False, vocab_size=2, has_allowed_token_ids={"picky"})
    setattr(batch, _MASKS, torch.tensor([[False, False], [True, False]], device="cpu"))
    batch._get_active_token_count.return_value = 1
    return batch


def _is_inherited(cls: Any) -> bool:
    batch, vacant = _batch(), [0]
    batch.num_reqs = batch._register_add_request.return_value = 1
    batch.batch_update_builder.configure_mock(
        removed=vacant, peek_removed=lambda: vacant[0], pop_removed=vacant.pop
    )
    cls.condense(batch)
    newcomer = mock.MagicMock(prompt_token_ids=[1], prompt_embeds=None, lora_request=None)
    newcomer.sampling_params = SamplingParams()
    cls.add_request(batch, newcomer)
    return bool(getattr(batch, _MASKS)[1].any())


def _is_lost_in_a_swap(cls: Any) -> bool:
    batch = _batch()
    cls.swap_states(batch, 1, 0)
    return bool(getattr(batch, _MASKS).any(dim=1).tolist() != [True, False])


@functools.cache
def _excerpt() -> Any:
    scope = {
        "torch": torch,
        "SamplingType": SamplingType,
        "length_from_prompt_token_ids_or_embeds": length_from_prompt_token_ids_or_embeds,
        "MoveDirectionality": mock.MagicMock(),
        "swap_dict_values": mock.MagicMock(),
    }
    return excerpts.excerpt(_BATCH, ["add_request", "condense", "swap_states"], scope)
