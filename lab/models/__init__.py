"""Tiny random models, saved by transformers so that it can serve as their oracle."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lab.cache import cached
from lab.engines.versions import VLLM
from lab.models import gated

VOCABULARY = 256
MAX_POSITIONS = 1024
WINDOW = 48

# Tied or narrowly initialised weights repeat one token whatever the cache holds, which would
# hide corruption.
_COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_POSITIONS,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 0,
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    "sliding": {"model_type": "mistral", "sliding_window": WINDOW},
    "mixed": {
        "model_type": "ministral",
        "head_dim": 32,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "moe": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "hybrid": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "rope",
        "attention_multiplier": 32**-0.5,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
        "mamba_n_groups": 1,
        "mamba_expand": 1,
        "mamba_chunk_size": 32,
    },
    "mamba2": {
        "model_type": "mamba2",
        "intermediate_size": 128,
        "num_heads": 4,
        "head_dim": 32,
        "state_size": 8,
        "n_groups": 1,
        "expand": 1,
        "chunk_size": 32,
    },
    "shortconv": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "tie_word_embeddings": True,  # vLLM ties them for this model, whatever the config says
        "block_dim": 128,
        "conv_dim": 128,
        "block_auto_adjust_ff_dim": False,
    },
    **gated.CONFIGS,
}
if VLLM <= (0, 34):  # later releases have no Mamba1 layer
    _CONFIGS["mamba1"] = {"model_type": "mamba", "state_size": 8}
KINDS = tuple(_CONFIGS)


def tiny(kind: str) -> str:
    """Returns the folder of a two-layer model of one of `KINDS`."""
    if kind not in _CONFIGS:
        raise ValueError(f"unknown kind of model {kind!r}; choose from {', '.join(KINDS)}")

    def build(folder: Path) -> None:
        transformers.utils.logging.disable_progress_bar()
        config = transformers.AutoConfig.for_model(**_COMMON | _CONFIGS[kind])
        with torch.random.fork_rng():
            torch.manual_seed(0)
            network = transformers.AutoModelForCausalLM.from_config(config)
        gated.lengthen_memory(network)
        network.save_pretrained(folder)
        _tokenizer().save_pretrained(folder)

    sources = [Path(file).read_text() for file in (__file__, gated.__file__)]
    inputs = *sources, transformers.__version__, torch.__version__
    return str(cached(f"model-{kind}", inputs, build))


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Token n is the character U+00nn: texts differ exactly where their tokens do."""
    tokenizer = Tokenizer(models.WordLevel({chr(n): n for n in range(VOCABULARY)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=chr(0),
        clean_up_tokenization_spaces=False,
        chat_template="{% for message in messages %}{{ message.content }}\n{% endfor %}",
    )
