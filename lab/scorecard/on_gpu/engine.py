"""What the GPU's cases share."""

from collections.abc import Iterable
from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.gpu.cases import OPTIONS
from lab.models import oracle
from lab.scorecard.case import Seen, judged


def start(kind: str, **options: Any) -> Any:
    return driver.start(models.tiny(kind), **OPTIONS | options)


def expected(kind: str, jobs: Iterable[Job]) -> dict[str, list[int]]:
    """Call before the engine starts, since it may patch transformers."""
    return {job.name: oracle.greedy(models.tiny(kind), job.prompt, job.tokens) for job in jobs}


def served(llm: Any, jobs: Iterable[Job], right: dict[str, list[int]]) -> Seen:
    try:
        results = driver.run(llm, jobs)
    except RuntimeError as error:
        if "CUDA error" not in str(error):
            raise
        return Seen(failed=True)
    return judged((result, right[name]) for name, result in results.items())
