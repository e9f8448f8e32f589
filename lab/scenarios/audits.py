"""Traffic for `model.replay`, on an engine in this process. It works on a CPU and on a GPU."""

import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from vllm import SamplingParams

import infersan
from infersan.dashboards.metrics.health import judge
from infersan.instrument.vllm.replay import turns
from infersan.trace.reader import read
from lab import models
from lab.cache import CHECKOUT
from lab.engines import driver
from lab.engines.driver import Job

# Any trained model will do: a name on the hub, or a folder.
TRAINED = os.environ.get("LAB_TRAINED_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ANSWER = 24


def crowd(tag: str = "", count: int = 4, tokens: int = ANSWER, **fields: Any) -> list[Job]:
    """Overlapping requests with one opening. The first is the victim."""
    return [
        Job(
            f"{'other' if n else 'victim'}{tag}{n or ''}",
            models.prompt(1, 40) + models.prompt(f"{tag}{n}", 30 + 40 * (n % 4)),
            tokens,
            wait=3,
            **fields,
        )
        for n in range(count)
    ]


def served(llm: Any, jobs: Sequence[Job]) -> dict[str, list[int]]:
    """Returns the answers, once their audits are complete."""
    results = driver.run(llm, jobs)
    if os.environ.get("INFERSAN", "0") != "0":
        infersan.check(llm)
    return {name: result.tokens for name, result in results.items()}


def status() -> str:
    """As the health route of `infersan watch` would give it."""
    return judge(read(Path(os.environ["INFERSAN_DIR"]))).status


def auditor_of(llm: Any) -> Any:
    return turns._cores[llm.llm_engine.engine_core.engine_core].auditor


class Prose:
    """Passages of this project's manual, continued under random settings."""

    def __init__(self, llm: Any, seed: int = 0, longest: int = 300) -> None:
        text = "\n".join(path.read_text() for path in sorted(CHECKOUT.glob("docs/*.md")))
        self.llm, self._random, self._longest = llm, random.Random(seed), longest
        self._tokens = llm.get_tokenizer().encode(text)

    def serve(self, count: int, tokens: int) -> None:
        """Without `infersan.check`'s patrols, which would take longer than the audits."""
        draw, prompts, params = self._random, [], []
        for _ in range(count):
            # Few starts, so that some hit the prefix cache.
            start = draw.randrange(0, len(self._tokens) - self._longest, 97)
            passage = self._tokens[start : start + draw.randrange(8, self._longest)]
            prompts.append({"prompt_token_ids": passage})
            heat, length = draw.choice([0, 0.7, 1, 1.3]), draw.randint(tokens // 2, tokens)
            params.append(
                SamplingParams(
                    temperature=heat, max_tokens=length, ignore_eos=True, detokenize=False
                )
            )
        auditor = auditor_of(self.llm)
        auditor.budget.renew()
        auditor.is_choosing = True
        self.llm.generate(prompts, params, use_tqdm=False)
        auditor.complete()

    def serve_until(self, deadline: float, count: int, tokens: int) -> None:
        """`deadline` is in seconds since the epoch."""
        replays = property(lambda auditor: bool(auditor._audits))  # it leaves the reference running
        with mock.patch.object(type(auditor_of(self.llm)), "has_work", replays):
            while time.time() < deadline:
                self.serve(count, tokens)
