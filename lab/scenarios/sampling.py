"""Requests with random sampling settings, all of which `sampler.choice` must leave in peace."""

import random
import sys
from typing import Any
from unittest import mock

from vllm.sampling_params import StructuredOutputsParams

from lab.engines.driver import Job

# In the lab's tokenizer, token n is the character U+00nn.
OPENING, CLOSING = map(ord, "<>")
ENGINE = {
    "reasoning_config": {"reasoning_start_str": "<", "reasoning_end_str": ">"},
    "structured_outputs_config": {"backend": "xgrammar"},
}
LETTERS = [*range(ord("a"), ord("e"))]


def grammar(regex: str = "[a-d]+") -> dict[str, Any]:
    sys.modules.setdefault("lmformatenforcer", mock.Mock())  # 0.30 imports every backend's library
    return {"structured_outputs": StructuredOutputsParams(regex=regex)}


def settings(draw: random.Random, vocabulary: int, edits: float = 0.5) -> dict[str, Any]:
    """`edits` is the share of requests that change their logits."""
    chosen: dict[str, Any] = {"temperature": draw.choice([0, 0.02, 0.3, 0.7, 1, 1.6])}
    choices: dict[str, list[Any]] = {
        "top_k": [1, 2, 5, 20, 50, vocabulary - 1],
        "top_p": [0.01, 0.3, 0.8, 0.95, 0.999],
        "seed": [draw.randrange(1 << 31)],
    }
    if edits and draw.random() < edits:
        some = [*LETTERS, *draw.sample(range(vocabulary), 30)]
        choices |= {
            "repetition_penalty": [0.5, 1.05, 2.0],
            "frequency_penalty": [-0.5, 0.1, 2.0],
            "presence_penalty": [-2.0, 0.4, 1.5],
            "allowed_token_ids": [LETTERS, some],
            "bad_words": [["a"], ["ab", "ba", "cc", "abc"]],
            "thinking_token_budget": [0, 3],
            "stop_token_ids": [LETTERS[:1]],
            "min_tokens": [2],
            # vLLM refuses these two under speculation.
            "min_p": [0.01, 0.2, 1.0],
            "logit_bias": [{t: draw.uniform(-3, 8) for t in some}, {LETTERS[0]: 100, 5: -100}],
        }
    return chosen | {n: draw.choice(its) for n, its in choices.items() if draw.random() < 0.4}


def jobs(
    seed: int, number: int, tokens: int, vocabulary: int, edits: float, *, drafts: bool
) -> list[Job]:
    """Their prompts repeat themselves, so that prompt lookup has drafts, and end in reasoning."""
    draw, made = random.Random(seed), list[Job]()
    for n in range(number):
        params = settings(draw, vocabulary, edits)
        for name in ("min_p", "logit_bias") if drafts else ():
            params.pop(name, None)
        if draw.random() < edits / 4:
            params |= grammar()
        words = draw.choices([*LETTERS, *draw.sample(range(1, vocabulary), 4)], k=24)
        made.append(Job(f"request-{seed}-{n}", [*words, OPENING], tokens, params=params))
    return made
