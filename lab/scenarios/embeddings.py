"""Traffic with a NaN in a client's prompt embeddings. Run it through `isolated`."""

from collections.abc import Iterable, Mapping

import torch
from vllm import LLM

from lab import models
from lab.engines import driver
from lab.engines.driver import Job, Result
from lab.faults import device
from lab.models import oracle
from lab.scenarios.defects import prompt

# Together they take every block of the pool, and each leaves most of its last block unwritten.
HEIRS = [Job(f"heir-{n}", prompt(20 + n, 5), 2) for n in range(11)]


def embedded(name: str, tokens: int = 3) -> Job:
    embeds = 0.1 * torch.randn(70, 128, generator=torch.Generator().manual_seed(0))
    embeds[40, 3] = torch.nan
    return Job(name, {"prompt_embeds": embeds}, tokens)


def start() -> LLM:
    device.whole_block_reads()
    small = {"num_gpu_blocks_override": 12, "max_model_len": 256, "max_num_seqs": 16}
    return driver.start(models.tiny("llama"), enable_prompt_embeds=True, **small)


def are_right(results: Mapping[str, Result], jobs: Iterable[Job]) -> bool:
    model = models.tiny("llama")
    return all(results[j.name].tokens == oracle.greedy(model, j.prompt, j.tokens) for j in jobs)


def recycled() -> tuple[dict[str, Result], bool]:
    llm = start()
    results = driver.run(llm, [embedded("careless")]) | driver.run(llm, HEIRS)
    return results, llm.reset_prefix_cache()
