"""Flags for a server that speculates: `serve(folder, *standalone())`.

SGLang verifies greedily on a CPU, whatever the temperature.
"""

import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from lab import models
from lab.cache import cached

FAVOURITE = 7
_WEIGHTS = "model.safetensors"


def standalone(branches: int = 1) -> tuple[str, ...]:
    """The drafter is the tiny `llama` with a little noise, so that some of its drafts are right."""

    def build(folder: Path) -> None:
        shutil.copytree(models.tiny("llama"), folder, dirs_exist_ok=True)
        noise, weights = torch.Generator().manual_seed(0), load_file(folder / _WEIGHTS)
        head = weights["lm_head.weight"]
        weights["lm_head.weight"] = head + 0.03 * torch.randn(head.shape, generator=noise)
        save_file({name: each.clone() for name, each in weights.items()}, folder / "new")
        (folder / "new").replace(folder / _WEIGHTS)

    return _flags("STANDALONE", cached("drafter-noisy", [models.tiny("llama")], build), branches)


def stubborn() -> tuple[str, ...]:
    """It drafts `FAVOURITE` nearly always, so a request's bias for that token sets how many
    drafts any target accepts."""

    def build(folder: Path) -> None:
        shutil.copytree(models.tiny("llama"), folder, dirs_exist_ok=True)
        weights = {name: each.clone() for name, each in load_file(folder / _WEIGHTS).items()}
        weights["model.embed_tokens.weight"][:, 0] = 1000
        weights["model.norm.weight"][0] = 1
        weights["lm_head.weight"][FAVOURITE, 0] = 1000
        save_file(weights, folder / "new")
        (folder / "new").replace(folder / _WEIGHTS)

    return _flags("STANDALONE", cached("drafter-stubborn", [models.tiny("llama")], build), 1)


def eagle(branches: int = 1) -> tuple[str, ...]:
    """A random head, which is seldom right. With it, SGLang keys its cache by pairs of tokens."""

    def build(folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(models.tiny("llama"), num_hidden_layers=1)
        config.architectures = ["LlamaForCausalLMEagle"]
        config.save_pretrained(folder)
        weights = {
            name.removeprefix("model."): each
            for name, each in load_file(Path(models.tiny("llama"), _WEIGHTS)).items()
            if "layers.0" in name and "input_layernorm" not in name
        }
        size = config.hidden_size
        weights |= {"fc.weight": torch.eye(size, 2 * size), "fc.bias": torch.zeros(size)}
        save_file(weights, folder / _WEIGHTS)

    return _flags("EAGLE", cached("drafter-eagle", [models.tiny("llama")], build), branches)


def _flags(algorithm: str, folder: Path, branches: int) -> tuple[str, ...]:
    return (
        f"--speculative-algorithm={algorithm}",
        f"--speculative-draft-model-path={folder}",
        "--speculative-num-steps=3",
        f"--speculative-eagle-topk={branches}",
        f"--speculative-num-draft-tokens={4 if branches == 1 else 6}",
    )
