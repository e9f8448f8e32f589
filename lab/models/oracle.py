"""The right answer, from transformers, which shares no cache or scheduler with the engine.

Ask it outside `isolated`: a running engine may have patched transformers' model classes.
"""

import functools
from collections.abc import Sequence

import torch
import transformers


def greedy(model: str, prompt: Sequence[int], n: int) -> list[int]:
    """Returns the `n` likeliest next tokens, one by one, going on past an end of sequence."""
    network, tokens = _load(model), list(prompt)
    with torch.inference_mode():
        for _ in range(n):
            logits = network(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits
            tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@functools.cache
def _load(model: str) -> transformers.PreTrainedModel:
    transformers.utils.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
