"""Weights that are damaged or updated. Run these through `isolated`."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import infersan
from infersan.dashboards.metrics import health
from infersan.trace.reader import read
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import weights
from lab.models import oracle
from lab.scenarios.defects import prompt

ANSWER = 8
QUESTION = prompt(5, 70)


def checked(llm: Any) -> list[dict[str, Any]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "infersan.check: INFERSAN is off")
        return infersan.check(llm)


def status() -> str:
    return health.judge(read(os.environ["INFERSAN_DIR"])).status


def damaged(damage: Callable[[Any], None]) -> dict[str, Any]:
    """The victim's step damages a weight. One request follows it, and one more a reload."""
    model = models.tiny("llama")
    right = oracle.greedy(model, QUESTION, ANSWER)
    weights.in_a_step(damage)
    llm = driver.start(model)
    results = driver.run(llm, [Job("before", prompt(4, 20), ANSWER)])
    seen = {"before": (checked(llm), status())}
    for name in "victim", "later":
        results |= driver.run(llm, [Job(name, QUESTION, ANSWER)])
        seen[name] = checked(llm), status()
    llm.collective_rpc("reload_weights")
    llm.reset_prefix_cache()
    results |= driver.run(llm, [Job("reloaded", QUESTION, ANSWER)])
    seen["reloaded"] = checked(llm), status()
    return {"results": results, "seen": seen, "oracle": right}


def on_patrol(
    damage: Callable[[Any], None], first: Callable[[Any], object] = id, **llm_kwargs: Any
) -> dict[str, Any]:
    """The engine is never idle and nobody asks for a check, so only the steps' turns can tell."""
    model = models.tiny("llama")
    right = oracle.greedy(model, QUESTION, ANSWER)
    weights.in_a_step(damage)
    llm = driver.start(model, **llm_kwargs)
    first(llm)
    step = llm.llm_engine.step

    def slow_step() -> Any:
        time.sleep(0.02)
        return step()

    llm.llm_engine.step = slow_step
    jobs = Job("long", prompt(4, 20), 400), Job("victim", QUESTION, ANSWER, wait=3)
    results = driver.run(llm, jobs)
    return {
        "tokens": {"victim": results["victim"].tokens},
        "oracle": {"victim": right},
        "long": (len(results["long"].tokens), results["long"].finish_reason),
    }
