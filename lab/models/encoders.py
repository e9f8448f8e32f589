"""Tiny random models with an encoder: a LLaVA, with images for it, and a BERT."""

import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from lab import models
from lab.cache import cached

IMAGE_TOKEN = 255
IMAGE_POSITIONS = 49  # so an image always crosses the end of a block of 32
_SIDE, _PATCH = 28, 4
_SMALL: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}


def llava() -> str:
    """The folder of `models.tiny("llama")`'s shape behind a CLIP tower."""
    # vLLM's LLaVA imports these for another tower. One needs torchvision, and for vLLM 0.30 the
    # other needs an older transformers.
    for unused in ("image_processing_pixtral", "modeling_pixtral"):
        sys.modules.setdefault(f"transformers.models.pixtral.{unused}", mock.Mock())

    def build(folder: Path, text: str) -> None:
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(
                **_SMALL, image_size=_SIDE, patch_size=_PATCH, hidden_act="gelu"
            ),
            text_config=transformers.AutoConfig.from_pretrained(text),
            image_token_index=IMAGE_TOKEN,
            image_seq_length=IMAGE_POSITIONS,
            tie_word_embeddings=False,
        )
        transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
        # vLLM knows only the names in published checkpoints; transformers reads both.
        weights = load_file(folder / "model.safetensors")
        names = [name.replace("vision_tower.", "vision_tower.vision_model.") for name in weights]
        save_file(dict(zip(names, weights.values(), strict=True)), folder / "model.safetensors")
        special = {"image_token": chr(IMAGE_TOKEN)}
        transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(size={"shortest_edge": _SIDE}, crop_size=_SIDE),
            transformers.AutoTokenizer.from_pretrained(text, extra_special_tokens=special),
            patch_size=_PATCH,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template="{% for message in messages %}{% for part in message.content %}"
            f"{{{{ part.text or '{chr(IMAGE_TOKEN)}' }}}}{{% endfor %}}{{% endfor %}}",
        ).save_pretrained(folder)

    return _cached("llava", build)


def bert() -> str:
    def build(folder: Path, text: str) -> None:
        config = transformers.BertConfig(**_SMALL, vocab_size=models.VOCABULARY)
        transformers.BertModel(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(text).save_pretrained(folder)

    return _cached("bert", build)


def image(seed: int) -> Image.Image:
    """Noise, at a size that the processor must scale and crop."""
    return Image.frombytes("RGB", (48, 40), random.Random(seed).randbytes(48 * 40 * 3))


def words(seed: int, length: int) -> list[int]:
    """Tokens none of which stands for an image."""
    return random.Random(seed).choices(range(1, IMAGE_TOKEN), k=length)


def prompt(tokens: Sequence[int], *seeds: int) -> dict[str, Any]:
    """A vLLM prompt. `tokens` has one `IMAGE_TOKEN` for each seed's image."""
    images = [image(seed) for seed in seeds]
    return {"prompt_token_ids": [*tokens], "multi_modal_data": {"image": images}}


def greedy(tokens: Sequence[int], seeds: Sequence[int], n: int) -> list[int]:
    """The oracle for `prompt(tokens, *seeds)`, from transformers."""
    network = transformers.LlavaForConditionalGeneration.from_pretrained(llava()).eval()
    processor = transformers.AutoProcessor.from_pretrained(llava()).image_processor
    pixels = processor([image(seed) for seed in seeds], return_tensors="pt").pixel_values
    whole = [t for t in tokens for _ in range(IMAGE_POSITIONS if t == IMAGE_TOKEN else 1)]
    answer: list[int] = []
    with torch.inference_mode():
        output = network(torch.tensor([whole]), pixel_values=pixels)
        for _ in range(n):
            answer.append(int(output.logits[0, -1].argmax()))
            output = network(torch.tensor([answer[-1:]]), past_key_values=output.past_key_values)
    return answer


def embedding(tokens: Sequence[int]) -> list[float]:
    """The oracle for `bert()`: its first position's state, at unit length."""
    network = transformers.BertModel.from_pretrained(bert()).eval()
    with torch.inference_mode():
        state = network(torch.tensor([tokens])).last_hidden_state[0, 0]
    return (state / state.norm()).tolist()


def _cached(name: str, build: Callable[[Path, str], None]) -> str:
    text = models.tiny("llama")

    def seeded(folder: Path) -> None:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            build(folder, text)

    transformers.utils.logging.disable_progress_bar()
    return str(cached(f"model-{name}", [Path(__file__).read_text(), text], seeded))
