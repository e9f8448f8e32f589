"""Traffic through LMCache. Run each through `isolated`, on a release in `NEWEST` or before."""

import os
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

import infersan
from lab import models
from lab.connectors import lmcache_on_cpu as lmcache
from lab.engines import driver
from lab.engines.driver import Job, Result
from lab.scenarios import audits, stores
from lab.scenarios.defects import prompt

QUESTION = prompt(1, 150)
LOADED = len(QUESTION) // lmcache.CHUNK * lmcache.CHUNK
ANSWER = 24
SMALL = {"num_gpu_blocks_override": 24, "max_model_len": 256}


def start(settings: dict[str, Any], **options: Any) -> Any:
    connector = lmcache.install(**settings)
    return driver.start(models.tiny("llama"), kv_transfer_config=connector, **options)


def mixed_jobs() -> list[Job]:
    """Five documents, at lengths that end within a chunk and on its edge. Some are aborted."""
    draw = random.Random(0)
    return [
        Job(
            f"job-{n}",
            prompt(draw.randrange(5), 200)[: draw.choice([128, 150, 170, 192, 200])],
            draw.choice([4, 12, 40]),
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
    _check(llm)
    return {"results": results, "moved": lmcache.moved}


def in_store() -> None:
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
    answers: Iterable[tuple[str, int]] = (("victim", ANSWER),),
    **options: Any,
) -> dict[str, Result]:
    """Each request loads `QUESTION`, which other prompts have pushed out of a full prefix cache.
    The first does so before the `change`. No audit is left to the luck of the sample."""
    llm = start(settings, **{**SMALL, **options})
    results = driver.run(llm, [Job("stock", QUESTION, 2)])
    for turn, (name, tokens) in enumerate([("before", ANSWER), *answers]):
        for n in range(4):
            filler = {"extra_args": {"kv_transfer_params": {"lmcache.skip_save": True}}}
            driver.run(llm, [Job(f"filler-{turn}-{n}", prompt(f"{turn}-{n}", 224), 1, params=filler)])
        _check(llm)
        if turn == 1 and change:
            change()
        _spend_credit(llm)
        results |= driver.run(llm, [Job(name, QUESTION, tokens)])
        _check(llm)
    return results


def through_files(settings: dict[str, Any], *, fills: bool, **options: Any) -> list[Result]:
    """A store that outlives the engine. One that does not fill it computes `QUESTION` only once it
    has loaded it, in other chunks."""
    llm = start({"local_cpu": False, **settings}, **options)
    results = driver.run(llm, [Job("first", QUESTION, ANSWER)])
    _check(llm)
    backend = lmcache.engine().storage_manager.storage_backends["RemoteBackend"]
    while fills and backend.put_tasks:
        time.sleep(0.01)
    stores.forget(llm)
    results |= driver.run(llm, [Job("second", QUESTION, ANSWER)])
    _check(llm)
    return [*results.values()]


def _is_on() -> bool:
    return os.environ.get("INFERSAN", "0") != "0"


def _check(llm: Any) -> None:
    if _is_on():
        infersan.check(llm)


def _spend_credit(llm: Any) -> None:
    """As on a server that has been busy for a while."""
    if _is_on():
        auditor = audits.auditor_of(llm)
        auditor.budget.credit, auditor.is_choosing = -0.5, False
