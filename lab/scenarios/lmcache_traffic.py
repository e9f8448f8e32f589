"""Traffic through LMCache. Run each through `isolated`, on vLLM 0.33 or before."""

import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lab import models
from lab.connectors import lmcache_on_cpu as lmcache
from lab.engines import driver
from lab.engines.driver import Job, Result
from lab.scenarios import reloads, stores
from lab.scenarios.defects import prompt
from lab.scenarios.reloads import ANSWER, QUESTION, SMALL

LOADED = len(QUESTION) // lmcache.CHUNK * lmcache.CHUNK


def start(settings: dict[str, Any], *, mends: bool = False, **options: Any) -> Any:
    connector = lmcache.install(**settings)
    if mends:
        lmcache.unshare_tables()
    return driver.start(models.tiny("llama"), kv_transfer_config=connector, **options)


def mixed_jobs() -> list[Job]:
    """Five documents, at lengths that end within a chunk and on its edge. Some are aborted, and
    job-11 goes on for more than a block after its second preemption."""
    draw = random.Random(0)
    return [
        Job(
            f"job-{n}",
            prompt(draw.randrange(5), 200)[: draw.choice([128, 150, 170, 192, 200])],
            draw.choice([4, 12, 40]) + 24 * (n == 11),
            wait=draw.randrange(4),
            abort_after=2 if n % 9 == 8 else None,
        )
        for n in range(24)
    ]


def mixed(settings: dict[str, Any], **options: Any) -> dict[str, Any]:
    """The pool is so small that prefixes leave it and requests are preempted."""
    tight = {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 96}
    llm = start(settings, **{**SMALL, **tight, **options})
    results = driver.run(llm, mixed_jobs(), 10**4)
    reloads.check(llm)
    return {"results": results, "moved": lmcache.moved}


def in_store() -> None:
    with torch.inference_mode():
        lmcache.chunks()[-1].neg_()


def on_the_way() -> None:
    """A copy that puts the tokens of the values one place off."""

    def shift(rows: Tensor) -> Tensor:
        rows = rows.clone()
        rows[:, 1] = rows[:, 1].roll(1, 0)
        return rows

    lmcache.on_load.append(shift)


def rounded() -> None:
    """As if another batch had computed it."""
    for chunk in lmcache.chunks():
        chunk.mul_(1 + 2**-22)


def reloaded(
    change: Callable[[], None] | None,
    settings: dict[str, Any],
    answers: Iterable[tuple[str, int]] = reloads.VICTIM,
    **options: Any,
) -> dict[str, Result]:
    """The `change` is made in the last rank's process."""
    llm = start(settings, **{**SMALL, **options})
    last = options.get("tensor_parallel_size", 1) - 1

    def strike() -> None:
        llm.collective_rpc(lambda worker: change and worker.rank == last and change())

    return reloads.run(llm, strike if last else change, answers, {"lmcache.skip_save": True})


def through_files(settings: dict[str, Any], *, fills: bool, **options: Any) -> list[Result]:
    """`QUESTION` twice, through a store that outlives the engine."""
    llm = start({"local_cpu": False, **settings}, **options)
    results = driver.run(llm, [Job("first", QUESTION, ANSWER)])
    reloads.check(llm)
    backend = lmcache.engine().storage_manager.storage_backends["RemoteBackend"]
    while fills and backend.put_tasks:
        time.sleep(0.01)
    stores.forget(llm)
    results |= driver.run(llm, [Job("second", QUESTION, ANSWER)])
    reloads.check(llm)
    return [*results.values()]
