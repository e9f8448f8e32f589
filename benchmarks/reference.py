"""The reference runner's time and peak memory, beside what `cost` predicts.

    scripts/engine vllm-0.36 python -m benchmarks.reference [--passages 64,64] [--model FOLDER]

Without --model it writes a random checkpoint to a temporary folder, 16 GB for Llama 3's 8B, and
deletes it afterwards. That is then in the page cache, so a slow disk would add to the time.
"""

import argparse
import json
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from infersan.reference.checkpoint import cost
from infersan.reference.settings import Choices, Passage

SCORED = 64  # tokens, at the end of each passage
_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_TINY = {"hidden_size": 1024, "intermediate_size": 128, "num_hidden_layers": 1}
SHAPES: dict[str, dict[str, Any]] = {
    "8b": _8B | {"model_type": "llama"},
    "tiny": _8B | _TINY | {"model_type": "llama"},
    "sliding": {"model_type": "gemma3_text"},
    "experts": {"model_type": "qwen3_moe"},
    "mamba2": {"model_type": "mamba2"},
    "gdn": {"model_type": "qwen3_next", "num_experts": 64},
}


def write(folder: Path, shape: str, layers: int | None) -> None:
    """A file for each tensor, so that writing needs little memory too."""
    import torch
    import transformers
    from safetensors.torch import save_file

    settings = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, config.max_position_embeddings = [type(network).__name__], 8192
    config.save_pretrained(folder)
    noise, files = (0.02 * torch.randn(1_000_003)).bfloat16(), {}
    for name, empty in network.named_parameters():
        values = noise.repeat(empty.numel() // len(noise) + 1)[: empty.numel()].view(empty.shape)
        files[name] = f"{name}.safetensors"
        save_file({name: values + 1 if "norm" in name else values}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def measure(folder: Path, lengths: list[int], choices: Choices, device: str) -> tuple[float, int]:
    """Returns the seconds that `score` took, and this process's peak resident bytes."""
    from infersan.reference.runner import score

    rng = random.Random(0)
    passages = [Passage(rng.choices(range(256), k=n), max(0, n - 1 - SCORED)) for n in lengths]
    started = time.perf_counter()
    score(folder, passages, choices, device=device, reduce=lambda x: x[:, :4].cpu().numpy().copy())
    # getrusage would include the parent's peak.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - started, 1024 * int(peak[1])


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--layers", type=int, help="fewer take less time, and as much memory")
    parser.add_argument("--passages", nargs="+", default=["64,64"], help="lengths, for each call")
    parser.add_argument("--quantization", default="")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.model or Path(temporary)
        if not options.model:
            apart(write, folder, options.shape, options.layers)
        for call in options.passages:
            lengths = [int(length) for length in call.split(",")]
            choices = Choices(quantization=options.quantization)
            seconds, peak = apart(measure, folder, lengths, choices, options.device)
            bound = cost(folder, sum(lengths))
            print(
                f"{len(lengths)} passages, {sum(lengths)} tokens: {seconds:.1f} s, "
                f"{bound.flops / seconds / 1e9:.0f} GFLOP/s, peak {peak / 1e9:.2f} GB "
                f"of at most {bound.peak_bytes / 1e9:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
