"""Runs a request with no computed tokens as a prefill, however few tokens it was given.

Decode kernels read the recurrent slot as they find it, which is as its last holder left it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import linear_attn, mamba_attn, utils

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat import fresh_rows, v1_dispatch
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import Blank

FIX = Fix(
    name="fresh-request-prefill",
    defect="A request with no computed tokens runs as a decode, from its slot's last recurrent "
    "state",
    cost="A few operations on host arrays a step; a step with a new request on a recurrent model "
    "takes no decode-only graph",
    cures=(
        ("state.continuity", "a new request that is run as a decode"),
        ("state.continuity", "a new request that is run to verify drafts"),
    ),
)
# Attention's builders share this function, so it is hooked where each recurrent one imported it.
_SPLIT = "split_decodes_and_prefills"
_GDN = "vllm.v1.attention.backends.gdn_attn"  # importing it initialises CUDA on 0.35
_FAMILIES = {
    mamba_attn.__name__: "BaseMambaAttentionMetadataBuilder",
    linear_attn.__name__: "LinearAttentionMetadataBuilder",
    _GDN: "GDNAttentionMetadataBuilder",
}
_V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_DRAFTS = 3

# Mamba's builder edits `is_prefilling` before it splits the batch; this is the runner's.
_mamba_prefilling: Any = None


def present() -> bool:
    return bool(misclassifying())


def misclassifying() -> list[str]:
    """The builders that take a fresh row for a decode."""
    mamba = mamba_attn.BaseMambaAttentionMetadataBuilder
    bailing = linear_attn.BailingLinearAttentionMetadataBuilder
    probes = {
        "Mamba": (mamba, 0),
        "Mamba with drafts": (mamba, _DRAFTS),
        "linear": (linear_attn.LinearAttentionMetadataBuilder, 0),
        "Bailing": (bailing, 0),
        "Bailing with drafts": (bailing, _DRAFTS),
    }
    if gdn := sys.modules.get(_GDN):
        probes["GDN"] = gdn.GDNAttentionMetadataBuilder, 0
    return [name for name, probe in probes.items() if decodes(*probe) > 1]


def decodes(cls: Any, drafts: int, computed: int = 0) -> int:
    """How many decodes a builder sees in one decode followed by a prefill that is as short."""
    builder = probing.blank(cls, vllm_config=Blank(cache_config=Blank(mamba_cache_mode="none")))
    builder.reorder_batch_threshold, builder.use_spec_decode = 1 + drafts, drafts > 0
    module, length = sys.modules[cls.__module__], max(drafts, 1)
    tensor = partial(torch.tensor, dtype=torch.int32, device="cpu")
    starts, lengths = tensor([0, 1, 1 + length]), tensor([9, computed + length])
    batch = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        is_prefilling=tensor([0, 1]).bool(),
        num_reqs=2,
        num_actual_tokens=1 + length,
        max_query_len=length,
        max_seq_len=int(lengths.max()),
        block_table_tensor=tensor([[1], [2]]),
        slot_mapping=tensor([0] * (1 + length)),
    )
    told = {"num_accepted_tokens": tensor([1, 1]), "num_decode_draft_tokens_cpu": tensor([0, -1])}
    split = getattr(module, _SPLIT)

    def stop(*args: Any, **kwargs: Any) -> None:
        raise probing.Answered(split(*args, **kwargs)[0])

    with mock.patch.object(module, _SPLIT, stop):
        build = partial(builder.build, 0, batch, **(told if drafts else {}))
        return int(probing.answer_of(lambda: build().num_decodes))


def hooks() -> list[Hook]:
    mamba = mamba_attn.BaseMambaAttentionMetadataBuilder
    return [
        Hook(mamba, "_compute_common_metadata", before=_note_prefilling),
        Hook(mamba_attn, _SPLIT, after=_split_for_mamba),
        Hook(linear_attn, _SPLIT, after=_split),
        Hook(_GDN, _SPLIT, after=_split),
        *(
            Hook(f"{module}:{builder}", "__init__", before=partial(_reach_subclasses, module))
            for module, builder in _FAMILIES.items()
        ),
        Hook(_V2, "gather_batch_req_state", after=_order_and_dispatch_v2),
        *fresh_rows.hooks(FIX),
    ]


def _reach_subclasses(family: str, builder: Any, *_: Any, **__: Any) -> None:
    """A model's own builder, such as Kimi's for KDA, imports the function for itself."""
    home, unhooked = sys.modules[family], getattr(utils, _SPLIT)
    base = getattr(home, _FAMILIES[family])
    for cls in type(builder).__mro__:
        module = sys.modules.get(cls.__module__)
        if issubclass(cls, base) and getattr(module, _SPLIT, None) is unhooked:
            setattr(module, _SPLIT, getattr(home, _SPLIT))


def _note_prefilling(_builder: Any, common_attn_metadata: Any, *_: Any, **__: Any) -> None:
    global _mamba_prefilling
    _mamba_prefilling = common_attn_metadata.is_prefilling


def _split_for_mamba(counts: Any, common_attn_metadata: Any, *_: Any, **__: Any) -> Any:
    return _cut_at_fresh_row(common_attn_metadata, counts[0], _mamba_prefilling)


def _split(counts: Any, common_attn_metadata: Any, *_: Any, **__: Any) -> Any:
    return _cut_at_fresh_row(common_attn_metadata, counts[0], common_attn_metadata.is_prefilling)


def _cut_at_fresh_row(batch: Any, rows: int, prefilling: Any) -> tuple[int, ...] | None:
    lengths = batch.seq_lens_cpu_upper_bound
    return cut(FIX, batch, rows, prefilling, lambda row, tokens: 0 < int(lengths[row]) <= tokens)


def cut(
    fix: Fix, batch: Any, rows: int, prefilling: Any, is_prefill: Callable[[int, int], bool]
) -> tuple[int, ...] | None:
    """The rows and tokens of decodes and prefills, if a prefill was among the first `rows`."""
    # Capture and dummy rows have no context either, but are not prefilling.
    if prefilling is None or v1_dispatch.is_dummy():
        return None
    for row in prefilling.numpy()[:rows].nonzero()[0].tolist():
        start, end = batch.query_start_loc_cpu[row : row + 2].tolist()
        if is_prefill(row, end - start):
            interventions.count(fix)
            return row, batch.num_reqs - row, start, batch.num_actual_tokens - start
    return None


def _order_and_dispatch_v2(result: Any, runner: Any, output: Any, *_: Any, **__: Any) -> Any:
    v1_dispatch.forget()
    batch, uniform_length = result
    if batch is None or not batch.has_prefill or not runner.kv_cache_config.has_mamba_layers:
        return None
    fresh = batch.is_prefilling_np & (batch.num_computed_prefill_tokens_np == 0)
    # The last token of a prompt runs as a decode once there is state to start from.
    extend = batch.is_prefilling_np & (batch.num_scheduled_tokens > 1)
    ranks = np.where(fresh, 2, extend)
    if drafts := output.scheduled_spec_decode_tokens:
        # vLLM counts on rows with drafts leading the batch.
        ranks[[bool(drafts.get(request)) for request in batch.req_ids]] = 0
    if (np.diff(ranks) < 0).any():
        order = np.argsort(ranks, kind="stable")
        rows = {
            name: values[order]
            for name, values in batch._asdict().items()
            if isinstance(values, np.ndarray)
        }
        batch = batch._replace(req_ids=[batch.req_ids[row] for row in order], **rows)
        interventions.count(FIX)
    if uniform_length is None or not fresh.any():
        return batch, uniform_length
    interventions.count(FIX, when=lambda: v1_dispatch.has_decode_graphs(runner))
    return batch, None
