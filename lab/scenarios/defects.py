"""Defects of unmodified vLLM, each provoked in a real engine. Run them through `isolated`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm.lora.request import LoRARequest

from lab import models
from lab.engines import driver
from lab.engines.driver import Job, Result
from lab.models import adapters, oracle, prompt

ANSWER = 6
LORA: dict[str, Any] = {"enable_lora": True, "max_lora_rank": adapters.RANK}


@dataclass(frozen=True)
class Outcome:
    """What became of the request named "victim"."""

    tokens: list[int]
    cached_tokens: int  # at its first admission
    finish_reason: str
    oracle: list[int]
    later: Result | None = None  # the same prompt again on the idle engine, named "later"


def priority_preemption(kind: str = "llama", **llm_kwargs: Any) -> Outcome:
    """The victim is given blocks for positions 128-191, then withdrawn from that same step."""
    model, question = models.tiny(kind), prompt(0, 256)
    # At the third step the victim's third chunk leaves too few blocks for the second of "urgent".
    crowded = {
        "max_model_len": 320,
        "num_gpu_blocks_override": 11,
        "scheduling_policy": "priority",
        "long_prefill_token_threshold": 64,
    }
    llm = driver.start(model, **{**crowded, **llm_kwargs})
    driver.run(llm, [Job("warm", prompt(1, 300), 1)])
    jobs = [
        Job("background", prompt(2, 3), 10),  # 0.35 does not chunk a request that is alone
        Job("victim", question, ANSWER, priority=9),
        Job("urgent", prompt(3, 120), 2, wait=1),
    ]
    victim = driver.run(llm, jobs)["victim"]
    later = driver.run(llm, [Job("later", question, ANSWER)])["later"]
    return _outcome(victim, oracle.greedy(model, question, ANSWER), later)


def lora_reload(same_weights: bool = False, **llm_kwargs: Any) -> Outcome:
    """The victim repeats "first" after their adapter is rewritten and reloaded in place."""
    model, question = models.tiny("llama"), prompt(0, 100)
    llm = driver.start(model, **{**LORA, **llm_kwargs})
    seed = 1 if same_weights else 2
    with tempfile.TemporaryDirectory() as folder:
        lora = LoRARequest("adapter", 1, adapters.write(model, Path(folder), 1))
        llm.llm_engine.add_lora(lora)
        driver.run(llm, [Job("first", question, 1, lora=lora)])
        adapters.write(model, Path(folder), seed)
        llm.llm_engine.add_lora(LoRARequest("adapter", 1, folder, load_inplace=True))
        victim = driver.run(llm, [Job("victim", question, ANSWER, lora=lora)])["victim"]
    return _outcome(victim, adapters.greedy(model, seed, question, ANSWER))


def embedding_mask(same_mask: bool = False, **llm_kwargs: Any) -> Outcome:
    """Positions 45-89 are embeddings for "first", and token 0 for the victim.

    vLLM hashes token 0 wherever the mask picks an embedding, so the two hash alike.
    """
    model, ids = models.tiny("llama"), prompt(0, 100)
    ids[40:90] = [0] * 50
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    shape = len(ids), network.config.hidden_size
    embeds = 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    first = [not 40 <= position < 90 for position in range(len(ids))]
    second = first if same_mask else [not 40 <= position < 45 for position in range(len(ids))]

    llm = driver.start(model, **{"enable_prompt_embeds": True, **llm_kwargs})
    mixed = {"prompt_token_ids": ids, "prompt_embeds": embeds}
    driver.run(llm, [Job("first", {**mixed, "prompt_is_token_ids": first}, 1)])
    job = Job("victim", {**mixed, "prompt_is_token_ids": second}, ANSWER)
    victim = driver.run(llm, [job])["victim"]

    embed, expected = network.get_input_embeddings(), []
    with torch.inference_mode():
        inputs = torch.where(torch.tensor(second)[:, None], embed(torch.tensor(ids)), embeds)
        for _ in range(ANSWER):
            token = network(inputs_embeds=inputs[None], use_cache=False).logits[0, -1].argmax()
            expected.append(int(token))
            inputs = torch.cat([inputs, embed(token)[None]])
    return _outcome(victim, expected)


def _outcome(victim: Result, expected: list[int], later: Result | None = None) -> Outcome:
    return Outcome(victim.tokens, victim.cached_tokens, victim.finish_reason, expected, later)
