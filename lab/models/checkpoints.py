"""Tiny random checkpoints of any architecture and quantization, for the reference runner."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from safetensors.torch import load_file, save_file

from lab.models import _COMMON

MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}


def write(folder: Path, model_type: str, shard: str = "1GB", **settings: Any) -> Path:
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(config)
        # Norms and biases start as constants, which would hide one that was not read.
        for tensor in network.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
    network.save_pretrained(folder, max_shard_size=shard)
    return folder


def rewrite(source: Path, folder: Path, tensors: dict[str, Any], **settings: Any) -> Path:
    """Copies a checkpoint with other tensors and settings. A tensor of None is left out."""
    folder.mkdir(parents=True)
    merged = load_file(source / "model.safetensors") | tensors
    kept = {name: tensor.contiguous() for name, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def logprobs(
    folder: Path | str, tokens: Sequence[int], start: int, **options: Any
) -> numpy.ndarray:
    """What plain `from_pretrained` gives, in float32 unless told otherwise."""
    transformers.utils.logging.disable_progress_bar()
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logits = network(ids[None], use_cache=False).logits[0, start:-1].float()
    return logits.log_softmax(1).gather(1, ids[start + 1 :, None])[:, 0].numpy()


def fp8_blocks(source: Path, folder: Path, block: int) -> tuple[Path, Path]:
    """Quantizes as DeepSeek does. Returns that, and a plain checkpoint of the same values."""
    stored, plain = {}, {}
    for name, weight in _matrices(source).items():
        steps, plain[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn), weight.clone()
        scales = torch.empty([-(-size // block) for size in weight.shape])
        for row, column in numpy.ndindex(*scales.shape):
            at = slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)
            scales[row, column] = scale = weight[at].abs().max() / 448
            steps[at] = (weight[at] / scale).to(steps.dtype)
            plain[name][at] = steps[at].float() * scale
        stored |= {name: steps, f"{name}_scale_inv": scales}
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
    }
    return _pair(source, folder, stored, plain, config)


def compressed(source: Path, folder: Path, preset: str, layout: str) -> tuple[Path, Path]:
    """Like `fp8_blocks`, but compressed-tensors quantizes, by one of its presets."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args, stored, plain = scheme.weights, {}, {}
    for name, weight in _matrices(source).items():
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        low, high = groups.amin(2), groups.amax(2)
        if args.strategy == "tensor":
            low, high = low.min(), high.max()
        overall = 6 * 448 / weight.abs().max()[None] if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(low, high, args, overall)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        if overall is not None:
            state["weight_global_scale"] = overall
        if scheme.input_activations and not scheme.input_activations.dynamic:
            state["input_scale"] = torch.tensor([0.05])
        with torch.compiler.set_stance("force_eager"):
            plain[name] = fake_quantize(weight, scale, zero, args, global_scale=overall)
            state = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        stored[name] = None
        stored |= {name.removesuffix("weight") + key: value for key, value in state.items()}
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return _pair(source, folder, stored, plain, config | {"ignore": ["lm_head", "re:.*gate$"]})


def _matrices(source: Path) -> dict[str, torch.Tensor]:
    return {
        name: tensor
        for name, tensor in load_file(source / "model.safetensors").items()
        if ".layers." in name and tensor.ndim == 2 and not name.endswith(".gate.weight")
    }


def _pair(source: Path, folder: Path, stored: dict, plain: dict, config: dict) -> tuple[Path, Path]:
    quantized = rewrite(source, folder / "quantized", stored, quantization_config=config)
    return quantized, rewrite(source, folder / "plain", plain)
