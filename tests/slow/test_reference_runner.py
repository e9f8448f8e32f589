"""The reference runner against real vLLM, and its memory against what `cost` promises."""

import tempfile
from pathlib import Path

import numpy
import pytest
from vllm import SamplingParams

from benchmarks import reference as benchmark
from infersan.reference.checkpoint import cost
from infersan.reference.runner import score
from infersan.reference.settings import Choices, Passage
from infersan.reference.verdict import judge
from lab import models
from lab.engines import driver
from lab.isolate import isolated

PROMPTS = [models.prompt(seed, 10 + 10 * seed) for seed in range(8)]


def sample(llm) -> list[tuple[Passage, numpy.ndarray]]:
    llm.reset_prefix_cache()
    settings = SamplingParams(max_tokens=32, ignore_eos=True, logprobs=0, seed=0)
    replies = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], settings, use_tqdm=False)
    served = []
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens, steps = list(reply.outputs[0].token_ids), reply.outputs[0].logprobs
        logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
        served.append((Passage(prompt + tokens, len(prompt) - 1), numpy.array(logprobs)))
    return served


def healthy_then_damaged(kind: str, dtype: str):
    def damage(model) -> None:
        model.get_parameter("model.layers.1.input_layernorm.weight").data *= 1.5

    llm = driver.start(models.tiny(kind), dtype=dtype)
    healthy = sample(llm)
    llm.apply_model(damage)
    return healthy, sample(llm)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", "float16"), ("mixed", "bfloat16"), ("moe", "bfloat16"), ("hybrid", "float32")],
)
def test_vllm_agrees_until_a_weight_is_damaged(kind, dtype):
    both = isolated(healthy_then_damaged, kind, dtype, env={"INFERSAN": "0"})
    for served, outcome in zip(both, ("agrees", "differs"), strict=True):
        passages, logprobs = zip(*served, strict=True)
        judgement = judge(logprobs, score(Path(models.tiny(kind)), passages, Choices(dtype=dtype)))
        print(kind, dtype, judgement)
        assert judgement.outcome == outcome, judgement


@pytest.mark.parametrize("shape", benchmark.SHAPES)
def test_peak_memory_stays_within_the_cost(shape):
    # pytest would keep its own temporary folder, with gigabytes in it.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        benchmark.apart(benchmark.write, folder, shape, 1)
        _, peak = benchmark.apart(benchmark.measure, folder, [448, 64], Choices(), "cpu")
        assert peak < cost(folder, 512).peak_bytes < 4e9
