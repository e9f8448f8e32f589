"""vLLM's real sparse indexer operator, with a top-k kernel that forgets a rollback."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm.forward_context import override_forward_context

from infersan.fixes.vllm.support.probing import Blank

TOPK, BLOCK = 128, 64
CHOSEN = torch.tensor([*range(6), *[-1] * (TOPK - 6)], dtype=torch.int32)


class Step:
    """A verify step. `lengths` says how many entries each token of each request may see."""

    def __init__(
        self, lengths: list[list[int]], counts: list[int] | None = None, device: str = "cpu"
    ) -> None:
        from vllm.model_executor.layers import sparse_attn_indexer
        from vllm.v1.attention.backends.mla import indexer

        self._module, self._chosen = sparse_attn_indexer, CHOSEN.to(device)
        ragged, counts = counts is not None, counts or [len(row) for row in lengths]
        self.tokens = sum(counts)

        def tensor(values: Any) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.lengths, self.buffer = tensor(lengths), tensor([[-1] * TOPK] * 8)
        self._logits = torch.zeros(self.tokens, BLOCK, device=device)
        decode = indexer.DeepSeekV32IndexerDecodeMetadata(
            tensor([[1]] * len(counts)), self.lengths, tensor(counts), ragged, tensor([0])
        )
        self.metadata = indexer.DeepseekV32IndexerMetadata(
            seq_lens=self.lengths[:, -1],
            max_seq_len=BLOCK,
            slot_mapping=tensor([0] * self.tokens),
            num_decodes=len(counts),
            num_decode_tokens=self.tokens,
            num_prefills=0,
            num_prefill_tokens=0,
            decode=decode,
        )
        rows, layer = torch.zeros(self.tokens, 1, device=device), self._module._encode_layer_name
        given = {
            "hidden_states": rows,
            "k_cache_prefix": layer("indexer"),
            "kv_cache": torch.zeros(2, BLOCK, 132, dtype=torch.uint8, device=device),
            "q_quant": torch.zeros(self.tokens, 1, 128, device=device),
            "q_scale": None,
            "k": None,
            "weights": rows,
            "quant_block_size": 128,
            "scale_fmt": "ue8m0",
            "topk_tokens": TOPK,
            "head_dim": 128,
            "max_model_len": BLOCK,
            "total_seq_lens": BLOCK,
            "topk_indices_buffer": self.buffer,
            "skip_k_cache_insert": True,
            "use_pcp": False,
            "pcp_shard_decode_requests": False,
            "dense_mha_metadata_layer_name": layer(""),
        }
        names = inspect.signature(self._module.sparse_attn_indexer).parameters
        self.arguments = {name: value for name, value in given.items() if name in names}

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        topk = mock.Mock(side_effect=lambda *call: call[3].copy_(self._chosen))
        kernels = {
            "fp8_fp4_paged_mqa_logits": lambda *_, **__: self._logits,
            "get_indexer_topk": lambda _: topk,
        }
        with (
            mock.patch.multiple(self._module, **kernels),
            override_forward_context(Blank(attn_metadata={"indexer": self.metadata})),
        ):
            yield

    def run(self, direct: bool = False) -> torch.Tensor:
        """The indices that attention would get, from the operator or from the plain function."""
        owner = self._module if direct else torch.ops.vllm
        with self.context():
            owner.sparse_attn_indexer(**self.arguments)
        return self.buffer[: self.tokens]


def slots(indices: torch.Tensor) -> list[list[int]]:
    """What vLLM's own kernel makes of the indices, for requests that hold block 1."""
    from vllm.v1.attention.backends.mla import sparse_utils

    found = sparse_utils.triton_convert_req_index_to_global_index(
        indices.new_zeros(len(indices)), indices.new_ones(1, 1), indices, NUM_TOPK_TOKENS=TOPK
    )
    return [[slot for slot in row if slot >= 0] for row in found.tolist()]
