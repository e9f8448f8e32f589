"""Random LoRA adapters for the tiny models, and their oracle: the weights merged into the model."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from lab.models import oracle

RANK = 8
_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
_WEIGHTS = "adapter_model.safetensors"


def write(model: str, folder: Path, seed: int) -> str:
    """Writes the adapter numbered `seed` to `folder`, over any that is there, as PEFT would."""
    tensors = {}
    for module, (a, b) in _factors(model, seed).items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b
    folder.mkdir(parents=True, exist_ok=True)
    # Renamed into place: an engine may still have the old file mapped.
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / _WEIGHTS)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": _TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def greedy(model: str, seed: int, prompt: Sequence[int], n: int) -> list[int]:
    """Returns what `oracle.greedy` gives once the adapter numbered `seed` is merged in."""
    with tempfile.TemporaryDirectory() as folder:
        return oracle.greedy(merge(model, Path(folder), seed), prompt, n)


def merge(model: str, folder: Path, seed: int) -> str:
    """Writes the model to `folder`, with the adapter numbered `seed` merged in."""
    transformers.utils.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for module, (a, b) in _factors(model, seed).items():
        network.get_submodule(module).weight.data += b @ a
    network.save_pretrained(folder)
    return str(folder)


def _factors(model: str, seed: int) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    random = torch.Generator().manual_seed(seed)
    return {
        name.removesuffix(".weight"): (
            0.2 * torch.randn(RANK, weight.shape[1], generator=random),
            0.2 * torch.randn(weight.shape[0], RANK, generator=random),
        )
        for name, weight in sorted(load_file(Path(model, "model.safetensors")).items())
        if name.split(".")[-2] in _TARGETS
    }
