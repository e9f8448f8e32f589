"""Small random models that have the widths which a GPU's fast kernels demand."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from lab import models
from lab.cache import cached
from lab.models import checkpoints

_WIDTHS = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.04}
_MLA = checkpoints.MLA | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "moe_intermediate_size": 256,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}


def llama() -> str:
    return _cached("llama", lambda folder: checkpoints.write(folder, "llama", **_WIDTHS))


def experts() -> str:
    settings = _WIDTHS | {"num_local_experts": 4, "num_experts_per_tok": 2}
    return _cached("experts", lambda folder: checkpoints.write(folder, "mixtral", **settings))


def mla() -> str:
    """A DeepSeek-V3, whose layer for multi-token prediction is a copy of its last."""

    def write(folder: Path) -> Path:
        source = checkpoints.write(folder / "source", "deepseek_v3", **_WIDTHS | _MLA)
        own = load_file(source / "model.safetensors")
        last, extra = "model.layers.1.", "model.layers.2."
        added = {name.removeprefix(last): own[name] for name in own if name.startswith(last)}
        for norm in "enorm", "hnorm", "shared_head.norm":
            added[f"{norm}.weight"] = own["model.norm.weight"]
        added["eh_proj.weight"] = _sum_of_halves()
        added["embed_tokens.weight"] = own["model.embed_tokens.weight"]
        added["shared_head.head.weight"] = own["lm_head.weight"]
        tensors = {extra + name: tensor.clone() for name, tensor in added.items()}
        return checkpoints.rewrite(source, folder / "whole", tensors, num_nextn_predict_layers=1)

    return _cached("mla", write)


def eagle() -> str:
    """A drafter for `llama`, which is that model's first layer."""

    def write(folder: Path) -> Path:
        own, first = load_file(Path(llama(), "model.safetensors")), "model.layers.0."
        tensors: dict[str, torch.Tensor | None] = dict.fromkeys(own)
        tensors |= {name.removeprefix("model."): own[name] for name in own if first in name}
        tensors |= {"fc.weight": _sum_of_halves(), "layers.0.input_layernorm.weight": None}
        return checkpoints.rewrite(Path(llama()), folder / "head", tensors, num_hidden_layers=1)

    return _cached("eagle", write)


def compressed(preset: str, layout: str) -> str:
    return _cached(preset, lambda to: checkpoints.compressed(Path(llama()), to, preset, layout)[0])


def fp8_blocks() -> str:
    return _cached("fp8", lambda folder: checkpoints.fp8_blocks(Path(llama()), folder, 128)[0])


def _sum_of_halves() -> torch.Tensor:
    return torch.eye(_WIDTHS["hidden_size"]).repeat(1, 2)


def _cached(name: str, write: Callable[[Path], Path]) -> str:
    tokenizer = Path(models.tiny("llama"))

    def build(folder: Path) -> None:
        written = write(folder / "work")
        for file in *written.glob("*.*"), *tokenizer.glob("tokenizer*"), *tokenizer.glob("chat*"):
            shutil.copy(file, folder)
        shutil.rmtree(folder / "work")

    inputs = str(tokenizer), *(Path(file).read_text() for file in (__file__, checkpoints.__file__))
    return str(cached(f"wide-{name}", inputs, build))
