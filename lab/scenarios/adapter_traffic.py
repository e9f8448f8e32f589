"""Traffic with several LoRA adapters. Run each scenario through `isolated`."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from vllm.lora.request import LoRARequest

from lab import models
from lab.engines import driver
from lab.engines.driver import Job, Result
from lab.models import adapters, oracle
from lab.scenarios.defects import ANSWER, LORA, prompt

Answers = list[tuple[Result, list[int]]]  # each with the oracle's tokens


def rotated_slots(on_rotation: Callable[[], None] = lambda: None) -> Answers:
    """Two adapters fill both slots. A third is added as they decode, so they change places."""
    model, length = models.tiny("llama"), 10
    questions = [prompt(n, 20) for n in range(3)]
    right = [oracle.greedy(model, questions[0], length)]
    right += [adapters.greedy(model, n, questions[n], length) for n in (1, 2)]
    llm = driver.start(model, max_loras=2, max_cpu_loras=4, **LORA)
    engine, steps = llm.llm_engine, itertools.count()
    step = engine.step
    with tempfile.TemporaryDirectory() as folder:
        loras = {
            n: LoRARequest(f"adapter-{n}", n, adapters.write(model, Path(folder, str(n)), n))
            for n in (1, 2, 3)
        }

        def adding_step() -> object:
            if next(steps) == 4:
                on_rotation()
                engine.add_lora(loras[3])
            return step()

        engine.step = adding_step
        names = "base", "victim-1", "victim-2"
        jobs = [Job(name, questions[n], length, lora=loras.get(n)) for n, name in enumerate(names)]
        return [*zip(driver.run(llm, jobs).values(), right, strict=True)]


def salt_like_an_adapter(salt: str = "tenant") -> Answers:
    """The victim asks the base model, under a cache salt, what the adapter "tenant" was asked."""
    model, question = models.tiny("llama"), prompt(0, 40)
    right = oracle.greedy(model, question, ANSWER)
    llm = driver.start(model, **LORA)
    with tempfile.TemporaryDirectory() as folder:
        lora = LoRARequest("tenant", 1, adapters.write(model, Path(folder), 1))
        driver.run(llm, [Job("first", question, 1, lora=lora)])
    job = Job("victim", {"prompt_token_ids": question, "cache_salt": salt}, ANSWER)
    return [(driver.run(llm, [job])["victim"], right)]
