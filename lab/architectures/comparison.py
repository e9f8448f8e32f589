"""One architecture's outcome. Each step has its own process, since vLLM patches transformers."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy
import torch
import transformers
from vllm import SamplingParams

from infersan.reference.runner import score
from infersan.reference.settings import Choices, NotCoveredError, Passage
from infersan.reference.verdict import judge
from lab import models
from lab.architectures import tiny
from lab.engines import driver
from lab.isolate import isolated

# The second crosses a window while it decodes, and the third is prefilled in two chunks.
PROMPTS = [models.prompt(length, length) for length in (5, 40, 150)]
ANSWER, CHUNK = 16, 128


class Outcome(NamedTuple):
    kind: str
    detail: str


class Served(NamedTuple):
    passages: list[Passage]
    logprobs: list[Any]


def compare(folder: Path, model_type: str, architecture: str, dtype: str) -> Outcome:
    try:
        isolated(tiny.write, folder, model_type, architecture)
    except Exception as error:
        return Outcome("no tiny model", _reason(error))
    try:
        served, failure = isolated(serve, folder, dtype, env={"INFERSAN": "0"}), ""
    except Exception as error:
        # The runner is still compared with transformers, since a GPU may serve this model.
        served, failure = Served([Passage(prompt, 0) for prompt in PROMPTS], []), _reason(error)
    outcome = isolated(_judge, folder, architecture, served, dtype)
    return outcome or Outcome("does not start", failure)


def serve(folder: Path, dtype: str) -> Served:
    _omit_torchvision()
    llm = driver.start(
        str(folder),
        dtype=dtype,
        skip_tokenizer_init=True,
        language_model_only=True,
        enable_prefix_caching=False,
        max_num_batched_tokens=CHUNK,
    )
    # So hot that a model with tied weights does not repeat the one token that it is sure of.
    settings = SamplingParams(
        max_tokens=ANSWER, temperature=2, ignore_eos=True, logprobs=0, seed=0, detokenize=False
    )
    replies = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], settings, use_tqdm=False)
    served = Served([], [])
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens, steps = reply.outputs[0].token_ids, reply.outputs[0].logprobs
        logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
        served.passages.append(Passage([*prompt, *tokens], len(prompt) - 1))
        served.logprobs.append(numpy.array(logprobs))
    return served


def _omit_torchvision() -> None:
    """The lab has none. vLLM imports it for a model that can see, even to serve only text."""
    if not transformers.utils.is_torchvision_available():
        for part in ("", ".io", ".ops", ".transforms", ".transforms.v2"):
            for name in (f"torchvision{part}", f"torchvision{part}.functional"):
                sys.modules[name] = mock.MagicMock()
        transformers.PixtralProcessor = mock.MagicMock()


def _judge(folder: Path, architecture: str, served: Served, dtype: str) -> Outcome | None:
    try:
        scores = score(folder, served.passages, Choices(dtype=dtype))
    except NotCoveredError as error:
        return Outcome("not covered", str(error))
    plain = _plain(folder, architecture, served.passages)
    error = max(abs(a - b.exact.logprobs).max() for a, b in zip(plain, scores, strict=True))
    if error > 1e-3:
        return Outcome("the runner is wrong", f"by {error:.2g} nats")
    if not served.logprobs:
        return None
    judgement = judge(served.logprobs, scores)
    return Outcome(judgement.outcome, f"{judgement.ratio:.2f} of {judgement.limit:.2f}")


@torch.no_grad()
def _plain(folder: Path, architecture: str, passages: list[Passage]) -> list[Any]:
    """The logprobs of transformers alone, without the runner."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    network, found = getattr(transformers, architecture).from_pretrained(folder, **options), []
    for passage in passages:
        ids = torch.tensor(passage.tokens)
        logits = network(input_ids=ids[None, :-1], use_cache=False).logits[0, passage.start :]
        found.append(logits.log_softmax(1).gather(1, ids[passage.start + 1 :, None])[:, 0].numpy())
    return found


def _reason(error: Exception) -> str:
    print(error.__cause__)  # the child's traceback, for the log
    return re.sub(r"\s+", " ", f"{type(error).__name__}: {error}")[:200]
