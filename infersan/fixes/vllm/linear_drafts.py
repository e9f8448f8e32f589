"""Sends Bailing's linear attention each row with drafts, and only those, to its verify kernel.

The V2 runner does not give its builder the counts of accepted tokens, without which every draft
stays in the state. Given them, the builder takes any short chunk of a prompt for drafts.
"""

import functools
import re
from typing import Any

import torch
from vllm.v1.attention.backends import linear_attn
from vllm.v1.attention.backends.linear_attn import BailingLinearAttentionMetadataBuilder as Builder

from infersan.fixes.patching import Hook
from infersan.fixes.vllm import fresh_request_prefill
from infersan.fixes.vllm.support import excerpts, v1_dispatch
from infersan.fixes.vllm.support.probing import Blank

_EXTRAS = "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridAttnMetadata"
_ASK = "get_extra_attn_kwargs"
_COUNTS, _DRAFTS = "num_accepted_tokens", "num_decode_draft_tokens_cpu"

_drafts: Any = None  # of each row of the batch that is being built; -1 for a prefill


def present() -> bool:
    return _withholds_counts() or fresh_request_prefill.decodes(Builder, 3, computed=9) > 1


def hooks() -> list[Hook]:
    owners = [_EXTRAS] if excerpts.imported(_EXTRAS) else [_EXTRAS, _excerpt()]
    return [
        *(Hook(owner, _ASK, after=_give_counts) for owner in owners),
        Hook(Builder, "build", before=_note_drafts, after=_forget_drafts),
        Hook(linear_attn, "split_decodes_and_prefills", after=_cut_at_chunk),
        v1_dispatch.no_decode_graph(_has_chunk),
    ]


def _give_counts(given: dict[str, Any], extras: Any, builder: Any, rows: int) -> Any:
    if not isinstance(builder, Builder) or _COUNTS in given or getattr(extras, _COUNTS) is None:
        return None
    return given | {name: getattr(extras, name)[:rows] for name in (_COUNTS, _DRAFTS)}


def _note_drafts(_builder: Any, *_: Any, **extras: Any) -> None:
    global _drafts
    _drafts = extras.get(_DRAFTS)  # a capture has none


def _forget_drafts(*_: Any, **__: Any) -> None:
    global _drafts
    _drafts = None


def _cut_at_chunk(counts: Any, batch: Any, *_: Any, **__: Any) -> tuple[int, ...] | None:
    if _drafts is None or batch.is_prefilling is None or v1_dispatch.is_dummy():
        return None
    for row in batch.is_prefilling.numpy()[: counts[0]].nonzero()[0].tolist():
        start, end = batch.query_start_loc_cpu[row : row + 2].tolist()
        if end - start > 1 + max(0, int(_drafts[row])):
            return row, batch.num_reqs - row, start, batch.num_actual_tokens - start
    return None


def _has_chunk(runner: Any, scheduled: Any) -> bool:
    """The builder refreshes a decode graph's buffers only for a batch with no prefill."""
    length = runner.uniform_decode_query_len
    if length == 1 or not runner.kv_cache_config.has_mamba_layers or (scheduled != length).any():
        return False
    batch = runner.input_batch
    return not all(batch.spec_token_ids[: batch.num_reqs])


def _withholds_counts() -> bool:
    ask = getattr(excerpts.imported(_EXTRAS) or _excerpt(), _ASK)
    extras = Blank(**dict.fromkeys((_COUNTS, _DRAFTS), torch.ones(1, device="cpu")))
    return _COUNTS not in ask(extras, object.__new__(Builder), 1)


@functools.cache
def _excerpt() -> Any:
    """Importing the other builders that it names can initialise CUDA."""
    names = set(re.findall(r"\w+Builder\b", excerpts.source(_EXTRAS)))
    scope = {name: getattr(linear_attn, name, type(name, (), {})) for name in names}
    return excerpts.excerpt(_EXTRAS, [_ASK], scope)
