"""Masks each sparse top-k index that lies past its own token, and clamps padding rows' lengths.

The mask runs inside the indexer's opaque operator and reads lengths on the device, from the
buffers that vLLM refreshes for its graphs. So nothing traced changes, and no value is frozen.
"""

import functools
import inspect
import re
import sys
import warnings
from typing import Any
from unittest import mock

import torch
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.attention.backends.mla import sparse_utils

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook, with_stand_in
from infersan.fixes.vllm.support.probing import Blank

FIX = Fix(
    name="sparse-indices",
    defect="Nothing stops a sparse top-k index past its token's position from reading rejected KV",
    cost="On a model with a sparse indexer, two small launches for each indexer layer and one a "
    "step; three more for each chunk of a prefill",
    after_import=("vllm.model_executor.layers.sparse_attn_indexer",),
    cures=(("device.indices", "an index past its token's position"),),
)
_BUILDER = "vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadataBuilder"
_OPERATOR = "sparse_attn_indexer"
_PARAMETERS = list(inspect.signature(sparse_attn_indexer.sparse_attn_indexer).parameters)

_libraries: list[Any] = []  # a registration ends with its library
_tensor = functools.partial(torch.tensor, dtype=torch.int32, device="cpu")


class _Indexer:
    """Stands in for the operator, whose kernels need a GPU, and for its builder."""

    @staticmethod
    def sparse_attn_indexer(*_: Any) -> None:
        """Leaves the indices as they are."""

    @staticmethod
    def _prepare_decode_tensors() -> tuple[torch.Tensor]:
        return (_tensor([[2], [-1]]),)  # a token that may see two entries, and a row of padding


def present() -> bool:
    """Whether a rejected token's index reaches the kernel that turns indices into slots, and that
    kernel is told nothing by which to know it."""
    convert = sparse_utils.triton_convert_req_index_to_global_index
    if re.search(r"seq_len|position|causal|bound", " ".join(inspect.signature(convert).parameters)):
        return False
    indices = _tensor([[0, 1, 2] + [-1] * 125] * 3)
    (lengths,) = _Indexer._prepare_decode_tensors()
    chunk = Blank(token_start=2, cu_seqlen_ks=_tensor([5]), cu_seqlen_ke=_tensor([6]))
    metadata = Blank(
        decode=Blank(seq_lens=lengths), num_decode_tokens=2, prefill=Blank(chunks=[chunk])
    )
    call = {"k_cache_prefix": "layer", "topk_indices_buffer": indices, "topk_tokens": 128}
    with override_forward_context(Blank(attn_metadata={"layer": metadata})):
        _Indexer.sparse_attn_indexer(*(call.get(name, 0) for name in _PARAMETERS))
    with mock.patch.object(sparse_utils, "_CONVERT_REQ_INDEX_TO_GLOBAL_INDEX_KERNEL") as kernel:
        convert(_tensor([0] * 3), _tensor([[1]]), indices, NUM_TOPK_TOKENS=128)
    seen = kernel.call_args.args[2][:, :3].tolist()
    return bool(seen != [[0, 1, -1], [-1, -1, -1], [0, -1, -1]] or lengths.min() < 0)


def hooks() -> list[Hook]:
    return with_stand_in(
        _Indexer,
        Hook(sparse_attn_indexer, _OPERATOR, after=_mask, then=_reach_callers),
        Hook(_BUILDER, "_prepare_decode_tensors", after=_clamp),
    )


def _reach_callers(module: Any) -> None:
    """The operator, and the models that call the function directly, hold the unhooked one."""
    hooked = getattr(module, _OPERATOR)
    # A breakable graph reruns the indexer with each step's metadata, and must rerun the mask too.
    whole = module.eager_break_during_capture(hooked)
    setattr(module, _OPERATOR, whole)
    for name, other in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(other).get(_OPERATOR) is hooked.__wrapped__:
            setattr(other, _OPERATOR, whole)
    _libraries.append(torch.library.Library("vllm", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        key = module.current_platform.dispatch_key
        _libraries[-1].impl(_OPERATOR, whole, key, allow_override=True)


def _clamp(tensors: Any, *_: Any, **__: Any) -> None:
    # Top-k kernels read a length as unsigned, and wait for ever on a negative one.
    tensors[0].clamp_(min=0)


def _mask(_result: Any, *args: Any, **kwargs: Any) -> None:
    call = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
    layers = get_forward_context().attn_metadata
    # A profile run has no metadata, and prefill context parallelism deals the rows out.
    if not isinstance(layers, dict) or call["use_pcp"]:
        return
    interventions.count_once(FIX)  # only the device knows whether an index was masked
    metadata = layers[_resolve_layer_name(call["k_cache_prefix"])]
    indices = call["topk_indices_buffer"][:, : call["topk_tokens"]]
    if metadata.decode is not None and metadata.num_decode_tokens:
        _bound(indices, _decode_lengths(metadata.decode, metadata.num_decode_tokens))
    prefill = metadata.prefill
    # Where a prefill is sharded, its lengths are a rank's own and its indices are global.
    sharded = call.get("dcp_world_size", 1) > 1 or getattr(prefill, "shardq_split", None)
    for chunk in prefill.chunks if prefill is not None and not sharded else ():
        _bound(indices[chunk.token_start :], chunk.cu_seqlen_ke - chunk.cu_seqlen_ks)


def _decode_lengths(decode: Any, tokens: int) -> torch.Tensor:
    """How many entries each token may see. The sequence's length would admit later drafts."""
    lengths: torch.Tensor = decode.seq_lens
    if decode.global_seq_lens is not None:
        lengths = decode.global_seq_lens
    counts = decode.decode_lens
    if lengths.numel() == tokens and not decode.requires_padding:
        return lengths.reshape(-1)
    # The lengths are padded to the longest request, and the rows are not.
    lengths = lengths.reshape(len(counts), -1)
    rows, ends = torch.arange(tokens, device=counts.device), counts.cumsum(0)
    request = torch.searchsorted(ends, rows, right=True).clamp_(max=len(counts) - 1)
    offset = (rows - (ends - counts)[request]).clamp_(max=lengths.shape[1] - 1)
    return lengths[request, offset]


def _bound(indices: torch.Tensor, lengths: torch.Tensor) -> None:
    rows = indices[: len(lengths)]
    rows.masked_fill_(rows >= lengths[:, None], -1)
