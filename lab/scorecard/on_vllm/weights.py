"""A weight that the loader leaves as it was allocated."""

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import weights
from lab.models import oracle
from lab.scenarios.defects import ANSWER, prompt
from lab.scorecard.case import Case, Seen, judged, struck


def skipped_by_the_loader(defective: bool) -> Seen:
    model, job = models.tiny("llama"), Job("victim", prompt(0, 40), ANSWER)
    right = oracle.greedy(model, job.prompt, ANSWER)
    if defective:
        weights.never_loaded(weights.TENSOR)
        struck()
    return judged([(driver.run(driver.start(model), [job])[job.name], right)])


CASES = [
    Case(
        85,
        "vllm-0.35",
        "The loader skips a projection, and does not track what it loaded",
        skipped_by_the_loader,
    )
]
