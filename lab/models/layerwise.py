"""A model whose layers keep index keys beside their main cache, and read them before attending.

The attention and the index cache are vLLM's real classes. The indexer stands in for vLLM's, whose
kernels need DeepGEMM: like it, it is a custom operator that is handed the buffer and does not wait.
It serves one request at a time.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from vllm import ModelRegistry
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder

OPERATOR = "vllm::lab_indexer"
_LAYERS, _HEADS, _HEAD = 3, 2, 32


def options(width: int = 64, gated: bool = False, shares: bool = False) -> dict[str, Any]:
    """For `driver.start`, on the folder of the tiny Llama.

    `gated`: the indexer waits. `shares`: the last layer attends to the first one's cache.
    """
    ModelRegistry.register_model("IndexedForCausalLM", IndexedForCausalLM)
    overrides = {
        "architectures": ["IndexedForCausalLM"],
        "num_hidden_layers": _LAYERS,
        "max_position_embeddings": 1 << 15,
        "index_width": width,
        "index_gated": gated,
        "last_layer_shares": shares,
    }
    return {"hf_overrides": overrides, "max_num_seqs": 1}


def lab_indexer(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cache: Tensor,
    out: Tensor,
    name: str,
    gated: bool,
) -> None:
    metadata = get_forward_context().attn_metadata
    out.zero_()
    if not metadata:
        return
    if gated and has_kv_transfer_group() and get_kv_transfer_group().has_connector_metadata():
        get_kv_transfer_group().wait_for_layer_load(name)
    step, size = metadata[name], cache.shape[1]
    tokens = step.num_actual_tokens
    slots = step.slot_mapping[:tokens].clamp(min=0)  # padding goes to the null block
    cache[slots // size, slots % size] = key[:tokens]
    table = step.block_table_tensor[0, : -(-step.max_seq_len // size)].long()
    keys = cache[table].flatten(0, 1)
    ahead = torch.arange(len(keys), device=keys.device) > positions[:tokens, None]
    scores = (query[:tokens] @ keys.T * (4 * keys.shape[1] ** -0.5)).masked_fill(ahead, -1e9)
    out[:tokens] = scores.softmax(-1) @ keys


direct_register_custom_op("lab_indexer", lab_indexer, ["out"], lambda *_: None)


class IndexBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *_: Any, **__: Any) -> Any:
        return common_attn_metadata


class IndexBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "LAB_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[IndexBuilder]:
        return IndexBuilder


class IndexKeys(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[IndexBackend]:
        return IndexBackend


class Block(nn.Module):
    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        model = config.model_config.hf_config
        hidden, width, self.gated = model.hidden_size, model.index_width, model.index_gated
        self.qkv = nn.Linear(hidden, 3 * _HEADS * _HEAD, bias=False)
        self.out = nn.Linear(_HEADS * _HEAD, hidden, bias=False)
        self.index_in = nn.Linear(hidden, 2 * width, bias=False)
        self.index_out = nn.Linear(width, hidden, bias=False)
        shares = model.last_layer_shares and f".{_LAYERS - 1}." in prefix
        self.attn = Attention(
            _HEADS,
            _HEAD,
            0.5,
            cache_config=config.cache_config,
            prefix=f"{prefix}.attn",
            kv_sharing_target_layer_name="model.layers.0.self_attn.attn" if shares else None,
        )
        name = f"{prefix}.indexer.k_cache"
        self.keys = IndexKeys(width, config.model_config.dtype, name, config.cache_config)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        query, key = self.index_in(rms_norm(x, x.shape[-1:])).chunk(2, -1)
        found = query.new_empty(query.shape)
        keys = self.keys
        torch.ops.vllm.lab_indexer(
            query, key, positions, keys.kv_cache, found, keys.prefix, self.gated
        )
        x = x + self.index_out(found)
        qkv = self.qkv(rms_norm(x, x.shape[-1:])).chunk(3, -1)
        return x + self.out(self.attn(*(part.contiguous() for part in qkv)))


@support_torch_compile
class IndexedForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        model = vllm_config.model_config.hf_config
        self.embed = nn.Embedding(model.vocab_size, model.hidden_size)
        self.layers = nn.ModuleList(
            Block(vllm_config, f"model.layers.{n}.self_attn")
            for n in range(model.num_hidden_layers)
        )
        self.head = nn.Linear(model.hidden_size, model.vocab_size, bias=False)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x, positions)
        return x

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states)

    def load_weights(self, _: Iterable[tuple[str, Tensor]]) -> set[str]:
        """The folder's weights are another model's; these come from a seed."""
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            values = torch.randn(weight.shape, generator=generator, device="cpu")
            weight.data.copy_(values * weight.shape[-1] ** -0.5)
        return {name for name, _ in self.named_parameters()}
