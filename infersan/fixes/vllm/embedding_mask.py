"""Adds `prompt_is_token_ids` to the block hash.

vLLM hashes the supplied embeddings, and token 0 wherever the mask picks one of them. A prompt that
really has token 0 there hashes alike.
"""

import hashlib
from typing import Any

import torch
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="embedding-mask",
    defect="The mask that picks token or embedding for each position is not in the block hash",
    cost="One more hash key for each block of a prompt that mixes tokens and embeddings",
    cures=(("kv.identity", "a prompt that mixes tokens and embeddings"),),
)


def present() -> bool:
    masks = [False] + [True] * BLOCK, [True, False] + [True] * (BLOCK - 1)
    prompt: Any = {"tokens": [0] * (BLOCK + 1), "prompt_embeds": torch.ones(BLOCK + 1, 1)}
    with probing.scheduler() as scheduler:
        probing.add(scheduler, "first", prompt_is_token_ids=masks[0], **prompt)
        scheduler.schedule()
        second = probing.request("second", prompt_is_token_ids=masks[1], **prompt)
        return probing.cached_tokens(scheduler, second) > 0


def hooks() -> list[Hook]:
    return [
        Hook(kv_cache_utils, "_gen_prompt_embeds_extra_hash_keys", after=_add_mask),
        Hook(Request, "__init__", after=_replace_frontend_hashes),
    ]


def _add_mask(keys: list[Any], request: Any, start: int, end: int, *_: Any, **__: Any) -> Any:
    mask = request.prompt_is_token_ids
    # A block with no token in it means the same as one from a prompt without a mask.
    if mask is None or not any(picks := mask[start:end]):
        return keys
    interventions.count_once(FIX)
    return [*keys, ("prompt_is_token_ids", hashlib.sha256(bytes(picks)).digest())]


def _replace_frontend_hashes(_result: None, request: Any, *_: Any, **fields: Any) -> None:
    # From 0.34 a front end that is not Python may send the prompt's hashes, made without our key.
    if request.prompt_is_token_ids is not None and fields.get("block_hashes"):
        request.block_hashes.clear()
        request.update_block_hashes()
