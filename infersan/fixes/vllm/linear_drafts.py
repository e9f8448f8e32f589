"""Sends Bailing's linear attention each row with drafts, and only those, to its verify kernel.

The V2 runner does not give its builder the counts of accepted tokens, without which every draft
stays in the state. Given them, the builder takes any short chunk of a prompt for drafts.
"""

from typing import Any

import torch
from vllm.v1.attention.backends import linear_attn
from vllm.v1.attention.backends.linear_attn import BailingLinearAttentionMetadataBuilder as Builder
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridAttnMetadata

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm import fresh_request_prefill
from infersan.fixes.vllm.compat import v1_dispatch
from infersan.fixes.vllm.support.probing import Blank

FIX = Fix(
    name="linear-drafts",
    defect="Under speculation, Bailing's linear attention keeps rejected drafts or drops short "
    "chunks",
    cost="On such a model, a few operations on host arrays a step",
    after_import=(
        "vllm.v1.worker.gpu_model_runner",
        "vllm.v1.worker.gpu.model_states.mamba_hybrid",
    ),
    cures=(("state.continuity", "drafts and a request's own tokens taken for each other"),),
)
_COUNTS, _DRAFTS = "num_accepted_tokens", "num_decode_draft_tokens_cpu"

_drafts: Any = None  # of each row of the batch that is being built; -1 for a prefill


def present() -> bool:
    return _withholds_counts() or fresh_request_prefill.decodes(Builder, 3, computed=9) > 1


def hooks() -> list[Hook]:
    return [
        Hook(MambaHybridAttnMetadata, "get_extra_attn_kwargs", after=_give_counts),
        Hook(Builder, "build", before=_note_drafts, after=_forget_drafts),
        Hook(linear_attn, "split_decodes_and_prefills", after=_cut_at_chunk),
        v1_dispatch.no_decode_graph(FIX, _has_chunk),
    ]


def _give_counts(given: dict[str, Any], extras: Any, builder: Any, rows: int) -> Any:
    if not isinstance(builder, Builder) or _COUNTS in given or getattr(extras, _COUNTS) is None:
        return None
    interventions.count_once(FIX)
    return given | {name: getattr(extras, name)[:rows] for name in (_COUNTS, _DRAFTS)}


def _note_drafts(_builder: Any, *_: Any, **extras: Any) -> None:
    global _drafts
    _drafts = extras.get(_DRAFTS)  # a capture has none


def _forget_drafts(*_: Any, **__: Any) -> None:
    global _drafts
    _drafts = None


def _cut_at_chunk(counts: Any, batch: Any, *_: Any, **__: Any) -> tuple[int, ...] | None:
    if _drafts is None:
        return None
    return fresh_request_prefill.cut(
        FIX, batch, counts[0], batch.is_prefilling, lambda row, n: n > 1 + max(0, int(_drafts[row]))
    )


def _has_chunk(runner: Any, scheduled: Any) -> bool:
    """The builder refreshes a decode graph's buffers only for a batch with no prefill."""
    length = runner.uniform_decode_query_len
    if length == 1 or not runner.kv_cache_config.has_mamba_layers or (scheduled != length).any():
        return False
    batch = runner.input_batch
    return not all(batch.spec_token_ids[: batch.num_reqs])


def _withholds_counts() -> bool:
    ask = MambaHybridAttnMetadata.get_extra_attn_kwargs
    extras = Blank(**dict.fromkeys((_COUNTS, _DRAFTS), torch.ones(1, device="cpu")))
    return _COUNTS not in ask(extras, object.__new__(Builder), 1)
