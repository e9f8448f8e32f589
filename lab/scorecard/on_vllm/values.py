"""Wrong, finite values in what the kernels are fed and in what is sampled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lab import models
from lab.engines import driver
from lab.faults import values
from lab.gpu.device import ANSWER, CROWD
from lab.gpu.values import TOP_ONE, outside_the_grammar
from lab.models import oracle
from lab.scorecard.case import Case, Seen, judged, struck


def injected(fault: Callable[[], None], defective: bool) -> Seen:
    model = models.tiny("llama")
    right = oracle.greedy(model, CROWD[1].prompt, ANSWER)
    llm = driver.start(model)
    if defective:
        fault()
    struck()
    results = driver.run(llm, [replace(job, params=TOP_ONE) for job in CROWD])
    return judged([(results["victim"], right)])


def ungrammatical(defective: bool) -> Seen:
    if defective:
        values.lost_drafts()
    struck()
    result = outside_the_grammar({})
    is_wrong = any(chr(token) not in "ab" for token in result.tokens)
    return Seen(wrong=is_wrong, failed=result.finish_reason == "error", logged=defective)


def _case(report: int, how: str, fault: Callable[[], None], stand_in: str = "All of it") -> Case:
    return Case(report, "vllm-0.35", how, partial(injected, fault), stand_in)


CASES = [
    _case(80, "One entry of the gathered table is changed", values.gathered_table),
    _case(81, "One input token is changed", values.foreign_input_token),
    _case(82, "One sampled token is changed", values.foreign_sample),
    _case(83, "A masked token's noise is zero", values.zero_noise, "Metal's sampler"),
    Case(
        84,
        "vllm-0.35",
        "Drafts do not reach the scheduler",
        ungrammatical,
        "All drafts are lost, not only those of a request that missed a batch",
    ),
]
